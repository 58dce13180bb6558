//go:build slow

package e2e

import (
	"fmt"
	"testing"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

func TestOneUserOpensAHundredWorkspacesAtOnce(t *testing.T) {
	w := setupAlone(t, "METER_INTERVAL=1m", "ACK_WAIT=15s", "ACQUIRE_TIMEOUT=60s")
	w.Consumer()
	named := func(name string) *events.Acquire {
		return acquireIn(rig.Session{UserID: s1.UserID, ID: name}, name, events.E2B)
	}
	var sent []string
	for i := range events.MaxWorkspaces {
		sent = append(sent, w.Send(named(fmt.Sprint("task-", i))))
	}
	for _, id := range sent {
		if result := w.Result(id); !result.OK {
			t.Fatal(result.Error)
		}
	}
	equal(t, "the sandboxes made", len(w.E2B.Sandboxes()), events.MaxWorkspaces)
	w.refused(w.Do(named("one-more")), events.CodeLimitExceeded)
	equal(t, "the number killed", w.OK(s1.TerminateAll()).Terminated.Killed, events.MaxWorkspaces)
	w.OK(named("one-more"))
}
