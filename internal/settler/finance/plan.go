package finance

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/internal/events"
)

// Plan is the adjustments that bring the ledger to a repricing.
type Plan struct {
	Period Period
	// Entries is how many entries of the period were looked at.
	Entries int64

	// after is how far the stream was read for it.
	after       uint64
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

// add plans the adjustment that a cell needs, if any. a has its ID, reason, author and last reading.
func (p *Plan) add(c *cell, a events.Adjustment) error {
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
	if line.changed = true; metered(e.Kind) {
		line.rates += change
	} else {
		line.trueUps += change
	}
	p.net += change
	day := DayOf(e.Start)
	a.Origin, a.AmountMicros, a.From, a.To = events.OriginReprice, change, day.Start, day.End
	a.UserID, a.Provider, a.SandboxID, a.SessionID, a.Labels = e.UserID, e.Provider, e.SandboxID, e.SessionID, e.Labels
	return p.adjustments.add(a)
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

// Apply posts the plan, all or none. It fails with [ErrOvertaken] if another repricing has been posted since it was made.
func (p *Plan) Apply(ctx context.Context, stream *Stream) error {
	return stream.post(ctx, posting{
		after: p.after, count: p.Len(),
		each: func(send func(*nats.Msg) error) error {
			return p.Each(func(a events.Adjustment) error { return sendAdjustment(send, a) })
		},
		overtakenBy: func(e events.Billable) bool { return e.Adjustment != nil && repricingID.MatchString(e.Adjustment.ID) },
	})
}
