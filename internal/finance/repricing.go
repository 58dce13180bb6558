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
	first ledger.Posting
	// posted is the sum of the cell's adjustments so far, and target what it should be.
	posted, target events.Micros
	// inRange is whether the cell's running time is being priced again.
	inRange   bool
	runningMS int64
	// billed is the sum of the entries. Of that, replaced is at a rate that has changed, and is now to cost accrued.
	billed, replaced events.Micros
	accrued          meter.Accrued
}

// cellKey is part of IDs that are kept for ever. If it gave another key for the
// same cell, earlier repricing would be posted again.
func cellKey(p ledger.Posting) string {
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
// answers for days outside the period too. posted gives a cell's adjustments so far.
func repriceSandbox(entries []ledger.Posting, rates meter.Rates, period Period, posted func(key string) events.Micros) []*cell {
	var cells []*cell
	byKey, cellOf := map[string]*cell{}, make([]*cell, len(entries))
	for i, e := range entries {
		key := cellKey(e)
		c := byKey[key]
		if c == nil {
			c = &cell{key: key, first: e, posted: posted(key), inRange: metered(e.Kind) && period.holds(e.Start)}
			byKey[key], cells = c, append(cells, c)
		}
		cellOf[i] = c
		c.add(e, rates)
	}
	for _, c := range cells {
		if c.inRange {
			c.target = c.accrued.Micros() - c.replaced
		} else if metered(c.first.Kind) {
			c.target = c.posted
		}
	}
	offsetTrueUps(entries, cellOf)
	return cells
}

// add leaves an entry whose rate is unchanged exactly as it was billed. Pricing
// it again could differ by a micro, because the meter rounds a sandbox's running total.
func (c *cell) add(e ledger.Posting, rates meter.Rates) {
	c.runningMS += e.RunningMS
	c.billed += e.Amount
	if !c.inRange || !sized(e) {
		return
	}
	if accrued, changed := plusEntry(c.accrued, e, rates); changed {
		c.accrued = accrued
		c.replaced += e.Amount
	}
}

// sized is false if an entry's reading gave no size. Any rate would price it at nothing, and so refund it whole.
func sized(e ledger.Posting) bool { return e.VCPUs > 0 || e.MemoryMB > 0 }

// plusEntry adds an entry's time at the given rates. If a rate begins inside the
// entry's period, its time is divided in proportion.
func plusEntry(sum meter.Accrued, e ledger.Posting, rates meter.Rates) (_ meter.Accrued, changed bool) {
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

// offsetTrueUps sets the targets of the true-up cells.
//
// A true-up brought the sandbox's total to the provider's own figure, which no
// rate of ours changes. So whatever repricing adds to the time before a true-up
// comes off the true-up, until none is left, and whatever it takes away goes onto it.
func offsetTrueUps(entries []ledger.Posting, cellOf []*cell) {
	var standing, repriced, offset events.Micros
	seenMS := map[*cell]int64{}
	for next := 0; next < len(entries); {
		var trueUps []int
		var weight int64
		for reading := entries[next].Seq; next < len(entries) && entries[next].Seq == reading; next++ {
			e, c := entries[next], cellOf[next]
			if metered(e.Kind) {
				repriced += c.targetUpTo(seenMS[c]+e.RunningMS) - c.targetUpTo(seenMS[c])
				seenMS[c] += e.RunningMS
			} else if e.Amount != 0 {
				trueUps, weight, standing = append(trueUps, next), weight+abs(e.Amount), standing+e.Amount
			}
		}
		want := -min(standing, repriced)
		if standing <= 0 {
			want = 0
		}
		for _, i := range trueUps {
			part := events.Micros(share(int64(want-offset), abs(entries[i].Amount), weight))
			cellOf[i].target += part
			offset, weight = offset+part, weight-abs(entries[i].Amount)
		}
	}
}

// targetUpTo is the part of the target that falls on the cell's first ms of running time.
func (c *cell) targetUpTo(ms int64) events.Micros {
	if c.runningMS == 0 || c.target == 0 {
		return 0
	}
	// Time that a later correction took back would otherwise count for more than the whole.
	ms = min(max(ms, min(c.runningMS, 0)), max(c.runningMS, 0))
	return events.Micros(share(int64(c.target), ms, c.runningMS))
}

// share is n × part ÷ whole, rounded, without overflow.
func share(n, part, whole int64) int64 {
	return decimal.NewFromInt(n).Mul(decimal.NewFromInt(part)).DivRound(decimal.NewFromInt(whole), 0).IntPart()
}

func abs(m events.Micros) int64 { return int64(max(m, -m)) }

func (p Period) holds(t time.Time) bool { return !t.Before(p.Start) && t.Before(p.End) }
