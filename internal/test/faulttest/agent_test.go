//go:build slow

package faulttest

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// agent is what the sessions have sent and heard.
type agent struct {
	mu   sync.Mutex
	sent []*command
	byID map[string]*command
	// users gives, by a sandbox's ID, those who were told that it is theirs.
	users map[string][]string
	// acquiring has an element for each acquire that is under way.
	acquiring chan struct{}
}

// command is one that the queue accepted.
type command struct {
	events.Command
	id string
	// script is an exec's. Its stdout is also the content of a file that is written or read.
	script script
	// heard is closed at the first copy of its result.
	heard chan struct{}

	// The agent's lock guards these. sends holds when each publish began.
	sends  []time.Time
	copies [][]byte
	// answer is the result that its sender got, at answeredAt.
	answer     events.Result
	answeredAt time.Time
}

// listen is the plain subscriber. It misses what is published while it reconnects.
func (w *world) listen() {
	w.agent.byID, w.agent.users = map[string]*command{}, map[string][]string{}
	_, err := w.JS.Conn().Subscribe(events.ResultPrefix+">", func(msg *nats.Msg) {
		w.agent.mu.Lock()
		defer w.agent.mu.Unlock()
		if c := w.agent.byID[strings.TrimPrefix(msg.Subject, events.ResultPrefix)]; c != nil {
			if c.copies = append(c.copies, msg.Data); len(c.copies) == 1 {
				close(c.heard)
			}
		}
	})
	w.must(err)
}

// errand is a session under way.
type errand struct {
	*world
	session
	serial int
}

func (w *world) work(s session) {
	e := &errand{world: w, session: s}
	if !e.acquire(nil) {
		return
	}
	for _, step := range s.steps {
		e.take(step)
	}
	switch s.ending {
	case lapse:
		return
	case terminateOwn:
		e.do(&events.Terminate{Header: s.In().Header, SessionID: &s.ID}, script{}, never)
		return
	case terminateAll:
		e.do(s.TerminateAll(), script{}, never)
		return
	case releaseBusy:
		defer e.await(e.send(s.Exec(""), endless))
		time.Sleep(s.steps[0].delay)
	case overspend:
		const budget = 60 // two seconds of a whole sandbox
		if e.acquire(new(events.Micros(budget))) {
			e.do(s.Exec(""), endless, never)
		}
	case release:
	}
	e.do(s.Release(), script{}, s.steps[0].resend)
}

// acquire outwaits a provider that is being skipped. Giving up instead would use up the workload in that time.
func (e *errand) acquire(budget *events.Micros) bool {
	for pause := 250 * time.Millisecond; ; pause *= 2 {
		c := e.Acquire(e.provider)
		c.BudgetMicros = budget
		e.agent.acquiring <- struct{}{}
		result := e.do(c, script{}, e.steps[0].resend)
		<-e.agent.acquiring
		if result.Error == nil || !result.Error.Retryable || pause > 30*time.Second {
			return result.OK
		}
		if e.size.attended {
			e.enableProviders()
		}
		time.Sleep(pause)
	}
}

// enableProviders is "sandmeter provider enable". If NATS is down, the next refusal brings another try.
func (w *world) enableProviders() {
	ctx, stop := context.WithTimeout(context.Background(), time.Second)
	defer stop()
	for _, c := range w.clouds {
		_ = store.OpenSwitches(w.JS).SetDrained(ctx, c.name, false)
	}
}

func (e *errand) take(s step) {
	exec := e.Exec("")
	switch s.action {
	case cancel:
		target := e.send(exec, s.script)
		time.Sleep(s.delay)
		// A cancel that could not be confirmed is sent anew, or an endless command would never end.
		for range 3 {
			if e.do(e.Cancel(target.id), script{}, s.resend).OK {
				break
			}
		}
		e.await(target)
		return
	case writeAndRead:
		at := e.At(filepath.Join(e.marks, fmt.Sprintf("%s-%d.file", e.ID, e.serial)))
		e.do(&events.FileWrite{AtPath: at, Content: []byte(s.script.stdout)}, s.script, s.resend)
		e.do(&events.FileRead{AtPath: at}, s.script, never)
		return
	case askUsage:
		e.do(e.Usage(), script{}, s.resend)
		return
	case checkpoint:
		if e.do(exec, s.script, never); e.size.workspaces {
			e.do(&events.Checkpoint{InSandbox: e.Box()}, script{}, s.resend)
		}
		return
	case timeOut:
		exec.TimeoutMS = new(int64(1000))
	case background:
		exec.Background = true
	case execute:
	}
	e.do(exec, s.script, s.resend)
}

func (e *errand) do(body events.Command, s script, resend resend) events.Result {
	c := e.send(body, s)
	if resend == atOnce {
		e.publish(c)
	}
	result := e.await(c)
	if resend == afterResult {
		e.publish(c)
	}
	return result
}

// send names a command and publishes it. An exec first appends its sandbox's home to a file of its own.
func (e *errand) send(body events.Command, s script) *command {
	e.serial++
	c := &command{Command: body, id: fmt.Sprintf("%s-%02d", e.ID, e.serial), script: s, heard: make(chan struct{})}
	body.Head().ID = c.id
	if exec, ok := body.(*events.Exec); ok {
		exec.Command = fmt.Sprintf(`echo "$HOME" >>'%s'; %s`, filepath.Join(e.marks, c.id), keeping(s, c.id))
	}
	e.agent.mu.Lock()
	e.agent.sent, e.agent.byID[c.id] = append(e.agent.sent, c), c
	e.agent.mu.Unlock()
	e.publish(c)
	return c
}

func (w *world) publish(c *command) {
	w.agent.mu.Lock()
	c.sends = append(c.sends, time.Now())
	w.agent.mu.Unlock()
	w.Send(c.Command)
}

// await gives a command's result, or the zero one if none comes. Judging either is left for the end.
func (w *world) await(c *command) (result events.Result) {
	results := streams.Open(w.JS, events.StreamResults)
	var body []byte
	for deadline := time.Now().Add(2 * testenv.Patience); body == nil && time.Now().Before(deadline); {
		select {
		case <-c.heard:
			w.agent.mu.Lock()
			body = c.copies[0]
			w.agent.mu.Unlock()
		case <-time.After(time.Second):
			if msg, _ := results.Last(context.Background(), events.ResultSubject(c.id)); msg != nil {
				body = msg.Data
			}
		}
	}
	_ = json.Unmarshal(body, &result)
	w.agent.mu.Lock()
	defer w.agent.mu.Unlock()
	c.answer, c.answeredAt = result, time.Now()
	if box := result.Sandbox; box != nil && !slices.Contains(w.agent.users[box.ID], c.Head().UserID) {
		w.agent.users[box.ID] = append(w.agent.users[box.ID], c.Head().UserID)
	}
	return result
}

// ranIn gives the home of the sandbox for each time that an exec has started.
func (w *world) ranIn(c *command) []string {
	marks, err := os.ReadFile(filepath.Join(w.marks, c.id))
	if err != nil && !os.IsNotExist(err) {
		w.t.Error(err)
	}
	return strings.FieldsFunc(string(marks), func(r rune) bool { return r == '\n' })
}

// busyHomes counts, by their sandbox's home, the execs that have started and have no result yet.
func (w *world) busyHomes() map[string]int {
	w.agent.mu.Lock()
	waiting := slices.DeleteFunc(slices.Clone(w.agent.sent), func(c *command) bool { return !c.answeredAt.IsZero() })
	w.agent.mu.Unlock()
	homes := map[string]int{}
	for _, c := range waiting {
		for _, home := range w.ranIn(c) {
			homes[home]++
		}
	}
	return homes
}
