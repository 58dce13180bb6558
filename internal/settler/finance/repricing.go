package finance

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"time"

	"github.com/shopspring/decimal"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/meter"
)

// A cell is the unit of repricing: one holder's entries of one sort, on one
// sandbox, on one UTC day. Ranges are whole days, so two that overlap share whole
// cells, and each cell can be brought to its target on its own.
type cell struct {
	// key begins the ID of every adjustment to the cell.
	key string
	// first is the entry that the cell's adjustments take their user, labels and session from.
	first ledger.Entry
	// posted is the sum of the cell's adjustments so far, and target what it should be.
	posted, target events.Micros
	// inRange is whether the cell's running time is being priced again.
	inRange bool
	progress
	// uneven is whether a rate begins inside the cell's day, and resized whether its entries differ in size.
	uneven, resized bool
}

// progress is a cell's sums up to and including one of its entries.
type progress struct {
	runningMS int64
	// billed is the sum of the entries. Of that, replaced is at a rate that has changed, and is now to cost accrued.
	billed, replaced events.Micros
	accrued          meter.Accrued
}

// change is what the rates add to those entries.
func (p progress) change() events.Micros { return p.accrued.Micros() - p.replaced }

// cellKey is part of IDs that are kept for ever. If it gave another key for the
// same cell, earlier repricing would be posted again.
func cellKey(p ledger.Entry) string {
	labels := p.Labels
	if len(labels) == 0 {
		labels = nil
	}
	text, _ := json.Marshal(struct { // Strings always encode, and maps in order.
		Fields []string
		TrueUp bool
		Labels events.Labels
	}{[]string{p.Provider, p.SandboxID, p.UserID, p.SessionID, p.Start.UTC().Format(time.DateOnly)}, p.Kind == events.KindTrueUp, labels})
	sum := sha256.Sum256(text)
	return repricingPrefix + hex.EncodeToString(sum[:16])
}

// repriceSandbox gives every cell of one sandbox, with the target that rates set
// for it. It needs all of the sandbox's entries, in order, since a true-up
// answers for days outside the period too. reported is the provider's latest figure, or 0,
// and posted gives a cell's adjustments so far.
func repriceSandbox(entries []ledger.Entry, reported events.Micros, rates meter.Rates, period Period, posted func(key string) events.Micros) []*cell {
	var cells []*cell
	byKey, cellOf, soFar := map[string]*cell{}, make([]*cell, len(entries)), make([]progress, len(entries))
	for i, e := range entries {
		key := cellKey(e)
		c := byKey[key]
		if c == nil {
			c = &cell{key: key, first: e, posted: posted(key), inRange: metered(e.Kind) && period.holds(e.Start)}
			day := DayOf(e.Start)
			next, changes := rates.NextChange(e.Provider, day.Start)
			c.uneven = changes && next.Before(day.End)
			byKey[key], cells = c, append(cells, c)
		}
		cellOf[i] = c
		c.add(e, rates)
		soFar[i] = c.progress
	}
	for _, c := range cells {
		if c.inRange {
			c.target = c.change()
		} else if metered(c.first.Kind) {
			c.target = c.posted
		}
	}
	changes, before := make([]events.Micros, len(entries)), map[*cell]events.Micros{}
	for i, c := range cellOf {
		upTo := c.targetUpTo(soFar[i])
		changes[i], before[c] = upTo-before[c], upTo
	}
	for i, offset := range offsetTrueUps(entries, changes) {
		cellOf[i].target += offset
	}
	// Each holder's day has a true-up cell too, with or without a true-up, for holding the total at the figure.
	held := holdAtFigure(cells, reported)
	for i, c := range cells {
		if !metered(c.first.Kind) || (held[i] == 0 && c.posted == 0) {
			continue
		}
		trueUp := c.first
		trueUp.Kind = events.KindTrueUp
		key := cellKey(trueUp)
		if byKey[key] == nil {
			byKey[key] = &cell{key: key, first: trueUp, posted: posted(key)}
			cells = append(cells, byKey[key])
		}
		byKey[key].target += held[i]
	}
	return cells
}

// targetUpTo is the part of the target that falls on the cell's entries up to one of them.
//
// The ledger keeps only the sum of a cell's earlier repricing. So a day is taken to
// have one new price, unless it cannot have had and the rates give that very sum.
func (c *cell) targetUpTo(at progress) events.Micros {
	switch {
	case c.target == 0:
		return 0
	case (c.uneven || c.resized) && c.target == c.change():
		return at.change()
	case c.resized && c.billed > 0:
		return events.Micros(share(int64(c.target), int64(min(max(at.billed, 0), c.billed)), int64(c.billed)))
	case at.runningMS == 0 || (at.runningMS < 0) != (c.runningMS < 0):
		return 0
	case max(at.runningMS, -at.runningMS) >= max(c.runningMS, -c.runningMS):
		// Time that a later correction took back would otherwise count for more than the whole.
		return c.target
	}
	return events.Micros(share(int64(c.billed+c.target), at.runningMS, c.runningMS)) - at.billed
}

// add leaves an entry whose rate is unchanged exactly as it was billed. Pricing
// it again could differ by a micro, because the meter rounds a sandbox's running total.
func (c *cell) add(e ledger.Entry, rates meter.Rates) {
	c.runningMS += e.RunningMS
	c.billed += e.Amount
	c.resized = c.resized || e.VCPUs != c.first.VCPUs || e.MemoryMB != c.first.MemoryMB
	if (!c.inRange && c.posted == 0) || !metered(e.Kind) {
		return
	}
	if rate, _ := rates.At(e.Provider, e.Start); !sized(e, rate) {
		return
	}
	if accrued, changed := plusEntry(c.accrued, e, rates); changed {
		c.accrued = accrued
		c.replaced += e.Amount
	}
}

// sized is false if an entry's reading left out a size that the rate has a price for. Repricing would refund that part of it.
func sized(e ledger.Entry, rate meter.Rate) bool {
	if e.VCPUs == 0 && e.MemoryMB == 0 {
		return false
	}
	return (e.VCPUs > 0 || rate.VCPUHourUSD.IsZero()) && (e.MemoryMB > 0 || rate.GiBHourUSD.IsZero())
}

// plusEntry adds an entry's time at the given rates. If a rate begins inside the
// entry's period, its time is divided in proportion.
func plusEntry(sum meter.Accrued, e ledger.Entry, rates meter.Rates) (_ meter.Accrued, changed bool) {
	var priced int64
	for at, more := e.Start, true; more; {
		rate, _ := rates.At(e.Provider, at)
		upTo := e.RunningMS
		at, more = rates.NextChange(e.Provider, at)
		if more = more && at.Before(e.End); more {
			upTo = share(e.RunningMS, int64(at.Sub(e.Start)), int64(e.End.Sub(e.Start)))
		}
		perHour := rate.PerHour(e.VCPUs, e.MemoryMB)
		changed = changed || !perHour.Equal(e.USDPerHour)
		sum, priced = sum.Plus(perHour, upTo-priced), upTo
	}
	return sum, changed
}

// share is n × part ÷ whole, rounded, without overflow.
func share(n, part, whole int64) int64 {
	return decimal.NewFromInt(n).Mul(decimal.NewFromInt(part)).DivRound(decimal.NewFromInt(whole), 0).IntPart()
}

func (p Period) holds(t time.Time) bool { return !t.Before(p.Start) && t.Before(p.End) }
