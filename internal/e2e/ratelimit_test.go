package e2e

import (
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/standin"
)

func TestBurstPastTheRateLimitRunsEachCommandOnce(t *testing.T) {
	const burst = 30
	w := setup(t, "MIOSA_RATE_LIMIT=600", "METER_INTERVAL=60s")
	box := w.OK(s1.Acquire(events.MIOSA)).Sandbox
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

func TestCommandExpiresWhileItWaitsItsTurn(t *testing.T) {
	w := setup(t, "MIOSA_RATE_LIMIT=1")
	box := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	w.MIOSA.SetFault(once(standin.Fault{Status: http.StatusTooManyRequests, Code: "RATE_LIMIT_EXCEEDED", RetryAfter: time.Hour}, standin.CallExec))
	w.refused(w.Do(s1.Exec("true")), events.CodeProviderUnavailable)
	w.OK(s1.Exec("true")) // which takes the only turn for minutes
	late := s1.Exec("echo ran > late")
	late.StartWithinMS = new(int64(2000))
	w.refused(w.Do(late), events.CodeExpired)
	equal(t, "what it wrote", w.file(box, "late"), "")
}
