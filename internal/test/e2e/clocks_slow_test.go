//go:build slow

package e2e

import (
	"syscall"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer"
)

func TestChargesHoldAtEachOffsetOfEachClock(t *testing.T) {
	var cases []clockSkews
	for _, skew := range []time.Duration{2 * time.Second, 30 * time.Second, 10 * time.Minute} {
		cases = append(cases, clockSkews{providers: skew}, clockSkews{providers: -skew}, clockSkews{nats: skew}, clockSkews{nats: -skew})
	}
	checkClockSkews(t, cases...)
}

// The second consumer goes on with records that the first wrote, and then works beside it.
func TestChargesHoldWhenASecondConsumersClockIsOff(t *testing.T) {
	t.Parallel()
	for _, skew := range []time.Duration{2 * time.Second, 30 * time.Second, 10 * time.Minute, -2 * time.Second, -30 * time.Second, -10 * time.Minute} {
		t.Run(skew.String(), func(t *testing.T) {
			w := setup(t, "IDLE_PAUSE_AFTER=1s")
			w.workOnBoth(1)
			defer w.consumerInProcess(func(cfg *consumer.Config) {
				cfg.MachineTime = func() time.Time { return time.Now().Add(skew) }
			})()
			w.consumer.Signal(syscall.SIGTERM)
			w.consumer.Wait()
			w.workOnBoth(2)
			w.consumer = w.Consumer()
			w.workOnBoth(3)
		})
	}
}
