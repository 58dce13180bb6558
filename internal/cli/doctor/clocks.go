package doctor

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/clock"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// clockTimeout bounds the whole comparison. What does not answer is reported by its own check.
const clockTimeout = 3 * time.Second

// checkClocks holds this machine's clock and each provider's against NATS's, or without NATS against this machine's.
func (d *doctor) checkClocks(ctx context.Context, transport http.RoundTripper) []line {
	const name = "clocks"
	ctx, cancel := context.WithTimeout(ctx, clockTimeout)
	defer cancel()
	now, reference := clock.New(time.Now), "this machine's"
	var compared, wrong []string
	compare := func(whose string, offset time.Duration) {
		if compared = append(compared, whose); offset.Abs() >= clock.Large {
			wrong = append(wrong, fmt.Sprintf("the clock of %s is %s %s", whose, clock.Describe(offset), reference))
		}
	}
	if d.syncWithNATS(ctx, now) {
		reference = "NATS's"
		compare("this machine", now.MachineOffset())
	}
	if backends, err := d.Consumer.Backends(clock.Transport{Next: transport, Clock: now}); err == nil {
		for _, provider := range backends {
			var measure clock.Offset
			_, _ = provider.List(clock.Measuring(ctx, &measure), providers.Filter{RunningOnly: true}, "") // a refusal tells the time too
			if offset, measured := measure.Get(); measured {
				compare(provider.Name(), offset)
			}
		}
	}
	switch {
	case wrong != nil:
		return []line{{warned, name, strings.Join(wrong, "; "), "Check NTP on the machines that are yours, NATS's first: the ledger's dates are on its clock. Charges allow for the difference."}}
	case compared != nil:
		return []line{{passed, name, fmt.Sprintf("within %s of %s: %s", clock.Large, reference, strings.Join(compared, ", ")), ""}}
	}
	return nil
}

func (d *doctor) syncWithNATS(ctx context.Context, now *clock.Clock) (synced bool) {
	if d.Consumer.NATS.URL == "" {
		return false
	}
	nc, err := streams.Connect(d.Consumer.NATS, streams.RoleConsumer, slog.New(slog.DiscardHandler))
	if err != nil {
		return false
	}
	defer nc.Close()
	js, err := jetstream.New(nc)
	return err == nil && now.Sync(ctx, streams.ServerTime(js)) == nil
}
