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
// is over a cent above our total, a true-up raises our total to it. The cent is
// the provider's rounding. A lower figure is recorded and changes no charge.
func (m *Meter) Report(rates Rates, now Time, figure Micros) []Reading {
	changed := m.Reported == nil || *m.Reported != figure
	m.Reported = &figure
	readings := m.Advance(rates, now, Unlimited)
	short := figure - m.Total()
	if short <= events.Cent {
		if changed && readings == nil {
			readings = append(readings, m.emptyReading(rates, m.Cursor))
		}
		return readings
	}

	// The true-up pays for all time until now, so the cursor passes that time:
	// any of it that turns out to have run is then a correction, which uses the true-up up.
	if now > m.Cursor {
		readings = append(readings, m.emptyReading(rates, now))
	}
	holders := m.holdersAt(m.Cursor)
	if holders == nil {
		holders = []Holder{m.lastHold(m.Cursor).Holder}
	}
	var parts []TrueUpShare
	for i, amount := range split(int64(short), len(holders), &m.NextExtraMicro) {
		parts = append(parts, TrueUpShare{At: m.Cursor, Holder: holders[i], Amount: Micros(amount)})
	}
	m.TrueUps = append(m.TrueUps, parts...)
	return append(readings, m.chargeTrueUps(rates, Span{m.Cursor, m.Cursor}, parts)...)
}

// offsetTrueUps takes back, up to the cost of a piece that was found late, the true-ups that had already paid for it.
func (m *Meter) offsetTrueUps(rates Rates, piece Span, cost Micros) []Reading {
	var back []TrueUpShare
	for i, l := range m.TrueUps {
		if used := min(l.Amount, cost); l.At >= piece.To && used > 0 {
			m.TrueUps[i].Amount -= used
			cost -= used
			back = append(back, TrueUpShare{Holder: l.Holder, Amount: -used})
		}
	}
	m.TrueUps = slices.DeleteFunc(m.TrueUps, func(l TrueUpShare) bool { return l.Amount == 0 })
	return m.chargeTrueUps(rates, piece, back)
}

func (m *Meter) chargeTrueUps(rates Rates, span Span, parts []TrueUpShare) (readings []Reading) {
	for group := range slices.Chunk(parts, maxShares) {
		var shares []Share
		for _, l := range group {
			m.TrueUpTotal += l.Amount
			shares = append(shares, Share{Kind: events.KindTrueUp, Holder: l.Holder, Idle: l.Holder == 0, Amount: l.Amount})
		}
		readings = append(readings, m.reading(rates, span, shares))
	}
	return readings
}
