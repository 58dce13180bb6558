//go:build slow

package faulttest

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
)

// explained is how many failures get their story told. Later ones mostly have the same cause.
const explained = 8

// story is what is known about a failure, to be told in order of time.
type story []moment

type moment struct {
	at   time.Time
	text string
}

func (s *story) add(at time.Time, format string, args ...any) {
	*s = append(*s, moment{at, fmt.Sprintf(format, args...)})
}

// failCommand tells of the command and of the sandboxes that it ran in.
func (w *world) failCommand(t *trial, problem string) {
	var s story
	for _, at := range t.sends {
		s.add(at, "sent for %s: %s", t.Head().UserID, t.script.text)
	}
	for _, msg := range t.output {
		s.add(msg.Time, "%d bytes of %s stored at %s", len(msg.Data), msg.Header.Get(events.HeaderStream), msg.Header.Get(events.HeaderOffset))
	}
	ended := time.Now()
	for _, msg := range t.stored {
		ended = msg.Time
		s.add(ended, "result stored: %.900s", msg.Data)
	}
	for _, heard := range t.copies {
		if len(t.stored) == 0 || string(heard) != string(t.stored[0].Data) {
			s.add(ended, "result heard: %.900s", heard)
		}
	}
	for _, a := range w.accounts() {
		if slices.Contains(t.ranIn, a.cloud.Home(a.truth.ID)) {
			s.addRuns(a)
		}
	}
	session, _, _ := strings.Cut(t.id, "-")
	w.fail(fmt.Sprintf("%s %s %s", t.Op(), t.id, problem), s, session, t.sends[0], ended)
}

// failSandbox tells of the sandbox's true runs, its readings and the requests that named it.
func (w *world) failSandbox(a account, problem string) {
	var s story
	s.addRuns(a)
	// In the middle of a run, requests and ordinary readings say nothing.
	nearChange := func(at time.Time) bool {
		return !slices.ContainsFunc(a.truth.Runs, func(run standin.Run) bool {
			return at.After(run.From.Add(ackWait)) && at.Before(cmp.Or(run.To, time.Now()).Add(-2*ackWait))
		})
	}
	for _, r := range w.Readings(a.cloud.name, a.truth.ID) {
		ordinary := len(r.Entries) > 0 && r.Entries[0].Kind != events.KindCorrection && r.Entries[0].Kind != events.KindTrueUp
		if ordinary && !nearChange(r.From) && !nearChange(r.To) {
			continue
		}
		var entries []string
		for _, e := range r.Entries {
			entries = append(entries, fmt.Sprintf("%s %s %d ms", e.Kind, e.SessionID, e.RunningMS))
		}
		s.add(r.To, "reading %d from %s, %s, %d ms in all: %s", r.Seq, w.clock(r.From), r.State, r.TotalRunningMS, strings.Join(entries, ", "))
	}
	for _, r := range a.cloud.Requests() {
		if r.Sandbox == a.truth.ID && nearChange(r.Time) {
			s.add(r.Time, "request: %s", r.Call)
		}
	}
	ended := a.truth.Created
	for _, run := range a.truth.Runs {
		ended = cmp.Or(run.To, time.Now())
	}
	w.fail(fmt.Sprintf("%s sandbox %s %s", a.cloud.name, a.truth.ID, problem), s, a.truth.ID, a.truth.Created, ended)
}

// failFile tells of all that the file's user was told of their sandboxes, from the write until it was looked for.
func (w *world) failFile(file keptFile, sought events.Result) {
	var s story
	user := file.write.Head().UserID
	for _, c := range w.agent.sent {
		if box := c.answer.Sandbox; c.Head().UserID == user && box != nil && c.Op() != events.OpUsage && !c.answeredAt.Before(file.write.answeredAt) {
			s.add(c.answeredAt, "%s %s in %s: restored %+v, left behind %q, rolled back to %s, checkpoint error %q",
				c.Op(), c.id, box.Identity, box.Restored, box.LeftBehind, w.clock(box.RolledBackTo), box.CheckpointError)
		}
	}
	for _, a := range w.accounts() {
		if slices.Contains(a.users, user) {
			s.addRuns(a)
		}
	}
	w.fail(fmt.Sprintf("%s does not find the file of %s, though %s reported a checkpoint from after it", sought.ID, file.write.id, file.report.id),
		s, sought.Sandbox.ID, file.write.sends[0], time.Now())
}

func (s *story) addRuns(a account) {
	for _, run := range a.truth.Runs {
		s.add(run.From, "TRUTH: %s starts", a.truth.ID)
		if !run.To.IsZero() {
			s.add(run.To, "TRUTH: %s stops after %s; in the end it is %s", a.truth.ID, run.Duration().Round(time.Millisecond), a.truth.State)
		}
	}
}

// fail adds to a story the faults around a period, and the consumers' log lines that hold a name.
func (w *world) fail(headline string, s story, name string, from, to time.Time) {
	if w.findings++; w.findings > explained {
		w.t.Error(headline)
		return
	}
	for _, b := range w.history.struck {
		if b.to.After(from.Add(-acquireTimeout)) && b.from.Before(to.Add(ackWait)) {
			s.add(b.from, "FAULT until %s: %s (%s)", w.clock(b.to), b.kind, b.detail)
		}
	}
	slices.SortStableFunc(s, func(a, b moment) int { return a.at.Compare(b.at) })
	var text strings.Builder
	for _, m := range s {
		fmt.Fprintf(&text, "%9s %s\n", w.clock(m.at), m.text)
	}
	for _, consumer := range consumers {
		for _, process := range w.programs[consumer].lives {
			for line := range strings.Lines(process.Output()) {
				if strings.Contains(line, name) {
					fmt.Fprintf(&text, "%s: %s", consumer, line)
				}
			}
		}
	}
	w.t.Errorf("%s\nthe run began at %s\n%s", headline, w.began.UTC().Format("15:04:05.000"), text.String())
}
