//go:build slow

package faulttest

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

const noisyUser = "noisy"

// noise is one bout of a user who takes all that they can get.
type noise struct {
	// flood is how many execs, and then as many lists and cancels, go at once to a sandbox that is deaf for deafFor.
	flood   int
	deafFor time.Duration
	// downloads are of the largest piece, and end at the first that is refused. prints are of a MiB each.
	downloads, prints int
}

// makeNoise returns once every command of the bout has its result.
func (w *world) makeNoise(bout int, n noise) {
	open := func(workspace, provider string) (*errand, *events.Sandbox) {
		e := &errand{world: w, session: session{Session: rig.Session{UserID: noisyUser, ID: fmt.Sprint(workspace, bout)}}}
		var box *events.Sandbox
		inTime(func() bool {
			c := e.Acquire(provider)
			c.Workspace, c.LeaseMS = workspace, new(time.Minute.Milliseconds())
			if box = e.do(c, script{}, never).Sandbox; box == nil {
				time.Sleep(time.Second)
			}
			return box != nil
		})
		return e, box
	}
	var habits sync.WaitGroup
	defer habits.Wait()
	habits.Go(func() {
		if e, box := open("deaf", events.MIOSA); box != nil {
			e.floodDeafSandbox(box, n)
			e.do(e.Release(), script{}, never)
		}
	})
	habits.Go(func() {
		if e, box := open("loud", events.E2B); box != nil {
			e.printAndDownload(n)
			e.do(e.Release(), script{}, never)
		}
	})
}

func (e *errand) floodDeafSandbox(box *events.Sandbox, n noise) {
	hears := make(chan struct{})
	lift := e.cloud(box.Provider).put(&spell{sandbox: box.ID, calls: []standin.Call{standin.CallExec}, nth: 1, fault: standin.Fault{LateUntil: hears}})
	began := time.Now()
	var sent []*command
	for range n.flood {
		sent = append(sent, e.send(e.Exec(""), script{text: "true"}))
	}
	for range n.flood {
		sent = append(sent, e.send(&events.FileList{AtPath: e.At(".")}, script{}), e.send(e.Cancel(sent[0].id), script{}))
	}
	time.Sleep(n.deafFor)
	lift()
	close(hears)
	e.history.note(fault{kind: "deaf sandbox flooded"}, began, box.Identity)
	for _, c := range sent {
		e.await(c)
	}
}

func (e *errand) printAndDownload(n noise) {
	loud := script{text: "yes | head -c 1048576 | tee big", stdout: strings.Repeat("y\n", 1<<19)}
	for range n.prints {
		e.do(e.Exec(""), loud, never)
	}
	for range n.downloads {
		if !e.do(&events.FileRead{AtPath: e.At("big")}, script{}, never).OK {
			return
		}
	}
}

// refusedForRoom reports whether a command was turned away for a limit that users share.
func (t *trial) refusedForRoom() bool {
	return slices.Contains([]events.Code{events.CodeLimitExceeded, events.CodeExpired}, events.Code(t.outcome()))
}

// outputEvicted reports whether the start of a command's output has left the stream, as a heavy user's may.
func (t *trial) outputEvicted() bool {
	return t.script.stdout != "" && (len(t.output) == 0 || t.output[0].Header.Get(events.HeaderOffset) != "0")
}
