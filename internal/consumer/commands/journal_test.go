package commands

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/clock"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
)

func TestEveryOpHasASoundRow(t *testing.T) {
	for _, c := range events.Commands() {
		row := opTable[c.Op()]
		switch {
		case row.handle == nil:
			t.Errorf("%s has no row", c.Op())
		case row.urgent != c.Op().Urgent():
			t.Errorf("%s is urgent in only one of the table and the wire format", c.Op())
		case !row.repeatable && !row.journalled:
			t.Errorf("%s may not be repeated, and nothing records that it has run", c.Op())
		}
	}
}

// The sandbox runs one start of each name. The provider delivers some of the starts that it says it refused.
func TestNoOrderOfRefusalsAndTombstonesRunsACommandTwice(t *testing.T) {
	box := state.Binding{Ref: state.Ref{Provider: "p", ID: "a"}}
	for seed := range uint64(500) {
		random := rand.New(rand.NewPCG(seed, 0))
		claims, runs := map[string]string{}, 0
		deliver := func(name string) {
			if claims[name] == "" {
				claims[name] = "run"
				runs++
			}
		}
		ran := func(name string) bool {
			if claims[name] == "" {
				claims[name] = "tomb"
			}
			return claims[name] == "run"
		}
		var e entry
		var late []string
		for step := 0; step < 20 && e.Phase == waiting; step++ {
			if e.Refused.Name != "" && random.IntN(3) == 0 {
				e.settleRefusal(e.Refused, ran(e.Refused.Name))
				continue
			}
			e.begin(start{By: fmt.Sprint(step), Sandbox: box})
			attempt := e.Start
			switch random.IntN(4) {
			case 0:
				deliver(attempt.Name)
			case 1:
				late = append(late, attempt.Name)
			}
			if random.IntN(2) == 0 {
				e.noteRefusal(attempt)
			} else if !ran(attempt.Name) {
				e.callOff(attempt)
			}
		}
		for _, name := range late {
			deliver(name)
		}
		if runs > 1 || (runs == 1 && e.Phase == waiting && e.Refused.Name == "") {
			t.Fatalf("seed %d: %d runs, and the entry is %+v", seed, runs, e)
		}
	}
}

func TestStaleRefusalDoesNotUndoALaterStart(t *testing.T) {
	var e entry
	e.begin(start{By: "frozen"})
	first := e.Start
	e.noteRefusal(first)
	e.begin(start{By: "next"})
	if e.noteRefusal(first); e.Phase != starting || e.Start.Name != first.Name {
		t.Fatalf("the entry is %+v", e)
	}
}

func TestEntryOfFormat1IsWrittenAsFormat2(t *testing.T) {
	e, err := streams.Decode[entry]([]byte(`{"v":1,"data":{"hash":"h","op":"exec","phase":"starting","start":{"by":"x","name":"n-1","tag":"t"}}}`))
	if err != nil || e.state() != events.CommandRunning || e.Start.Name != "n-1" {
		t.Fatalf("read %+v, %v", e, err)
	}
	if raw, err := streams.Encode(e); err != nil || !bytes.HasPrefix(raw, []byte(`{"v":2,`)) {
		t.Fatalf("wrote %s, %v", raw, err)
	}
}

func TestWhatMayStartAndWhen(t *testing.T) {
	now := noon
	runner := &Runner{Options: Options{Clock: clock.New(func() time.Time { return now })}}
	head := events.Header{UserID: "ada"}
	exec, release := &events.Exec{}, &events.Release{}
	exec.Header, release.Header = head, head
	expired := &events.Error{Code: events.CodeExpired}
	for name, c := range map[string]struct {
		command events.Command
		entry   entry
		waited  time.Duration
		want    error
	}{
		"in time":                    {command: exec, waited: events.DefaultStartWithin},
		"too late":                   {command: exec, waited: events.DefaultStartWithin + time.Second, want: expired},
		"urgent, a day later":        {command: release, waited: 24 * time.Hour},
		"begun, a day later":         {command: exec, entry: entry{Phase: starting}, waited: 24 * time.Hour},
		"answered":                   {command: exec, entry: entry{Phase: done}, want: errAnswered},
		"cancelled first":            {command: exec, entry: entry{Cancels: []cancellation{{UserID: "ada", ID: "c"}}}, want: errCancelled},
		"cancelled by somebody else": {command: exec, entry: entry{Cancels: []cancellation{{UserID: "eve", ID: "c"}}}},
	} {
		op := c.command.Op()
		h := &handler{
			delivery: &delivery{origin: origin{Stored: noon.UnixNano()}, op: op},
			runner:   runner, row: opTable[op], command: c.command, from: events.Origin{UserID: "ada"},
		}
		now = noon.Add(c.waited)
		if got := h.startable(&c.entry); !errors.Is(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestIDIsFreeADayAfterItsCommandReallyEnded(t *testing.T) {
	e := entry{Phase: done, Status: events.StatusRunning, Finished: noon}
	if e.state() != events.CommandRunning {
		t.Fatalf("a background command is %s", e.state())
	}
	e.Ending = &ending{At: noon.Add(20 * time.Hour)}
	if e.state() != events.CommandEnded || e.forgotten(noon.Add(44*time.Hour)) || !e.forgotten(noon.Add(45*time.Hour)) {
		t.Fatalf("after its end it is %s, or is forgotten at the wrong time", e.state())
	}
}
