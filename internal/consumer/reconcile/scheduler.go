package reconcile

import (
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// scheduler is this consumer's view of what falls due when. It holds only the
// records that wait for something, and it is only ever a hint: whether work is
// due is decided again when it is claimed.
type scheduler struct {
	policy *state.Policy
	now    func() state.Time
	// loaded means that every stored record has been seen.
	loaded atomic.Bool
	// upSince gives the end of this consumer's last outage.
	upSince func() state.Time

	ticks *queue
	tasks map[laneKey]*queue

	mu      sync.Mutex
	entries map[string]*entry
}

type laneKey struct {
	provider string
	kind     state.TaskKind
}

type entry struct {
	record   *state.Record
	revision uint64
	timer    *time.Timer
	// queued is what is waiting in a queue or being started. The zero Task is the tick.
	queued map[state.Task]bool
	// failures counts the tries in a row that could not change the record or send its readings.
	failures int
}

// item is due work in a queue.
type item struct {
	key, userID string
	task        state.Task
}

// headStart is how long the consumer that wrote a record has to do what is due before others try.
const headStart = 250 * time.Millisecond

func newScheduler(policy *state.Policy, pools sandboxes.Pools, now, upSince func() state.Time) *scheduler {
	s := &scheduler{policy: policy, now: now, upSince: upSince, ticks: newQueue(), tasks: map[laneKey]*queue{}, entries: map[string]*entry{}}
	if policy.Checkpoints {
		s.tasks[laneKey{kind: state.Erase}] = newQueue()
	}
	for name := range pools {
		for _, kind := range state.TaskKinds() {
			s.tasks[laneKey{name, kind}] = newQueue()
		}
	}
	return s
}

// has reports whether this revision of a record, or a later one, is known.
func (s *scheduler) has(key string, revision uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.entries[key]
	return e != nil && e.revision >= revision
}

// note takes a record's latest state. A nil record is an idle one.
func (s *scheduler) note(key string, record *state.Record, revision uint64, ours bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.entries[key]
	switch {
	case e != nil && e.revision >= revision:
		return
	case record == nil || record.Idle || record.UserID == "":
		if e != nil {
			e.timer.Stop()
			delete(s.entries, key)
		}
		return
	case e == nil:
		e = &entry{queued: map[state.Task]bool{}}
		e.timer = time.AfterFunc(time.Hour, func() { s.review(key, 0) })
		s.entries[key] = e
	}
	e.record, e.revision = record, revision
	var delay time.Duration
	if !ours {
		delay = headStart + rand.N(headStart)
	}
	s.plan(key, e, delay)
}

func (s *scheduler) review(key string, delay time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if e := s.entries[key]; e != nil {
		s.plan(key, e, delay)
	}
}

// plan queues what is due and sets the timer for what comes next, all of it put off by delay.
func (s *scheduler) plan(key string, e *entry, delay time.Duration) {
	rec := state.Change{Record: e.record, Policy: s.policy, Now: s.now()}
	plan, next := rec.Plan(s.upSince()), meter.Forever
	plan.Tasks[state.Task{}] = plan.Tick
	for task, due := range plan.Tasks {
		q := s.ticks
		if task != (state.Task{}) {
			q = s.tasks[laneKey{task.Provider, task.TaskKind}]
		}
		switch {
		case q == nil || e.queued[task]:
		case due <= rec.Now && delay == 0:
			e.queued[task] = true
			q.push(item{key: key, userID: e.record.UserID, task: task})
		default:
			next = min(next, due)
		}
	}
	// A timer stands still while the machine sleeps, so it is never trusted for long.
	e.timer.Reset(next.Clamp(rec.Now, rec.Now.Add(10*time.Minute)).Sub(rec.Now) + delay + time.Millisecond)
}

// due gives the record if queued work still seems due, and otherwise nil. Most
// that another consumer has done is caught here, without a request.
func (s *scheduler) due(it item) *state.Record {
	s.mu.Lock()
	e := s.entries[it.key]
	if e == nil {
		s.mu.Unlock()
		return nil
	}
	rec := state.Change{Record: e.record, Policy: s.policy, Now: s.now()}
	s.mu.Unlock()
	plan := rec.Plan(s.upSince())
	plan.Tasks[state.Task{}] = plan.Tick
	if at, ok := plan.Tasks[it.task]; !ok || at > rec.Now {
		return nil
	}
	return rec.Record
}

// done lets the work be queued again. After a failure, all of that user's work is put off, for longer each time.
func (s *scheduler) done(it item, failure error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.entries[it.key]
	if e == nil {
		return
	}
	delete(e.queued, it.task)
	if failure == nil {
		e.failures = 0
		s.plan(it.key, e, 0)
		return
	}
	schedule := wait.Loop
	if errors.Is(failure, store.ErrBadRecord) {
		schedule = wait.Task
	}
	s.plan(it.key, e, schedule.Delay(e.failures))
	e.failures++
}

func (s *scheduler) clear() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range s.entries {
		e.timer.Stop()
	}
	clear(s.entries)
}

// each visits every record that waits for something. visit must not change it.
func (s *scheduler) each(visit func(*state.Record)) {
	s.mu.Lock()
	records := make([]*state.Record, 0, len(s.entries))
	for _, e := range s.entries {
		records = append(records, e.record)
	}
	s.mu.Unlock()
	for _, record := range records {
		visit(record)
	}
}

type userBox struct {
	userID string
	box    *state.Sandbox
}

// awake gives, by ID, a provider's sandboxes that are believed to be running or starting.
func (s *scheduler) awake(provider string) map[string]userBox {
	boxes := map[string]userBox{}
	s.each(func(record *state.Record) {
		for _, box := range record.Sandboxes {
			if box.Provider == provider && box.Awake() {
				boxes[box.ID] = userBox{userID: record.UserID, box: box}
			}
		}
	})
	return boxes
}

// count gives the number of a provider's awake sandboxes that match.
func (s *scheduler) count(provider string, match func(*state.Sandbox) bool) (n int) {
	s.each(func(record *state.Record) {
		for _, box := range record.Sandboxes {
			if box.Provider == provider && box.Awake() && match(box) {
				n++
			}
		}
	})
	return n
}
