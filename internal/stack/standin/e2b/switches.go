package e2b

import (
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
)

// Switches select among the behaviours that E2B's sources describe.
type Switches struct {
	standin.Switches

	// MaxRun is the plan's longest run. The default is 24 hours.
	MaxRun time.Duration
	// PauseRunsAt ends every run at this length, as MaxRun does, but refuses no
	// timeout. So a test can meet the longest run without waiting an hour.
	PauseRunsAt time.Duration
	// Blocked refuses create, connect, timeout and pause with 403.
	Blocked bool
	// BootFails ends a create with 500 and no sandbox.
	BootFails bool
	// FalseNotFound and FalsePaused are how many of the next reads of a running
	// sandbox wrongly say so. Each such read takes one off.
	FalseNotFound, FalsePaused int
	// RoutingFault makes the proxy say that a running sandbox was not found.
	RoutingFault bool

	// KeepSnapshots copies a sandbox's disk at each pause. LoseHost and a failed
	// pause go back to that copy, and without one they lose the whole sandbox.
	KeepSnapshots bool
	// PauseFails ends the run, answers 500 and goes back to the pause before.
	// The sandbox then shows this run's startedAt with that pause's endAt.
	PauseFails bool
	// HangUpFailsPause does the same to a pause whose caller leaves during PauseDelay.
	HangUpFailsPause bool
	// PauseRace answers a pause with 409, as when the sandbox was paused and has been resumed since.
	PauseRace bool

	// Workdir is the template's WORKDIR, as a folder under home that new sandboxes are given.
	// A process that names no folder starts there, or not at all if it has been removed.
	Workdir string
	// RootOwnsTerminal forbids an ordinary account's terminal to open its own device, as /dev/stderr does.
	RootOwnsTerminal bool

	// EventDelay hides events until they are this old.
	EventDelay time.Duration
	// DropEvents loses for good the events of what happens while it is set.
	DropEvents bool
	// NoEventsAsNotFound answers 404 instead of [] for a sandbox without events.
	NoEventsAsNotFound bool
	// SnapshotTime is added to the execution_time of a run that ends in a pause.
	SnapshotTime time.Duration

	// ExitMemory is how long envd remembers an ended process. The default is 30 s.
	ExitMemory time.Duration
}
