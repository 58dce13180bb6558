package finance

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/sandmeter/sandmeter/internal/events"
)

// postingWidth is how many adjustments are in flight at once.
const postingWidth = 16

// Plan is the adjustments that bring the ledger to a repricing.
type Plan struct {
	Period Period
	// Entries is how many entries of the period were looked at.
	Entries int64

	adjustments packedAdjustments
	net         events.Micros
	// unsized counts the entries that no rate can price.
	unsized int64
	lines   map[planKey]*planLine
}

type planKey struct{ user, provider string }

// planLine is one user's usage at one provider.
type planLine struct {
	// charged includes earlier repricing.
	charged, rates, trueUps events.Micros
	changed                 bool
}

func (p *Plan) add(c *cell, id string) error {
	e, change := c.first, c.target-c.posted
	if change == 0 && !p.Period.holds(e.Start) {
		return nil
	}
	key := planKey{e.UserID, e.Provider}
	line := cmp.Or(p.lines[key], &planLine{})
	p.lines[key] = line
	if p.Period.holds(e.Start) {
		line.charged += c.billed + c.posted
	}
	if change == 0 {
		return nil
	}
	// The reason names no rate or range, so that runs which agree on an amount post the same event.
	day, reason := DayOf(e.Start), "Repricing of sandbox time on "
	if line.changed = true; metered(e.Kind) {
		line.rates += change
	} else {
		line.trueUps += change
		reason = "Repricing, set against the true-up of "
	}
	p.net += change
	return p.adjustments.add(events.Adjustment{
		ID: id, UserID: e.UserID, AmountMicros: change, Reason: reason + day.String(), Origin: events.OriginReprice,
		Provider: e.Provider, SandboxID: e.SandboxID, SessionID: e.SessionID, Labels: e.Labels, From: day.Start, To: day.End,
	})
}

// Len counts the plan's adjustments.
func (p *Plan) Len() int { return p.adjustments.count }

// Each passes fn the plan's adjustments, until it fails.
func (p *Plan) Each(fn func(events.Adjustment) error) error { return p.adjustments.each(fn) }

// Net is what the plan changes in all.
func (p *Plan) Net() events.Micros { return p.net }

// Warnings says what the plan leaves out.
func (p *Plan) Warnings() []string {
	if p.unsized == 0 {
		return nil
	}
	return []string{fmt.Sprintf("Left as charged, for want of vcpus and memory_mb to price: %s. Use settler adjust instead.",
		count(p.unsized, "entry", "entries"))}
}

// Summary counts the plan's adjustments, for use in a sentence.
func (p *Plan) Summary() string {
	return count(int64(p.Len()), "adjustment", "adjustments") + ", " + Dollars(p.Net()) + " in all"
}

// WriteTable shows the change for each user and provider that has one.
func (p *Plan) WriteTable(w io.Writer) error {
	fmt.Fprintf(w, "Repricing of usage %s (UTC), in USD\n\n", p.Period.During())
	t := newTable(w, 2, "user_id", "provider", "charged", "rates", "true-ups", "change", "repriced")
	cells := func(user, provider string, l planLine) []string {
		change := l.rates + l.trueUps
		return []string{user, provider, l.charged.USD(), l.rates.USD(), l.trueUps.USD(), change.USD(), (l.charged + change).USD()}
	}
	var total planLine
	for _, key := range slices.SortedFunc(maps.Keys(p.lines), func(a, b planKey) int {
		return cmp.Or(cmp.Compare(a.user, b.user), cmp.Compare(a.provider, b.provider))
	}) {
		if line := *p.lines[key]; line.changed {
			total = planLine{charged: total.charged + line.charged, rates: total.rates + line.rates, trueUps: total.trueUps + line.trueUps}
			_ = t.row(cells(key.user, key.provider, line)...) // end reports it.
		}
	}
	return t.end(cells("Total", "", total)...)
}

// Apply posts the plan, and counts the adjustments that it was first to post.
// After any failure, a new plan holds exactly what is left to do.
func (p *Plan) Apply(ctx context.Context, stream *Stream) (int, error) {
	var posted atomic.Int64
	group, running := errgroup.WithContext(ctx)
	group.SetLimit(postingWidth)
	unread := p.Each(func(a events.Adjustment) error {
		group.Go(func() error {
			held, err := stream.post(running, a)
			if err == nil && held == nil {
				posted.Add(1)
			}
			if held != nil && compare(*held, a) != "" {
				return fmt.Errorf("%w: another repricing of these days is posting other amounts. When it has finished, run the one that should stand", ErrIDTaken)
			}
			return err
		})
		return running.Err()
	})
	err := cmp.Or(group.Wait(), unread, ctx.Err())
	return int(posted.Load()), err
}
