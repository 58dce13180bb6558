package meter

import (
	"slices"

	"github.com/sandmeter/sandmeter/internal/events"
)

// TrueUpShare is one session's standing part of a true-up.
type TrueUpShare struct {
	// At is when the provider's figure was read. It paid for nothing after that.
	At     Time   `json:"at"`
	Holder Holder `json:"holder"`
	Amount Micros `json:"amount"`
}

// Report takes the provider's own figure for the sandbox, read just now. If it
// is over a cent above our total, a true-up lifts our total to it. The cent is
// the provider's rounding. A lower figure is recorded and changes no charge.
func (m *Meter) Report(rates Rates, now Time, figure Micros) []Reading {
	changed := m.Reported == nil || *m.Reported != figure
	m.Reported = &figure
	readings := m.Advance(rates, now, Unlimited)
	short := figure - m.Total()
	if short <= events.Cent {
		if changed && readings == nil {
			readings = append(readings, m.rest(rates, m.Cursor))
		}
		return readings
	}

	// The true-up pays for all time until now, so the cursor passes that time:
	// any of it that turns out to have run is then a correction, which uses the true-up up.
	if now > m.Cursor {
		readings = append(readings, m.rest(rates, now))
	}
	holders := m.holdersAt(m.Cursor)
	if holders == nil {
		holders = []Holder{m.lastHold(m.Cursor).Holder}
	}
	var lifts []TrueUpShare
	for i, amount := range split(int64(short), len(holders), &m.MoneyTurn) {
		lifts = append(lifts, TrueUpShare{At: m.Cursor, Holder: holders[i], Amount: Micros(amount)})
	}
	m.Lifts = append(m.Lifts, lifts...)
	return append(readings, m.lift(rates, Span{m.Cursor, m.Cursor}, lifts)...)
}

// useLifts takes back, up to the cost of a piece that was found late, the true-ups that had already paid for it.
func (m *Meter) useLifts(rates Rates, piece Span, cost Micros) []Reading {
	var back []TrueUpShare
	for i, l := range m.Lifts {
		if used := min(l.Amount, cost); l.At >= piece.To && used > 0 {
			m.Lifts[i].Amount -= used
			cost -= used
			back = append(back, TrueUpShare{Holder: l.Holder, Amount: -used})
		}
	}
	m.Lifts = slices.DeleteFunc(m.Lifts, func(l TrueUpShare) bool { return l.Amount == 0 })
	return m.lift(rates, piece, back)
}

func (m *Meter) lift(rates Rates, span Span, lifts []TrueUpShare) (readings []Reading) {
	for group := range slices.Chunk(lifts, maxShares) {
		var shares []Share
		for _, l := range group {
			m.Lifted += l.Amount
			shares = append(shares, Share{Kind: events.KindTrueUp, Holder: l.Holder, Idle: l.Holder == 0, Amount: l.Amount})
		}
		readings = append(readings, m.reading(rates, span, shares))
	}
	return readings
}
