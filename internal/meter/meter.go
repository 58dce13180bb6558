package meter

import (
	"slices"

	"github.com/sandmeter/sandmeter/internal/events"
)

// Holder numbers a session among its user's, from 1.
type Holder int

// Hold is one session's stay on the sandbox.
type Hold struct {
	Holder Holder `json:"holder"`
	Span
}

// Meter is the account of one sandbox.
type Meter struct {
	Provider string `json:"provider"`
	VCPUs    int    `json:"vcpus"`
	MemoryMB int    `json:"memory_mb"`

	// Runs is when the sandbox is believed to run. The current run ends at the
	// provider's deadline, so a sandbox that nobody can reach is not charged for ever.
	Runs Spans `json:"runs,omitempty"`
	// Destroyed means that it is believed to be gone since its last run.
	Destroyed bool   `json:"destroyed,omitempty"`
	Holds     []Hold `json:"holds,omitempty"`

	// Horizon is the time before which nothing can be corrected any more.
	Horizon Time `json:"horizon"`
	// Cursor is where the last reading ended. It never moves back.
	Cursor Time `json:"cursor"`
	// Billed is the time from Horizon to Cursor that has been charged.
	Billed Spans `json:"billed,omitempty"`

	Seq       int64        `json:"seq"`
	State     events.State `json:"state,omitempty"`
	RunningMS int64        `json:"running_ms"`
	Accrued   Accrued      `json:"accrued"`
	// TrueUpTotal is the sum of all true-ups, and TrueUps those that time found later can still use up.
	TrueUpTotal Micros        `json:"lifted,omitempty"`
	TrueUps     []TrueUpShare `json:"lifts,omitempty"`
	Reported    *Micros       `json:"reported,omitempty"`

	// NextExtraMS and NextExtraMicro say who gets the next remainder of a split.
	NextExtraMS    int `json:"time_turn,omitempty"`
	NextExtraMicro int `json:"money_turn,omitempty"`
}

// Reading is a usage event whose sessions are still numbers.
type Reading struct {
	Seq   int64        `json:"seq"`
	State events.State `json:"state"`
	Span
	VCPUs      int     `json:"vcpus"`
	MemoryMB   int     `json:"memory_mb"`
	USDPerHour string  `json:"usd_per_hour"`
	Shares     []Share `json:"-"`
	TotalMS    int64   `json:"total_ms"`
	Total      Micros  `json:"total"`
	Reported   *Micros `json:"reported,omitempty"`
}

// Share is one entry of a reading.
type Share struct {
	Kind events.Kind
	// Holder pays, unless Idle: then it is the last holder, or 0, and only lends its labels.
	Holder    Holder
	Idle      bool
	RunningMS int64
	Amount    Micros
}

// New starts a meter. Nothing before from is ever charged.
func New(provider string, vcpus, memoryMB int, from Time) Meter {
	return Meter{Provider: provider, VCPUs: vcpus, MemoryMB: memoryMB, Horizon: from, Cursor: from}
}

// Clone gives a copy that can be advanced without changing m.
func (m *Meter) Clone() *Meter {
	c := *m
	c.Holds, c.TrueUps = slices.Clone(m.Holds), slices.Clone(m.TrueUps)
	return &c
}

// Total is all that has been charged.
func (m *Meter) Total() Micros { return m.Accrued.Micros() + m.TrueUpTotal }

// RanUntil is the running time up to t as now believed, charged yet or not.
func (m *Meter) RanUntil(t Time) int64 {
	return m.RunningMS - m.Billed.MS() + m.Runs.Within(Span{m.Horizon, t}).MS()
}

// Join makes h a holder from the given time, or from Cursor if that is later:
// who paid for a period never changes, so that a correction repays the same sessions.
func (m *Meter) Join(h Holder, from Time) {
	if m.Held(h) {
		return
	}
	for _, hold := range m.Holds {
		if hold.Holder == h {
			from = max(from, hold.To)
		}
	}
	m.Holds = append(m.Holds, Hold{h, Span{max(from, m.Cursor), Forever}})
}

// Leave ends h's hold at the given time, or at Cursor if that is later.
func (m *Meter) Leave(h Holder, at Time) {
	for i, hold := range m.Holds {
		if hold.Holder == h && hold.To == Forever {
			m.Holds[i].To = max(at, m.Cursor, hold.From)
		}
	}
}

// Held reports whether h has joined and not left.
func (m *Meter) Held(h Holder) bool {
	return slices.ContainsFunc(m.Holds, func(hold Hold) bool { return hold.Holder == h && hold.To == Forever })
}

// Holders lists those who have joined and not left.
func (m *Meter) Holders() []Holder { return m.holdersAt(Forever - 1) }

// Mentions reports whether a future reading could name h.
func (m *Meter) Mentions(h Holder) bool {
	return slices.ContainsFunc(m.Holds, func(hold Hold) bool { return hold.Holder == h }) ||
		slices.ContainsFunc(m.TrueUps, func(l TrueUpShare) bool { return l.Holder == h })
}

func (m *Meter) holdersAt(t Time) (holders []Holder) {
	for _, hold := range m.Holds {
		if hold.Has(t) {
			holders = append(holders, hold.Holder)
		}
	}
	return holders
}

// lastHold is the hold that ended most recently by t, or the zero Hold.
func (m *Meter) lastHold(t Time) (last Hold) {
	for _, hold := range m.Holds {
		if hold.To <= t && hold.To >= last.To {
			last = hold
		}
	}
	return last
}

// Forget moves the horizon up to t, and drops what only earlier corrections
// could need. It does nothing while a correction is still owed.
func (m *Meter) Forget(t Time) {
	t = min(t, m.Cursor)
	if t <= m.Horizon || m.owesCorrection() {
		return
	}
	m.Horizon = t
	rest := Span{t, Forever}
	m.Runs, m.Billed = m.Runs.Within(rest), m.Billed.Within(rest)
	last := m.lastHold(t)
	m.Holds = slices.DeleteFunc(m.Holds, func(h Hold) bool { return h.To <= t && h != last })
	m.TrueUps = slices.DeleteFunc(m.TrueUps, func(l TrueUpShare) bool { return l.At <= t })
}

// Rebase continues from readings that this meter knows nothing of: the stream
// is ahead of the record that holds it. until is where those readings end.
func (m *Meter) Rebase(last events.Reading, until Time) {
	m.Seq, m.State, m.RunningMS, m.Reported = last.Seq, last.State, last.TotalRunningMS, last.ReportedMicros
	m.Accrued, m.TrueUpTotal, m.TrueUps = Accrued{}, last.TotalMicros, nil
	m.Horizon, m.Cursor, m.Billed = until, until, nil
	m.Runs = m.Runs.Within(Span{until, Forever})
}
