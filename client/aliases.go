package client

import "github.com/sandmeter/sandmeter/internal/events"

// The types of the wire format. The JSON Schemas in the repository's api folder describe every field.
type (
	// Result is the one answer to a command.
	Result = events.Result
	// Error is a command's failure: a Code, a Message, and whether it is Retryable.
	Error = events.Error
	// Code says why a command failed.
	Code = events.Code
	// Op is the kind of a command.
	Op = events.Op
	// Sandbox describes the sandbox in use.
	Sandbox = events.Sandbox
	// Capabilities is what was found in a sandbox.
	Capabilities = events.Capabilities
	// Boot is how a session came by its sandbox.
	Boot = events.Boot
	// SelectionReason is why a provider was preferred.
	SelectionReason = events.SelectionReason
	// ExecResult is the outcome of an exec or terminal.
	ExecResult = events.ExecResult
	// Status is how an exec or terminal stands.
	Status = events.Status
	// CancelStatus is what a cancel found.
	CancelStatus = events.CancelStatus
	// Terminated is the outcome of a terminate.
	Terminated = events.Terminated
	// TerminateFailure is a sandbox that may still exist.
	TerminateFailure = events.TerminateFailure
	// FileInfo is one entry of a folder.
	FileInfo = events.FileInfo
	// FileType is the kind of a folder entry.
	FileType = events.FileType
	// Sample is a live reading of a sandbox's load.
	Sample = events.Sample
	// Cost is a session's cost so far.
	Cost = events.Cost
	// SandboxCost is a session's share of one sandbox.
	SandboxCost = events.SandboxCost
	// Micros is an amount in millionths of a US dollar.
	Micros = events.Micros
	// Env is a set of environment variables.
	Env = events.Env
	// Labels are copied to a session's ledger entries.
	Labels = events.Labels
	// FlagProperties are person properties for the rollout flag, each as JSON.
	FlagProperties = events.FlagProperties
	// RunAs is the account that a command runs under.
	RunAs = events.RunAs
	// Restored describes the checkpoint that a sandbox's files came from.
	Restored = events.Restored
	// Checkpoint describes a stored checkpoint.
	Checkpoint = events.CheckpointResult
	// CommandStatus is the outcome of a status command.
	CommandStatus = events.CommandStatus
	// CommandState is how far a command has come.
	CommandState = events.CommandState
	// Listing is a user's sandboxes, open sessions and running commands.
	Listing = events.Listing
	// ListedSandbox is one of a user's sandboxes.
	ListedSandbox = events.ListedSandbox
	// ListedSession is an open session.
	ListedSession = events.ListedSession
	// ListedCommand is a running command.
	ListedCommand = events.ListedCommand
	// Port is how to reach a port in a sandbox.
	Port = events.PortResult
	// UserCost is what a user has spent in a UTC month.
	UserCost = events.UserCost
	// OutputStream is Stdout or Stderr.
	OutputStream = events.OutputStream
)

// The values of those types.
const (
	MIOSA = events.MIOSA
	E2B   = events.E2B

	Cent = events.Cent

	AsUser = events.AsUser
	AsRoot = events.AsRoot

	Stdout = events.Stdout
	Stderr = events.Stderr

	BootCreated = events.BootCreated
	BootResumed = events.BootResumed
	BootReused  = events.BootReused

	StatusExited         = events.StatusExited
	StatusTimedOut       = events.StatusTimedOut
	StatusCancelled      = events.StatusCancelled
	StatusBudgetExceeded = events.StatusBudgetExceeded
	StatusOutputLimit    = events.StatusOutputLimit
	StatusRunning        = events.StatusRunning

	CancelCancelled    = events.CancelCancelled
	CancelAlreadyEnded = events.CancelAlreadyEnded
	CancelNotStarted   = events.CancelNotStarted

	CommandNotStarted = events.CommandNotStarted
	CommandRunning    = events.CommandRunning
	CommandEnded      = events.CommandEnded

	DefaultWorkspace = events.DefaultWorkspace

	TypeFile      = events.TypeFile
	TypeDirectory = events.TypeDirectory
	TypeSymlink   = events.TypeSymlink
	TypeOther     = events.TypeOther
)
