package events

import "time"

// Op is the kind of a command: the last token of its subject.
type Op string

// The ops.
const (
	OpAcquire    Op = "acquire"
	OpExec       Op = "exec"
	OpCancel     Op = "cancel"
	OpUsage      Op = "usage"
	OpRelease    Op = "release"
	OpTerminate  Op = "terminate"
	OpFileWrite  Op = "file_write"
	OpFileRead   Op = "file_read"
	OpFileList   Op = "file_list"
	OpFileRemove Op = "file_remove"
	OpMetrics    Op = "metrics"
	OpTerminal   Op = "terminal"
	OpAdopt      Op = "adopt"
)

// Urgent reports whether the op stops work. Such commands never expire and
// never wait behind others.
func (op Op) Urgent() bool { return op == OpCancel || op == OpRelease || op == OpTerminate }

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

	MaxTimeout             = 24 * time.Hour
	DefaultExecTimeout     = 10 * time.Minute
	DefaultTerminalTimeout = time.Hour
	DefaultStartWithin     = 5 * time.Minute
	// Retention is how long results, output and closed sessions can be read,
	// and how long a command's ID stays used.
	Retention = 24 * time.Hour
)

// Command is a pointer to one of the command types in this package.
type Command interface {
	Op() Op
	// Head gives the fields that all commands share.
	Head() *Header
	// Session is the session that the command names, or "".
	Session() string
	check(p *problems)
}

// Commands returns an empty command of every op.
func Commands() []Command {
	return []Command{
		&Acquire{}, &Exec{}, &Cancel{}, &Usage{}, &Release{}, &Terminate{}, &FileWrite{},
		&FileRead{}, &FileList{}, &FileRemove{}, &Metrics{}, &Terminal{}, &Adopt{},
	}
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
	ExpectSandbox string `json:"expect_sandbox,omitempty"`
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
}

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

// Usage asks for a session's cost so far.
type Usage struct{ InSession }

// Release cancels a session's commands and closes it. Files stay.
type Release struct{ InSession }

// Terminate destroys sandboxes and closes the sessions that held them.
type Terminate struct {
	Header
	// SessionID picks that session's sandbox. Without it, all of the user's are destroyed.
	SessionID *string `json:"session_id,omitempty"`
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

func (*Acquire) Op() Op    { return OpAcquire }
func (*Exec) Op() Op       { return OpExec }
func (*Cancel) Op() Op     { return OpCancel }
func (*Usage) Op() Op      { return OpUsage }
func (*Release) Op() Op    { return OpRelease }
func (*Terminate) Op() Op  { return OpTerminate }
func (*FileWrite) Op() Op  { return OpFileWrite }
func (*FileRead) Op() Op   { return OpFileRead }
func (*FileList) Op() Op   { return OpFileList }
func (*FileRemove) Op() Op { return OpFileRemove }
func (*Metrics) Op() Op    { return OpMetrics }
func (*Terminal) Op() Op   { return OpTerminal }
func (*Adopt) Op() Op      { return OpAdopt }

func millis(ms *int64, byDefault time.Duration) time.Duration {
	if ms == nil {
		return byDefault
	}
	return time.Duration(*ms) * time.Millisecond
}
