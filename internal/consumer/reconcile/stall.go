package reconcile

import (
	"fmt"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// stall is an unbroken run of failures to send readings.
type stall struct {
	since, latest time.Time
	err           error
}

// ongoing is false once failures have stopped, even if it was another consumer that then sent the readings.
func (s *stall) ongoing() bool {
	return s != nil && time.Since(s.latest) < streams.CallTimeout+3*wait.Loop.Max
}

func (s *stall) backedUp() bool { return s.ongoing() && s.latest.Sub(s.since) > state.BackedUpAfter }

func (o *outbox) noteStall(err error) {
	if err == nil {
		if o.stalled.Swap(nil) != nil {
			o.log.Info("usage readings are being sent again")
		}
		return
	}
	next := &stall{since: time.Now(), latest: time.Now(), err: fmt.Errorf("usage readings cannot be sent: %w", err)}
	if was := o.stalled.Load(); was.ongoing() {
		next.since = was.since
	} else {
		o.log.Error("usage readings cannot be sent; they are kept, and no charge is lost", "error", err)
	}
	o.stalled.Store(next)
}
