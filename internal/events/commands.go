package events

import (
	"cmp"
	"strconv"
	"time"
)

// DefaultWorkspace is the workspace of a session that names none.
const DefaultWorkspace = "default"

// Limits and defaults of commands.
const (
	MaxIDLength       = 128
	MaxUserIDBytes    = 256
	MaxCommandBytes   = 64 << 10
	MaxEnvBytes       = 64 << 10
	MaxPathBytes      = 4096
	MaxLabels         = 16
	MaxLabelBytes     = 128
	MaxFlagProperties = 64
	MaxFileChunk      = 512 << 10
	MaxOutputBytes    = 64 << 20
	MaxInlineOutput   = 64 << 10
	MaxOpenSessions   = 256
	MaxTerminals      = 10
	MaxTerminalSide   = 10000
	MaxWorkspaces     = 100
	MaxTools          = 32
	MaxToolNameBytes  = 64
	MaxStdinBytes     = 512 << 10
	MinExcerptBytes   = 256
	MaxPort           = 65535

	MinLease               = time.Second
	MaxLease               = 24 * time.Hour
	MaxStatusWait          = time.Minute
	MaxTimeout             = 24 * time.Hour
	DefaultExecTimeout     = 10 * time.Minute
	DefaultTerminalTimeout = time.Hour
	DefaultStartWithin     = 5 * time.Minute
	// Retention is how long results, output and closed sessions can be read,
	// and how long a command's ID stays used.
	Retention = 24 * time.Hour
)

// Command is a pointer to one of the command types in this package.
//
// A command is told from another under the same ID by the [Digest] of its JSON, also
// across an upgrade. So a field that is added later must be left out when it is not set.
type Command interface {
	Op() Op
	// Head gives the fields that all commands share.
	Head() *Header
	// Session is the session that the command names, or "".
	Session() string
	check(p *problems)
}

// Header holds the fields of every command.
type Header struct {
	// ID is unique across the deployment. Sending it again runs nothing.
	ID string `json:"id"`
	// UserID is whose sandbox this is, and who pays.
	UserID string `json:"user_id"`
	// StartWithinMS is how long the command may wait in the queue; 5 minutes by default.
	StartWithinMS *int64 `json:"start_within_ms,omitempty"`
}

// Head implements [Command].
func (h *Header) Head() *Header { return h }

// StartWithin is StartWithinMS, or its default.
func (h *Header) StartWithin() time.Duration { return millis(h.StartWithinMS, DefaultStartWithin) }

// InSession holds the fields of a command that needs a session.
type InSession struct {
	Header
	// SessionID is unique within its user.
	SessionID string `json:"session_id"`
}

// Session implements [Command].
func (s *InSession) Session() string { return s.SessionID }

// InSandbox holds the fields of a command that works in the session's sandbox.
type InSandbox struct {
	InSession
	// ExpectSandbox refuses the command unless it equals the sandbox's identity.
	ExpectSandbox string `json:"expect_sandbox,omitempty" refuse:"empty"`
}

// Target gives the fields that pick the command's sandbox.
func (s *InSandbox) Target() *InSandbox { return s }

// Env is a set of environment variables.
type Env map[string]string

// Labels are copied to a session's ledger entries.
type Labels map[string]string

// RunAs is the account that a command runs under.
type RunAs string

// The accounts. The default is AsUser.
const (
	AsUser RunAs = "user"
	AsRoot RunAs = "root"
)

// Acquire opens a session on the user's sandbox, or renews it.
type Acquire struct {
	InSession
	// Provider overrides the rollout.
	Provider string `json:"provider,omitempty"`
	// KeepWorkspace forbids any sandbox but the one where the user last worked.
	KeepWorkspace bool `json:"keep_workspace,omitempty"`
	// BudgetMicros caps the session's cost over all its sandboxes.
	BudgetMicros *Micros `json:"budget_micros,omitempty"`
	// Env applies to all the session's commands.
	Env Env `json:"env,omitempty"`
	// Labels go on the session's ledger entries, and are fixed at opening.
	Labels Labels `json:"labels,omitempty"`
	// FlagProperties are person properties for the rollout flag.
	FlagProperties FlagProperties `json:"flag_properties,omitempty"`
	// Workspace names the set of the user's files to work on, and is fixed at opening.
	Workspace string `json:"workspace,omitempty" refuse:"empty"`
	// Fresh asks for a new sandbox of today's template, with the same files.
	Fresh bool `json:"fresh,omitempty"`
	// LeaseMS is this session's lease, from 1 second to 24 hours.
	LeaseMS *int64 `json:"lease_ms,omitempty"`
	// Tools names more programs to look for, for [Capabilities].
	Tools []string `json:"tools,omitempty"`
}

// WorkspaceName is Workspace, or its default.
func (a *Acquire) WorkspaceName() string { return cmp.Or(a.Workspace, DefaultWorkspace) }

// Lease is LeaseMS, or else the given default.
func (a *Acquire) Lease(byDefault time.Duration) time.Duration { return millis(a.LeaseMS, byDefault) }

// Process holds what an exec and a terminal share.
type Process struct {
	// Cwd is the working directory. A relative one starts at home.
	Cwd string `json:"cwd,omitempty"`
	// Env is laid over the session's.
	Env Env `json:"env,omitempty"`
	// TimeoutMS is at most 24 hours; by default 10 minutes for an exec and 1 hour for a terminal.
	TimeoutMS *int64 `json:"timeout_ms,omitempty"`
	// RunAs is "user" by default.
	RunAs RunAs `json:"run_as,omitempty"`
}

// Exec runs a command line in a bash login shell.
type Exec struct {
	InSandbox
	// Command is the command line.
	Command string `json:"command"`
	Process
	// Background answers as soon as the command has started.
	Background bool `json:"background,omitempty"`
	// Stdin is up to 512 KiB of standard input, which then ends.
	Stdin []byte `json:"stdin_base64,omitempty"`
	// ExcerptBytes lowers the cap on each of the result's stdout and stderr, to 256 at the least.
	ExcerptBytes *int64 `json:"excerpt_bytes,omitempty"`
}

// Excerpt is ExcerptBytes, or its default.
func (e *Exec) Excerpt() int {
	if e.ExcerptBytes == nil {
		return MaxInlineOutput
	}
	return int(*e.ExcerptBytes)
}

// Timeout is TimeoutMS, or its default.
func (e *Exec) Timeout() time.Duration { return millis(e.TimeoutMS, DefaultExecTimeout) }

// Terminal opens an interactive shell.
type Terminal struct {
	InSandbox
	// Cols is 80 by default.
	Cols *int `json:"cols,omitempty"`
	// Rows is 24 by default.
	Rows *int `json:"rows,omitempty"`
	Process
}

// Timeout is TimeoutMS, or its default.
func (t *Terminal) Timeout() time.Duration { return millis(t.TimeoutMS, DefaultTerminalTimeout) }

// Size is Cols and Rows, or their defaults.
func (t *Terminal) Size() TerminalSize {
	size := TerminalSize{Cols: 80, Rows: 24}
	if t.Cols != nil {
		size.Cols = *t.Cols
	}
	if t.Rows != nil {
		size.Rows = *t.Rows
	}
	return size
}

// TerminalSize is the body of a resize request.
type TerminalSize struct {
	Cols int `json:"cols"`
	Rows int `json:"rows"`
}

// Cancel ends an exec or terminal of the same user.
type Cancel struct {
	Header
	// TargetID is the ID of the exec or terminal.
	TargetID string `json:"target_id"`
	// SessionID is only echoed in the result.
	SessionID string `json:"session_id,omitempty"`
}

// Session implements [Command].
func (c *Cancel) Session() string { return c.SessionID }

// Usage asks for a session's cost so far, or for the user's in this month.
type Usage struct {
	Header
	// SessionID picks the session. Without it, the answer is the user's [UserCost].
	SessionID string `json:"session_id,omitempty" refuse:"empty"`
}

// Session implements [Command].
func (u *Usage) Session() string { return u.SessionID }

// Release cancels a session's commands and closes it. Files stay.
type Release struct{ InSession }

// Terminate destroys sandboxes and closes the sessions that held them.
type Terminate struct {
	Header
	// SessionID picks that session's sandbox. Without it or Workspace, all of the user's are destroyed.
	SessionID *string `json:"session_id,omitempty" refuse:"null"`
	// Workspace picks the sandboxes of that workspace. Beside SessionID, which is narrower, it has no effect.
	Workspace string `json:"workspace,omitempty" refuse:"null,empty"`
}

// Session implements [Command].
func (t *Terminate) Session() string {
	if t.SessionID == nil {
		return ""
	}
	return *t.SessionID
}

// AtPath holds the fields of every file command.
type AtPath struct {
	InSandbox
	// Path starts at home if it is relative.
	Path string `json:"path"`
}

// FileWrite writes up to 512 KiB, making parent folders.
type FileWrite struct {
	AtPath
	// Content is the bytes to write.
	Content []byte `json:"content_base64"`
	// Offset writes into the file there. Without it the file is replaced.
	Offset *int64 `json:"offset,omitempty"`
	// Mode is the file's permissions as octal text, such as "755".
	Mode string `json:"mode,omitempty" refuse:"empty"`
}

// Permissions is Mode as chmod's bits. It reports false if there is no valid mode.
func (w *FileWrite) Permissions() (bits uint32, ok bool) {
	n, err := strconv.ParseUint(w.Mode, 8, 12)
	return uint32(n), err == nil && len(w.Mode) <= 4
}

// FileRead reads up to 512 KiB.
type FileRead struct {
	AtPath
	// Offset is the first byte to read.
	Offset int64 `json:"offset,omitempty"`
	// Length is 512 KiB by default, and at most.
	Length *int64 `json:"length,omitempty"`
}

// FileList lists a folder.
type FileList struct{ AtPath }

// FileRemove removes a file, or a folder with all that is in it.
type FileRemove struct{ AtPath }

// Metrics samples the sandbox's CPU, memory and disk.
type Metrics struct{ InSandbox }

// Adopt takes over a sandbox made elsewhere, charging only from now.
type Adopt struct {
	Header
	// Provider is where the sandbox is.
	Provider string `json:"provider"`
	// SandboxID is the provider's ID for it.
	SandboxID string `json:"sandbox_id"`
}

// Session implements [Command].
func (*Adopt) Session() string { return "" }

// GetStatus asks how another command of the same user stands.
type GetStatus struct {
	Header
	// TargetID is the ID of that command.
	TargetID string `json:"target_id"`
	// WaitMS is how long to wait for its end: at most 60 seconds, and by default not at all.
	WaitMS *int64 `json:"wait_ms,omitempty"`
	// SessionID is only echoed in the result.
	SessionID string `json:"session_id,omitempty"`
}

// Session implements [Command].
func (s *GetStatus) Session() string { return s.SessionID }

// Wait is WaitMS, or zero.
func (s *GetStatus) Wait() time.Duration { return millis(s.WaitMS, 0) }

// List asks for the user's sandboxes, open sessions and running commands.
type List struct{ Header }

// Session implements [Command].
func (*List) Session() string { return "" }

// Port asks for a URL that reaches a port in the sandbox.
type Port struct {
	InSandbox
	// Port is the TCP port's number.
	Port int `json:"port"`
}

// Checkpoint stores the files of the session's workspace outside its sandbox.
type Checkpoint struct{ InSandbox }

// SetLimit sets the most that the user may spend in a UTC month.
type SetLimit struct {
	Header
	// MonthlyMicros is null to go back to the deployment's default.
	MonthlyMicros *Micros `json:"monthly_micros" refuse:"absent"`
}

// Session implements [Command].
func (*SetLimit) Session() string { return "" }

func millis(ms *int64, byDefault time.Duration) time.Duration {
	if ms == nil {
		return byDefault
	}
	return time.Duration(*ms) * time.Millisecond
}
