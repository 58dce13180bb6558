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
	// Status answers a status command. Once its target has ended, Exec is the target's.
	Status     *CommandStatus    `json:"status,omitempty"`
	List       *Listing          `json:"list,omitempty"`
	Port       *PortResult       `json:"port,omitempty"`
	Checkpoint *CheckpointResult `json:"checkpoint,omitempty"`
	UserCost   *UserCost         `json:"user_cost,omitempty"`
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
	CodeUserLimitExceeded    Code = "user_limit_exceeded"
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
	// Workspace is the name of the set of files that the sandbox holds.
	Workspace string `json:"workspace,omitempty"`
	// Restored is set if the sandbox's files were brought up to date from a checkpoint.
	Restored *Restored `json:"restored,omitempty"`
	// CheckpointError says why checkpoints are failing, for as long as they are.
	CheckpointError string `json:"checkpoint_error,omitempty"`
	// RolledBackTo is set if the provider lost the sandbox's latest run. Its files are as they were at this time, its last pause.
	RolledBackTo time.Time `json:"rolled_back_to,omitzero"`
}

// Restored describes the checkpoint that a sandbox's files came from.
type Restored struct {
	// From is the identity of the sandbox that the checkpoint was taken of.
	From         string    `json:"from"`
	CheckpointAt time.Time `json:"checkpoint_at"`
	// Complete means that none of those files can have changed since.
	Complete bool `json:"complete"`
	// Conflicts has the paths, from home, of the versions that were set aside.
	Conflicts Array[string] `json:"conflicts"`
}

// Array is a slice that is written as [] and never as null, so that a reader need not look for both.
type Array[T any] []T

// MarshalJSON implements json.Marshaler.
func (a Array[T]) MarshalJSON() ([]byte, error) {
	if a == nil {
		return []byte("[]"), nil
	}
	return Marshal([]T(a))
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

// UserCost is what a user has spent in a UTC month, over all workspaces. It
// counts idle time, and leaves out finance's adjustments.
type UserCost struct {
	// Month is written like "2026-12".
	Month       string `json:"month"`
	TotalMicros Micros `json:"total_micros"`
	// LimitMicros is null if the user has no limit.
	LimitMicros *Micros `json:"limit_micros"`
}

// CommandState is how far a command has come.
type CommandState string

// CommandNotStarted is for an ID that no consumer has begun. It may still start.
const (
	CommandNotStarted CommandState = "not_started"
	CommandRunning    CommandState = "running"
	CommandEnded      CommandState = "ended"
)

// CommandStatus is the outcome of a status command.
type CommandStatus struct {
	State CommandState `json:"state"`
	// Error is the target's failure, if it ended with one.
	Error *Error `json:"error,omitempty"`
}

// Listing is the outcome of a list.
type Listing struct {
	Sandboxes Array[ListedSandbox] `json:"sandboxes"`
	Sessions  Array[ListedSession] `json:"sessions"`
	// Commands may lack one that began in the last 2 seconds.
	Commands Array[ListedCommand] `json:"commands"`
	// CommandsTruncated is set if more are running than the oldest 1,500, which are listed.
	CommandsTruncated bool `json:"commands_truncated,omitempty"`
}

// ListedSandbox is one of a user's sandboxes.
type ListedSandbox struct {
	Provider  string `json:"provider"`
	ID        string `json:"id"`
	Workspace string `json:"workspace"`
	// State is a word such as "running" or "paused".
	State    string `json:"state"`
	Template string `json:"template"`
}

// ListedSession is an open session.
type ListedSession struct {
	SessionID string `json:"session_id"`
	Workspace string `json:"workspace"`
	Labels    Object `json:"labels"`
	Cost      Cost   `json:"cost"`
}

// ListedCommand is a running command, which may be a background one.
type ListedCommand struct {
	ID        string    `json:"id"`
	Op        Op        `json:"op"`
	SessionID string    `json:"session_id"`
	StartedAt time.Time `json:"started_at"`
}

// Object is a map that is written as {} and never as null.
type Object map[string]string

// MarshalJSON implements json.Marshaler.
func (o Object) MarshalJSON() ([]byte, error) {
	if o == nil {
		return []byte("{}"), nil
	}
	return Marshal(map[string]string(o))
}

// PortResult is how to reach a port in a sandbox.
type PortResult struct {
	URL string `json:"url"`
	// Headers must go with every request.
	Headers Object `json:"headers"`
	// Public means that anybody can reach the port.
	Public bool `json:"public"`
	// ExpiresAt is when the URL or the headers stop working, if they do.
	ExpiresAt time.Time `json:"expires_at,omitzero"`
}

// CheckpointResult describes a stored checkpoint.
type CheckpointResult struct {
	At time.Time `json:"at"`
	// Files and Bytes measure all that the checkpoint holds.
	Files int   `json:"files"`
	Bytes int64 `json:"bytes"`
	// StoredBytes is what this checkpoint added to the store.
	StoredBytes int64 `json:"stored_bytes"`
}

// TerminalReply answers a terminal's input or resize request.
type TerminalReply struct {
	OK    bool   `json:"ok"`
	Error *Error `json:"error,omitempty"`
}
