package e2e

import (
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
)

// fillStore takes all of the room in NATS, until the returned function is called.
func (w *world) fillStore() (empty func()) {
	w.t.Helper()
	_, err := w.JS.CreateStream(w.t.Context(), jetstream.StreamConfig{Name: "FILLER"})
	w.must(err)
	for err == nil {
		_, err = w.JS.Publish(w.t.Context(), "FILLER", make([]byte, 512<<10))
	}
	return func() { w.must(w.JS.DeleteStream(w.t.Context(), "FILLER")) }
}

func TestCommandsQueuedInGoodTimeRunAfterAnOutage(t *testing.T) {
	t.Parallel()
	for name, outage := range map[string]func(*world) (end func()){
		"frozen": func(w *world) func() {
			w.consumer.Signal(syscall.SIGSTOP)
			return func() { w.consumer.Signal(syscall.SIGCONT) }
		},
		"killed": func(w *world) func() {
			w.consumer.Kill()
			return func() { w.Consumer() }
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := setup(t, "SESSION_LEASE=2s")
			box := w.OK(s1.Acquire("")).Sandbox
			end := outage(w)
			id := w.Send(s1.Exec("true"))
			w.waitRan(box, 4*time.Second)
			end()
			w.ended(w.Result(id), events.StatusExited)
		})
	}
}
