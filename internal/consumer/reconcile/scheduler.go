package sandboxes

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/meter"
)

// agenda is this consumer's view of what falls due when. It holds only the
// records that wait for something, and it is only ever a hint: whether work is
// due is decided again when it is claimed.
type agenda struct {
	policy *state.Policy
	// loaded means that every stored record has been seen, and upSince is since when.
	loaded  atomic.Bool
	upSince atomic.Int64

	ticks  *queue
	chores map[lineKey]*queue

	mu      sync.Mutex
	entries map[string]*entry
}

type lineKey struct {
	provider string
	chore    state.TaskKind
}

type entry struct {
	record   *state.Record
	revision uint64
	timer    *time.Timer
	// queued is what is waiting in a queue or being started. The zero Task is the tick.
	queued map[state.Task]bool
}

// item is due work in a queue.
type item struct {
	key, userID string
	task        state.Task
}

// headStart is how long the consumer that wrote a record has to do what is due before others try.
const headStart = 250 * time.Millisecond

func newAgenda(policy *state.Policy, backends map[string]*backend) *agenda {
	a := &agenda{policy: policy, ticks: newQueue(), chores: map[lineKey]*queue{}, entries: map[string]*entry{}}
	for name := range backends {
		for _, chore := range state.TaskKinds() {
			a.chores[lineKey{name, chore}] = newQueue()
		}
	}
	return a
}

func (a *agenda) up() state.Time {
	if !a.loaded.Load() {
		return now()
	}
	return state.Time(a.upSince.Load())
}

// has reports whether this revision of a record, or a later one, is known.
func (a *agenda) has(key string, revision uint64) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	e := a.entries[key]
	return e != nil && e.revision >= revision
}

// note takes a record's latest state. A nil record is an idle one.
func (a *agenda) note(key string, record *state.Record, revision uint64, ours bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	e := a.entries[key]
	switch {
	case e != nil && e.revision >= revision:
		return
	case record == nil || record.Idle || record.UserID == "":
		if e != nil {
			e.timer.Stop()
			delete(a.entries, key)
		}
		return
	case e == nil:
		e = &entry{queued: map[state.Task]bool{}}
		e.timer = time.AfterFunc(time.Hour, func() { a.review(key, 0) })
		a.entries[key] = e
	}
	e.record, e.revision = record, revision
	var delay time.Duration
	if !ours {
		delay = headStart + rand.N(headStart)
	}
	a.plan(key, e, delay)
}

func (a *agenda) review(key string, delay time.Duration) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if e := a.entries[key]; e != nil {
		a.plan(key, e, delay)
	}
}

// plan queues what is due and sets the timer for what comes next, all of it put off by delay.
func (a *agenda) plan(key string, e *entry, delay time.Duration) {
	tx := state.Change{Record: e.record, Policy: a.policy, Now: now()}
	plan, next := tx.Plan(a.up()), meter.Forever
	plan.Tasks[state.Task{}] = plan.Tick
	for task, due := range plan.Tasks {
		q := a.ticks
		if task != (state.Task{}) {
			q = a.chores[lineKey{task.Provider, task.TaskKind}]
		}
		switch {
		case q == nil || e.queued[task]:
		case due <= tx.Now && delay == 0:
			e.queued[task] = true
			q.push(item{key, e.record.UserID, task})
		default:
			next = min(next, due)
		}
	}
	// A timer stands still while the machine sleeps, so it is never trusted for long.
	e.timer.Reset(next.Clamp(tx.Now, tx.Now.Add(10*time.Minute)).Sub(tx.Now) + delay + time.Millisecond)
}

// due gives the record if queued work still seems due, and otherwise nil. Most
// that another consumer has done is caught here, without a request.
func (a *agenda) due(it item) *state.Record {
	a.mu.Lock()
	e := a.entries[it.key]
	if e == nil {
		a.mu.Unlock()
		return nil
	}
	tx := state.Change{Record: e.record, Policy: a.policy, Now: now()}
	a.mu.Unlock()
	plan := tx.Plan(a.up())
	plan.Tasks[state.Task{}] = plan.Tick
	if at, ok := plan.Tasks[it.task]; !ok || at > tx.Now {
		return nil
	}
	return tx.Record
}

// done lets the work be queued again, after delay.
func (a *agenda) done(it item, delay time.Duration) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if e := a.entries[it.key]; e != nil {
		delete(e.queued, it.task)
		a.plan(it.key, e, delay)
	}
}

func (a *agenda) clear() {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, e := range a.entries {
		e.timer.Stop()
	}
	clear(a.entries)
}

// each visits every record that waits for something. visit must not change it.
func (a *agenda) each(visit func(*state.Record)) {
	a.mu.Lock()
	records := make([]*state.Record, 0, len(a.entries))
	for _, e := range a.entries {
		records = append(records, e.record)
	}
	a.mu.Unlock()
	for _, record := range records {
		visit(record)
	}
}

type userBox struct {
	userID string
	box    *state.Sandbox
}

// awake gives, by ID, a provider's sandboxes that are believed to be running or starting.
func (a *agenda) awake(provider string) map[string]userBox {
	boxes := map[string]userBox{}
	a.each(func(record *state.Record) {
		for _, box := range record.Sandboxes {
			if box.Provider == provider && box.Awake() {
				boxes[box.ID] = userBox{record.UserID, box}
			}
		}
	})
	return boxes
}

// count gives the number of a provider's awake sandboxes that match.
func (a *agenda) count(provider string, match func(*state.Sandbox) bool) (n int) {
	a.each(func(record *state.Record) {
		for _, box := range record.Sandboxes {
			if box.Provider == provider && box.Awake() && match(box) {
				n++
			}
		}
	})
	return n
}
