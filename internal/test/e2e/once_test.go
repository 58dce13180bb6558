package e2e

import (
	"bytes"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/e2b"
	"github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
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

func TestCommandRunsOnceWhateverTheReplyToItsStart(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t)
		w.OK(s1.Acquire(name))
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
				cases[id], sent = reply.Name, append(sent, w.Send(counted(id)))
			}
			if i%4 == 3 { // a few at a time
				w.Result(sent[0])
			}
		}
		for id, reply := range cases {
			if result := w.Result(id); !result.OK {
				t.Errorf("%s (%s) gave %v", id, reply, result.Error)
			}
		}
		for id, reply := range cases {
			if _, unused := faults.Load(id); unused || w.runsOf(id) != 1 {
				t.Errorf("%s (%s) ran %d times; its fault was thrown: %t", id, reply, w.runsOf(id), !unused)
			}
		}
	})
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
