package events

import (
	"fmt"
	"time"
)

// Result is the one answer to a command.
type Result struct {
	ID        string `json:"id"`
	Op        Op     `json:"op"`
	UserID    string `json:"user_id,omitempty"`
	SessionID string `json:"session_id,omitempty"`
	// OK means that we know what happened. A non-zero exit is OK.
	OK    bool   `json:"ok"`
	Error *Error `json:"error,omitempty"`

	Sandbox    *Sandbox      `json:"sandbox,omitempty"`
	Exec       *ExecResult   `json:"exec,omitempty"`
	Cancel     *CancelResult `json:"cancel,omitempty"`
	Terminated *Terminated   `json:"terminated,omitempty"`
	File       *File         `json:"file,omitempty"`
	Files      []FileInfo    `json:"files,omitzero"`
	// FilesTruncated is set when a folder has more entries than fit in a result.
	FilesTruncated bool `json:"files_truncated,omitempty"`
	// Metrics is null if sampling failed.
	Metrics Sampled `json:"metrics,omitzero"`
	Cost    *Cost   `json:"cost,omitempty"`
}

// Code says why a command failed.
type Code string

// The error codes.
const (
	CodeInvalidCommand       Code = "invalid_command"
	CodeExpired              Code = "expired"
	CodeSessionNotFound      Code = "session_not_found"
	CodeSessionClosed        Code = "session_closed"
	CodeNotFound             Code = "not_found"
	CodeProviderUnavailable  Code = "provider_unavailable"
	CodeWorkspaceUnavailable Code = "workspace_unavailable"
	CodeSandboxChanged       Code = "sandbox_changed"
	CodeBudgetExceeded       Code = "budget_exceeded"
	CodeLimitExceeded        Code = "limit_exceeded"
	CodeTerminateIncomplete  Code = "terminate_incomplete"
	CodeOutcomeUnknown       Code = "outcome_unknown"
	CodeInternal             Code = "internal"
)

// Error is a command's failure.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
	// Retryable means that nothing ran and a new ID may succeed.
	Retryable bool `json:"retryable"`
}

// Errorf makes an Error, retryable if its code is one that passes with time.
func Errorf(code Code, format string, args ...any) *Error {
	retryable := code == CodeExpired || code == CodeProviderUnavailable ||
		code == CodeWorkspaceUnavailable || code == CodeLimitExceeded
	return &Error{Code: code, Message: fmt.Sprintf(format, args...), Retryable: retryable}
}

func (e *Error) Error() string {
	if e.Message == "" {
		return string(e.Code)
	}
	return string(e.Code) + ": " + e.Message
}

// Is makes errors.Is compare by code.
func (e *Error) Is(target error) bool {
	other, ok := target.(*Error)
	return ok && other.Code == e.Code
}

// Boot is how a session came by its sandbox.
type Boot string

// The boot paths.
const (
	BootCreated Boot = "created"
	BootResumed Boot = "resumed"
	BootReused  Boot = "reused"
)

// SelectionReason is why a provider was preferred.
type SelectionReason string

// The selection reasons.
const (
	ReasonWorkspaceKept     SelectionReason = "workspace_kept"
	ReasonRequested         SelectionReason = "requested"
	ReasonConfigured        SelectionReason = "configured"
	ReasonMiosaUnconfigured SelectionReason = "miosa_configuration_unavailable"
	ReasonRollout           SelectionReason = "miosa_rollout"
	ReasonRolloutControl    SelectionReason = "miosa_rollout_control"
	ReasonFlagUnavailable   SelectionReason = "flag_unavailable"
)

// Sandbox describes the sandbox in use.
type Sandbox struct {
	Provider string `json:"provider"`
	ID       string `json:"id"`
	// Identity is what expect_sandbox is compared with.
	Identity        string          `json:"identity"`
	Boot            Boot            `json:"boot,omitempty"`
	SelectionReason SelectionReason `json:"selection_reason,omitempty"`
	// FallbackFrom is the preferred provider, if it could not deliver.
	FallbackFrom string `json:"fallback_from,omitempty"`
	// LeftBehind is the identity of the sandbox where the user last worked, if this is another.
	LeftBehind string `json:"left_behind,omitempty"`
	// Capabilities is on the result of an acquire.
	Capabilities *Capabilities `json:"capabilities,omitempty"`
}

// Capabilities is what was found in a sandbox.
type Capabilities struct {
	Terminal bool   `json:"terminal"`
	Root     bool   `json:"root"`
	Home     string `json:"home"`
	Template string `json:"template"`
	VCPUs    int    `json:"vcpus"`
	MemoryMB int    `json:"memory_mb"`
	// Tools maps a program's name to its version.
	Tools map[string]string `json:"tools"`
}

// Status is how an exec or terminal stands.
type Status string

// The statuses. Only StatusExited has an exit code.
const (
	StatusExited         Status = "exited"
	StatusTimedOut       Status = "timed_out"
	StatusCancelled      Status = "cancelled"
	StatusBudgetExceeded Status = "budget_exceeded"
	StatusOutputLimit    Status = "output_limit"
	StatusRunning        Status = "running"
)

// ExecResult is the outcome of an exec or terminal.
type ExecResult struct {
	Status   Status `json:"status"`
	ExitCode *int   `json:"exit_code,omitempty"`
	// PID is set for a background command.
	PID int `json:"pid,omitempty"`
	// Stdout is up to 64 KiB as text: the head and the tail.
	Stdout string `json:"stdout"`
	// Stderr is up to 64 KiB as text: the head and the tail.
	Stderr      string `json:"stderr"`
	StdoutBytes int64  `json:"stdout_bytes"`
	StderrBytes int64  `json:"stderr_bytes"`
	// Truncated means that Stdout or Stderr leaves out a middle part.
	Truncated  bool  `json:"truncated"`
	DurationMS int64 `json:"duration_ms"`
	// OutputDir is the folder in the sandbox that holds the full output.
	OutputDir string `json:"output_dir,omitempty"`
}

// CancelStatus is what a cancel found.
type CancelStatus string

// After CancelNotStarted the target never starts.
const (
	CancelCancelled    CancelStatus = "cancelled"
	CancelAlreadyEnded CancelStatus = "already_ended"
	CancelNotStarted   CancelStatus = "not_started"
)

// CancelResult is the outcome of a cancel.
type CancelResult struct {
	Status CancelStatus `json:"status"`
}

// Terminated is the outcome of a terminate.
type Terminated struct {
	Total       int                `json:"total"`
	Killed      int                `json:"killed"`
	AlreadyGone int                `json:"already_gone"`
	Failed      []TerminateFailure `json:"failed"`
}

// TerminateFailure is a sandbox that may still exist.
type TerminateFailure struct {
	Provider string `json:"provider"`
	// SandboxID is empty if the provider could not even list the user's sandboxes.
	SandboxID string `json:"sandbox_id"`
	Message   string `json:"message"`
}

// File is the outcome of a read or write.
type File struct {
	// Content is the bytes read.
	Content []byte `json:"content_base64,omitzero"`
	// Size is that of the whole file.
	Size int64 `json:"size"`
}

// FileType is the kind of a folder entry.
type FileType string

// The file types.
const (
	TypeFile      FileType = "file"
	TypeDirectory FileType = "directory"
	TypeSymlink   FileType = "symlink"
	TypeOther     FileType = "other"
)

// FileInfo is one entry of a folder.
type FileInfo struct {
	Name       string    `json:"name"`
	Type       FileType  `json:"type"`
	Size       int64     `json:"size"`
	ModifiedAt time.Time `json:"modified_at"`
}

// Cost is a session's cost so far. It leaves out idle time.
type Cost struct {
	TotalMicros Micros        `json:"total_micros"`
	BySandbox   []SandboxCost `json:"by_sandbox"`
}

// SandboxCost is a session's share of one sandbox.
type SandboxCost struct {
	Provider     string `json:"provider"`
	SandboxID    string `json:"sandbox_id"`
	RunningMS    int64  `json:"running_ms"`
	AmountMicros Micros `json:"amount_micros"`
}

// TerminalReply answers a terminal's input or resize request.
type TerminalReply struct {
	OK    bool   `json:"ok"`
	Error *Error `json:"error,omitempty"`
}
