package e2e

import (
	"bytes"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/e2b"
	"github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

// runsOf counts the lines that a command has added to the file runs, in every sandbox of both providers.
func (w *world) runsOf(id string) (runs int) {
	for _, name := range []string{events.MIOSA, events.E2B} {
		for _, box := range w.provider(name).Sandboxes() {
			runs += strings.Count(w.file(sandboxAt(name, box.ID), "runs"), id+"\n")
		}
	}
	return runs
}

// counted is an exec that runsOf can count. Only the request that starts it holds its cwd.
func counted(id string) *events.Exec {
	c := s1.Exec("echo " + id + " >> ~/runs")
	c.ID, c.Cwd = id, startMark
	return c
}

const startMark = "././././."

func isStart(r standin.Request) bool {
	return r.Call == standin.CallExec && bytes.Contains(r.Body, []byte(startMark))
}

// underEveryReply sends a command for each reply that a provider may give to its start, before and after delivery,
// and requires that each is ok. Each start must hold startMark. It gives the IDs.
func (w *world) underEveryReply(name string, command func(id string) events.Command) []string {
	w.t.Helper()
	replies := map[string][]standin.Reply{events.MIOSA: miosa.Replies(), events.E2B: e2b.Replies()}[name]
	replies = append(replies, standin.Reply{Name: "no reply"})
	var faults sync.Map
	w.provider(name).SetFault(func(r standin.Request) (fault standin.Fault) {
		faults.Range(func(id, armed any) bool {
			if isStart(r) && bytes.Contains(r.Body, []byte(id.(string))) {
				faults.Delete(id)
				fault = armed.(standin.Fault)
			}
			return true
		})
		return fault
	})
	cases := map[string]string{}
	for i, reply := range replies {
		var sent []string
		for _, delivered := range []bool{false, true} {
			id := fmt.Sprintf("reply-%03d-delivered-%t", i, delivered)
			fault := reply.Fault
			fault.LoseReply, fault.Drop = delivered, fault.Status == 0 && !delivered
			faults.Store(id, fault)
			cases[id], sent = reply.Name, append(sent, w.Send(command(id)))
		}
		if i%4 == 3 { // a few at a time
			w.Result(sent[0])
		}
	}
	for id, reply := range cases {
		result := w.Result(id)
		if _, unused := faults.Load(id); unused || !result.OK {
			w.t.Errorf("%s (%s) gave %v; its fault was thrown: %t", id, reply, result.Error, !unused)
		}
	}
	return slices.Sorted(maps.Keys(cases))
}

func TestCommandRunsOnceWhateverTheReplyToItsStart(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t)
		w.OK(s1.Acquire(name))
		for _, id := range w.underEveryReply(name, func(id string) events.Command { return counted(id) }) {
			equal(t, "the runs of "+id, w.runsOf(id), 1)
		}
	})
}

// unansweredWrite sends a write that is made, and whose answer never comes.
func (w *world) unansweredWrite(session rig.Session, box *events.Sandbox) string {
	w.provider(box.Provider).SetFault(func(r standin.Request) standin.Fault {
		return standin.Fault{SilenceStream: isStart(r), AfterBytes: 1}
	})
	id := w.Send(&events.FileWrite{AtPath: session.At(startMark + "/f"), Content: []byte("new")})
	testenv.Eventually(w.t, "the write", func() bool { return w.file(box, "f") == "new" })
	w.waitNoProcess(box)
	return id
}

func TestWriteWhoseConsumerDiedHasItsResultAndIsNotMadeAgain(t *testing.T) {
	w := setup(t)
	box := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	id := w.unansweredWrite(s1, box)
	w.consumer.Kill()
	w.putFile(box, "f", "later")
	w.must(w.MIOSA.Pause(box.ID))
	w.Consumer()
	if result := w.Result(id); !result.OK || result.File.Size != 3 || w.file(box, "f") != "later" {
		t.Errorf("the result has %+v and %v, and the file holds %q", result.File, result.Error, w.file(box, "f"))
	}
}

func TestWriteThatARollbackMayHaveUndoneIsUnknown(t *testing.T) {
	w := setup(t, "IDLE_PAUSE_AFTER=1s")
	w.E2B.Set(func(s *e2b.Switches) { s.KeepSnapshots = true })
	box := w.OK(s1.Acquire(events.E2B)).Sandbox
	w.OK(s1.Release())
	w.waitMetered(box, events.StatePaused, time.Second)
	w.OK(s2.Acquire(events.E2B))
	id := w.unansweredWrite(s2, box)
	w.must(w.E2B.LoseHost(box.ID))
	w.refused(w.Result(id), events.CodeOutcomeUnknown)
	w.refused(w.Do(&events.FileRead{AtPath: s2.At("f")}), events.CodeNotFound)
}

func TestRefusalIsCheckedBeforeACommandIsCalledNotRun(t *testing.T) {
	w := setup(t)
	w.OK(s1.Acquire(events.MIOSA))
	for _, delivered := range []bool{true, false} {
		w.MIOSA.SetFault(func(r standin.Request) standin.Fault {
			if isStart(r) {
				return standin.Fault{Status: http.StatusConflict, Code: "SANDBOX_BUSY", LoseReply: delivered}
			}
			return standin.Fault{}
		})
		id := fmt.Sprint("delivered-", delivered)
		if result := w.Do(counted(id)); delivered {
			w.ended(result, events.StatusExited)
			equal(t, "the runs of a start that was delivered each time", w.runsOf(id), 1)
		} else {
			w.refused(result, events.CodeProviderUnavailable)
			equal(t, "the runs of a start that was never delivered", w.runsOf(id), 0)
		}
	}
}

func TestCommandThatFailsInTheConsumerCanStillBeCancelled(t *testing.T) {
	w := setup(t)
	box := w.OK(s1.Acquire(events.E2B)).Sandbox
	id := w.started(s1.Exec("echo begun; sleep 600"))
	// The follower cannot ask what became of a sandbox whose user's record it cannot read.
	users := streams.OpenBucket(w.JS, streams.BucketUsers)
	var key string
	for _, msg := range w.Messages(streams.BucketStream(streams.BucketUsers), streams.BucketPrefix(streams.BucketUsers)+">") {
		key = strings.TrimPrefix(msg.Subject, streams.BucketPrefix(streams.BucketUsers))
	}
	var record []byte
	testenv.Eventually(t, "the record to be replaced", func() bool {
		var revision uint64
		record, revision, _ = users.Get(t.Context(), key)
		_, err := users.Swap(t.Context(), key, []byte(`{"v":99,"data":{}}`), revision)
		return err == nil
	})
	w.E2B.SetFault(failing(http.StatusInternalServerError, standin.CallExec))
	w.E2B.CutStreams()
	w.refused(w.Result(id), events.CodeOutcomeUnknown)

	w.E2B.SetFault(nil)
	w.must(users.Put(t.Context(), key, record))
	equal(t, "the cancel", w.OK(s1.Cancel(id)).Cancel.Status, events.CancelCancelled)
	w.waitNoProcess(box)
}
