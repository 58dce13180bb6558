package e2e

import (
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

func TestBurstPastTheRateLimitRunsEachCommandOnce(t *testing.T) {
	const burst = 30
	w := setup(t, "MIOSA_RATE_LIMIT=600", "METER_INTERVAL=60s")
	box := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	testenv.Eventually(t, "commands to need no probe", func() bool {
		swept, before := w.MIOSA.Count(standin.CallList) > 0, w.MIOSA.Count(standin.CallExec)
		w.OK(s1.Exec("true"))
		return swept && w.MIOSA.Count(standin.CallExec) == before+1
	})
	var requests atomic.Int32
	w.MIOSA.SetFault(func(r standin.Request) standin.Fault {
		if r.Call != standin.CallExec || requests.Add(1) > burst {
			return standin.Fault{}
		}
		return standin.Fault{Status: http.StatusTooManyRequests, Code: "RATE_LIMIT_EXCEEDED", RetryAfter: 5 * time.Second}
	})
	var ids []string
	for range burst {
		ids = append(ids, w.Send(s1.Exec("echo ran >> log")))
	}
	for _, id := range ids {
		w.ended(w.Result(id), events.StatusExited)
	}
	equal(t, "runs", strings.Count(w.file(box, "log"), "ran"), burst)
	equal(t, "requests, half of them refused", requests.Load(), 2*burst)
}

func TestCommandExpiresOrIsCancelledWhileItWaitsItsTurn(t *testing.T) {
	w := setup(t, "MIOSA_RATE_LIMIT=1")
	box := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	w.MIOSA.SetFault(once(standin.Fault{Status: http.StatusTooManyRequests, Code: "RATE_LIMIT_EXCEEDED", RetryAfter: time.Hour}, standin.CallExec))
	w.Do(s1.Exec("true")) // the 429 goes to its start, or to a probe before that
	w.OK(s1.Exec("true")) // which takes the only turn for minutes
	late := s1.Exec("echo ran > late")
	late.StartWithinMS = new(int64(2000))
	w.refused(w.Do(late), events.CodeExpired)
	id := w.Send(s1.Exec("echo ran > late"))
	equal(t, "the cancel", w.OK(s1.Cancel(id)).Cancel.Status, events.CancelNotStarted)
	w.ended(w.Result(id), events.StatusCancelled)
	equal(t, "what they wrote", w.file(box, "late"), "")
}
