package events

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

// ValidID reports whether s can be a command, session or sandbox ID. Such a
// string is safe as a subject token, a key and a file name.
func ValidID(s string) bool {
	return s != "" && len(s) <= MaxIDLength && !strings.ContainsFunc(s, func(r rune) bool {
		return !isWordChar(r) && r != '-'
	})
}

// ValidUserID reports whether s can be a user's ID.
func ValidUserID(s string) bool { return s != "" && len(s) <= MaxUserIDBytes && plainText(s) }

// Validate reports every problem with a command at once, as an *[Error].
func Validate(c Command) error {
	var p problems
	c.check(&p)
	return p.err()
}

// Validate reports a size that no terminal can have.
func (s TerminalSize) Validate() error {
	var p problems
	s.check(&p)
	return p.err()
}

func isWordChar(r rune) bool {
	return r == '_' || 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9'
}

func plainText(s string) bool {
	return utf8.ValidString(s) && !strings.ContainsFunc(s, unicode.IsControl)
}

// problems collects what is wrong with a command. Messages reach logs and dead
// letter headers, so they quote names but never command text or env values.
type problems []string

const maxProblems = 10

func (p *problems) addf(format string, args ...any) {
	if len(*p) < maxProblems {
		*p = append(*p, fmt.Sprintf(format, args...))
	}
}

func (p *problems) err() error {
	if len(*p) == 0 {
		return nil
	}
	return Errorf(CodeInvalidCommand, "%s", strings.Join(*p, "; "))
}

func (p *problems) id(field, value string) {
	if !ValidID(value) {
		p.addf("%s must be 1 to %d of A-Z, a-z, 0-9, _ and -, got %.40q", field, MaxIDLength, value)
	}
}

func (p *problems) optionalID(field, value string) {
	if value != "" {
		p.id(field, value)
	}
}

// target checks the ID of the command that another is about.
func (p *problems) target(own, target string) {
	p.id("target_id", target)
	if target == own && own != "" {
		p.addf("target_id must be the id of another command")
	}
}

// tools allows only names that are safe in a shell line, and that are neither a path nor an option.
func (p *problems) tools(names []string) {
	if len(names) > MaxTools {
		p.addf("tools must have at most %d names, got %d", MaxTools, len(names))
		return
	}
	odd := func(r rune) bool { return !isWordChar(r) && !strings.ContainsRune(".+-", r) }
	for _, name := range names {
		if name == "" || len(name) > MaxToolNameBytes || !isWordChar(rune(name[0])) || strings.ContainsFunc(name, odd) {
			p.addf("tools must be program names of 1 to %d of A-Z, a-z, 0-9, _ and, after the first, . + and -; got %.40q", MaxToolNameBytes, name)
		}
	}
}

func (p *problems) between(field string, value *int64, low, high int64) {
	switch {
	case value == nil || low <= *value && *value <= high:
	case high == math.MaxInt64:
		p.addf("%s must be %d or more, got %d", field, low, *value)
	default:
		p.addf("%s must be %d to %d, got %d", field, low, high, *value)
	}
}

// text checks a string that is handed to the sandbox's kernel, which ends strings at NUL.
func (p *problems) text(field, value string, required bool, limit int) {
	switch {
	case required && value == "":
		p.addf("%s is required", field)
	case len(value) > limit:
		p.addf("%s must be at most %d bytes, got %d", field, limit, len(value))
	case strings.ContainsRune(value, 0) || !utf8.ValidString(value):
		p.addf("%s must be UTF-8 text without a NUL byte", field)
	}
}

// provider checks only the form. Which providers there are is for the consumer to say.
func (p *problems) provider(value string) {
	if !ValidID(value) || value != strings.ToLower(value) {
		p.addf("provider must be a name in lower case, such as %s or %s, got %.40q", MIOSA, E2B, value)
	}
}

// Size is the number of bytes that count towards [MaxEnvBytes].
func (e Env) Size() int {
	size := 0
	for name, value := range e {
		size += len(name) + len(value)
	}
	return size
}

func (e Env) check(p *problems) {
	if size := e.Size(); size > MaxEnvBytes {
		p.addf("env must be at most %d bytes, got %d", MaxEnvBytes, size)
		return
	}
	for _, name := range slices.Sorted(maps.Keys(e)) {
		if name == "" || '0' <= name[0] && name[0] <= '9' || strings.ContainsFunc(name, func(r rune) bool { return !isWordChar(r) }) {
			// Whatever follows "=" in a mistyped name is likely a value.
			shown, _, _ := strings.Cut(name, "=")
			p.addf("env names must be letters, digits and _, and not start with a digit; see %.40q", shown)
			continue
		}
		p.text(fmt.Sprintf("env value of %.40s", name), e[name], false, MaxEnvBytes)
	}
}

func (l Labels) check(p *problems) {
	if len(l) > MaxLabels {
		p.addf("labels must have at most %d pairs, got %d", MaxLabels, len(l))
		return
	}
	for _, key := range slices.Sorted(maps.Keys(l)) {
		value := l[key]
		if key == "" || len(key) > MaxLabelBytes || len(value) > MaxLabelBytes || !plainText(key) || !plainText(value) {
			p.addf("labels need a key, and keys and values of at most %d bytes without control characters; see %.40q", MaxLabelBytes, key)
		}
	}
}

func (f FlagProperties) check(p *problems) {
	size := 0
	for name, value := range f {
		size += len(name) + len(value)
	}
	if len(f) > MaxFlagProperties || size > MaxEnvBytes {
		p.addf("flag_properties must be at most %d pairs and %d bytes, got %d and %d", MaxFlagProperties, MaxEnvBytes, len(f), size)
	}
}

func (h *Header) check(p *problems) {
	p.id("id", h.ID)
	if !ValidUserID(h.UserID) {
		p.addf("user_id must be 1 to %d bytes of text without control characters", MaxUserIDBytes)
	}
	p.between("start_within_ms", h.StartWithinMS, 1, Retention.Milliseconds())
}

func (s *InSession) check(p *problems) {
	s.Header.check(p)
	p.id("session_id", s.SessionID)
}

func (s *InSandbox) check(p *problems) {
	s.InSession.check(p)
	p.text("expect_sandbox", s.ExpectSandbox, false, 2*MaxIDLength)
}

func (a *Acquire) check(p *problems) {
	a.InSession.check(p)
	if a.Provider != "" {
		p.provider(a.Provider)
	}
	p.between("budget_micros", (*int64)(a.BudgetMicros), 0, math.MaxInt64)
	a.Env.check(p)
	a.Labels.check(p)
	a.FlagProperties.check(p)
	p.optionalID("workspace", a.Workspace)
	if a.Fresh && a.KeepWorkspace {
		p.addf("fresh asks for a new sandbox and keep_workspace for the same one; give only one of them")
	}
	p.between("lease_ms", a.LeaseMS, MinLease.Milliseconds(), MaxLease.Milliseconds())
	p.tools(a.Tools)
}

func (pr *Process) checkProcess(p *problems) {
	p.text("cwd", pr.Cwd, false, MaxPathBytes)
	pr.Env.check(p)
	p.between("timeout_ms", pr.TimeoutMS, 1, MaxTimeout.Milliseconds())
	if pr.RunAs != "" && pr.RunAs != AsUser && pr.RunAs != AsRoot {
		p.addf("run_as must be %s or %s, got %.40q", AsUser, AsRoot, pr.RunAs)
	}
}

func (e *Exec) check(p *problems) {
	e.InSandbox.check(p)
	p.text("command", e.Command, true, MaxCommandBytes)
	e.checkProcess(p)
	if len(e.Stdin) > MaxStdinBytes {
		p.addf("stdin_base64 must hold at most %d bytes, got %d; write more to a file, and redirect from that", MaxStdinBytes, len(e.Stdin))
	}
	p.between("excerpt_bytes", e.ExcerptBytes, MinExcerptBytes, MaxInlineOutput)
}

func (t *Terminal) check(p *problems) {
	t.InSandbox.check(p)
	t.Size().check(p)
	t.checkProcess(p)
}

func (s TerminalSize) check(p *problems) {
	p.between("cols", new(int64(s.Cols)), 1, MaxTerminalSide)
	p.between("rows", new(int64(s.Rows)), 1, MaxTerminalSide)
}

func (c *Cancel) check(p *problems) {
	c.Header.check(p)
	p.target(c.ID, c.TargetID)
	p.optionalID("session_id", c.SessionID)
}

func (s *GetStatus) check(p *problems) {
	s.Header.check(p)
	p.target(s.ID, s.TargetID)
	p.between("wait_ms", s.WaitMS, 0, MaxStatusWait.Milliseconds())
	p.optionalID("session_id", s.SessionID)
}

func (u *Usage) check(p *problems) {
	u.Header.check(p)
	p.optionalID("session_id", u.SessionID)
}

func (o *Port) check(p *problems) {
	o.InSandbox.check(p)
	p.between("port", new(int64(o.Port)), 1, MaxPort)
}

func (s *SetLimit) check(p *problems) {
	s.Header.check(p)
	p.between("monthly_micros", (*int64)(s.MonthlyMicros), 0, math.MaxInt64)
}

// An empty session_id is refused: taken as absent, it would destroy everything the user has.
func (t *Terminate) check(p *problems) {
	t.Header.check(p)
	if t.SessionID != nil {
		p.id("session_id", *t.SessionID)
	}
	p.optionalID("workspace", t.Workspace)
}

func (a *AtPath) check(p *problems) {
	a.InSandbox.check(p)
	p.text("path", a.Path, true, MaxPathBytes)
}

func (w *FileWrite) check(p *problems) {
	w.AtPath.check(p)
	if w.Content == nil {
		p.addf("content_base64 is required; it may be empty")
	}
	if len(w.Content) > MaxFileChunk {
		p.addf("content_base64 must hold at most %d bytes, got %d; send a larger file in pieces, with offset", MaxFileChunk, len(w.Content))
	}
	p.between("offset", w.Offset, 0, math.MaxInt64)
	if _, ok := w.Permissions(); !ok && w.Mode != "" {
		p.addf(`mode must be up to four octal digits, such as "755", got %.40q`, w.Mode)
	}
}

func (r *FileRead) check(p *problems) {
	r.AtPath.check(p)
	p.between("offset", &r.Offset, 0, math.MaxInt64)
	p.between("length", r.Length, 0, MaxFileChunk)
}

func (a *Adopt) check(p *problems) {
	a.Header.check(p)
	p.provider(a.Provider)
	p.id("sandbox_id", a.SandboxID)
}
