package state

import (
	"cmp"
	"time"

	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// TaskKind is background work that calls a provider.
type TaskKind string

// The kinds of task.
const (
	// Kill ends the commands of sessions that have closed or reached their budget.
	Kill TaskKind = "kill"
	// Resume wakes a sandbox that its provider paused under a background command.
	Resume TaskKind = "resume"
	// Renew moves the provider's deadline.
	Renew   TaskKind = "renew"
	Pause   TaskKind = "pause"
	Destroy TaskKind = "destroy"
	// Find looks for the sandbox of a create whose answer never came.
	Find TaskKind = "find"
	// Check asks the provider what state a sandbox is in.
	Check TaskKind = "check"
	// Cost reads the provider's own counters after activity, and Poll does so now and then while a sandbox runs.
	Cost TaskKind = "cost"
	Poll TaskKind = "poll"
	// Checkpoint copies a sandbox's changed files out. A restore takes the same claim.
	Checkpoint TaskKind = "checkpoint"
	// Erase deletes a terminated workspace's checkpoints. It is at no provider, and its ID is their lineage.
	Erase TaskKind = "erase"
)

// TaskKinds lists those that are done at a provider.
func TaskKinds() []TaskKind {
	return []TaskKind{Kill, Resume, Renew, Pause, Destroy, Find, Check, Cost, Poll, Checkpoint}
}

const (
	// CostTimeout bounds one read of a provider's counters.
	CostTimeout = 2 * time.Second
	pollEvery   = 5 // intervals
	// correctionWindow is how long a provider's history may take to show a run, or its false word to be taken back.
	correctionWindow = 10 * time.Minute
	// createWindow is how long a create may take to land.
	createWindow = time.Hour
	// setupRefresh is well inside the time after which a session's stored env expires.
	setupRefresh = 12 * time.Hour
)

// Task is a task for one sandbox or, for Find, one create, whose token is then the ID.
type Task struct {
	TaskKind TaskKind
	Ref
}

// Plan is everything that a record is waiting for.
type Plan struct {
	// Tick is when [Change.Tick] next has something to do, or meter.Forever.
	Tick  Time
	Tasks map[Task]Time
}

// Idle reports whether nothing will ever fall due.
func (p Plan) Idle() bool { return p.Tick == meter.Forever && len(p.Tasks) == 0 }

// Plan tells what falls due when. upSince is when this consumer last began to get commands.
func (rec Change) Plan(upSince Time) Plan {
	p := Plan{Tick: rec.nextTick(upSince), Tasks: map[Task]Time{}}
	for _, c := range rec.Creates {
		p.Tasks[Task{Find, Ref{c.Provider, c.Token}}] = c.Until
	}
	for _, e := range rec.Erasures {
		p.Tasks[Task{TaskKind: Erase, Ref: Ref{ID: e.Lineage}}] = e.Wait.Until
	}
	for _, box := range rec.Sandboxes {
		for _, kind := range TaskKinds() {
			if due := rec.due(box, kind); due != 0 {
				p.Tasks[Task{kind, box.Ref}] = due
			}
		}
	}
	return p
}

// due is when a task falls due for a sandbox, or 0 if it does not.
func (rec Change) due(box *Sandbox, kind TaskKind) Time {
	var at Time
	// A sandbox that nobody ever held is destroyed where another would be paused.
	unused := box.Fresh && box.Role != Stray && box.State != providers.Gone
	switch kind {
	case Kill:
		// A destroy ends the commands by itself, unless it fails.
		if len(box.Stops) > 0 && box.State == providers.Running && (box.Role != ToDestroy || !box.Waits[Destroy].Untried()) {
			at = box.Changed
		}
	case Resume:
		if rec.FrozenUnderBackground(box) {
			at = box.Changed
		}
	case Renew:
		if box.Awake() && !box.Dead() && box.Role != Stray && box.RenewAt < rec.idleAt(box) {
			at = box.RenewAt
		}
	case Pause:
		firstKill := len(box.Stops) > 0 && box.Waits[Kill].Untried()
		if box.Awake() && !box.Dead() && box.Role != Stray && !unused && !firstKill {
			at = rec.pauseAfterCheckpoint(box, rec.idleAt(box))
		}
	case Destroy:
		if box.Role == ToDestroy && box.State != providers.Gone {
			at = box.Changed
		} else if unused {
			at = rec.idleAt(box)
		}
	case Check:
		if at = box.CheckAt; box.Awake() {
			at = min(cmp.Or(at, box.Run.To), box.Run.To)
		}
	case Cost:
		at = box.CostOwed
	case Poll:
		if box.Awake() && box.CostOwed == 0 && rec.Policy.Traits[box.Provider].ReportsUsage {
			at = box.CostRead.Add(pollEvery * rec.Policy.MeterInterval)
		}
	case Checkpoint:
		at = rec.checkpointAt(box)
	case Find, Erase:
	}
	if at == 0 || at == meter.Forever {
		return 0
	}
	if w := box.Waits[kind.claimKind()]; w != nil {
		at = max(at, w.Until)
	}
	return at
}

// idleAt is when a sandbox will have been idle for long enough to stop.
func (rec Change) idleAt(box *Sandbox) Time {
	if box.Meter.Holders() != nil {
		return meter.Forever
	}
	if rec.Spending.Reached {
		return max(box.IdleFrom, box.WantedUntil)
	}
	return max(box.IdleFrom.Add(rec.Policy.IdlePauseAfter), box.WantedUntil)
}
