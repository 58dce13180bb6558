package meter

import (
	"math"
	"slices"

	"github.com/shopspring/decimal"

	"github.com/sandmeter/sandmeter/internal/events"
)

// maxShares keeps a reading inside one NATS message, even if every session has the largest labels.
const maxShares = 64

// Unlimited is room for any number of readings.
const Unlimited = math.MaxInt

// Advance charges what is believed and not yet charged, up to the given time.
// It stops early once it has made room readings and shares; a later call goes on from there.
func (m *Meter) Advance(rates Rates, until Time, room int) []Reading {
	var all []Reading
	for room > 0 {
		next := m.correct(rates)
		if next == nil {
			next = m.step(rates, until)
		}
		if next == nil {
			break
		}
		for _, r := range next {
			room -= 1 + len(r.Shares)
		}
		all = append(all, next...)
	}
	return all
}

// Owes reports whether Advance has anything to say about the time up to until.
func (m *Meter) Owes(until Time) bool {
	return m.owesCorrection() || m.Runs.Within(Span{m.Cursor, until}) != nil || m.owesState()
}

func (m *Meter) owesCorrection() bool {
	return !slices.Equal(m.Runs.Within(Span{m.Horizon, m.Cursor}), m.Billed)
}

// owesState reports whether the sandbox has stopped for good or for now, and no reading says so.
func (m *Meter) owesState() bool {
	_, runsLater := m.Runs.From(m.Cursor)
	return !runsLater && m.State != m.stateAt(m.Cursor)
}

func (m *Meter) stateAt(t Time) events.State {
	run, runsLater := m.Runs.From(t)
	switch {
	case runsLater && run.Has(t):
		return events.StateRunning
	case m.Destroyed && !runsLater:
		return events.StateDestroyed
	default:
		return events.StatePaused
	}
}

// step makes the readings of the next stretch after Cursor, or nil if there is none.
func (m *Meter) step(rates Rates, until Time) []Reading {
	run, ok := m.Runs.From(m.Cursor)
	switch {
	case !ok && m.owesState():
		return []Reading{m.emptyReading(rates, m.Cursor)}
	case !ok || run.From > until:
		return nil
	case run.From > m.Cursor && m.Seq > 0:
		return []Reading{m.emptyReading(rates, run.From)}
	}
	piece := m.firstPiece(rates, run.Within(Span{m.Cursor, until}))
	if piece.MS() == 0 {
		return nil
	}
	m.Cursor, m.Billed = piece.To, m.Billed.With(piece)
	readings := m.charge(rates, piece, events.KindCompute, 1)
	for i := range readings {
		readings[i].State = m.stateAt(readings[i].To)
	}
	m.State = m.stateAt(m.Cursor)
	return readings
}

// emptyReading makes a reading of time that did not run. Whole days of it are
// skipped, or a sandbox paused for a year would owe 365 readings.
func (m *Meter) emptyReading(rates Rates, to Time) Reading {
	span := Span{max(m.Cursor, to.startOfDay()), to}
	m.Cursor, m.State = to, m.stateAt(to)
	return m.reading(rates, span, nil)
}

// correct puts right the earliest piece that was charged wrongly, or gives nil if none was.
func (m *Meter) correct(rates Rates) []Reading {
	if !m.owesCorrection() {
		return nil
	}
	ran := m.Runs.Within(Span{m.Horizon, m.Cursor})
	m.State = m.stateAt(m.Cursor)
	if extra := m.Billed.Without(ran...); extra != nil {
		piece := m.firstPiece(rates, extra[0])
		m.Billed = m.Billed.Without(piece)
		return m.charge(rates, piece, events.KindCorrection, -1)
	}
	piece := m.firstPiece(rates, ran.Without(m.Billed...)[0])
	m.Billed = m.Billed.With(piece)
	before := m.Total()
	readings := m.charge(rates, piece, events.KindCorrection, 1)
	return append(readings, m.offsetTrueUps(rates, piece, m.Total()-before)...)
}

// firstPiece cuts span where anything changes that a reading must not straddle.
func (m *Meter) firstPiece(rates Rates, span Span) Span {
	cut := func(t Time) {
		if t > span.From {
			span.To = min(span.To, t)
		}
	}
	cut(span.From.startOfDay() + day)
	if change, ok := rates.NextChange(m.Provider, span.From.UTC()); ok {
		cut(At(change))
	}
	for _, hold := range m.Holds {
		cut(hold.From)
		cut(hold.To)
	}
	for _, trueUp := range m.TrueUps {
		cut(trueUp.At)
	}
	return span
}

// charge splits a piece between its holders. Too many for one reading pay for
// consecutive parts of it, each part as long as its payers' shares together.
func (m *Meter) charge(rates Rates, piece Span, kind events.Kind, sign int64) []Reading {
	var shares []Share
	for _, h := range m.holdersAt(piece.From) {
		shares = append(shares, Share{Kind: kind, Holder: h})
	}
	if shares == nil {
		if kind == events.KindCompute {
			kind = events.KindIdle
		}
		shares = []Share{{Kind: kind, Holder: m.lastHold(piece.From).Holder, Idle: true}}
	}
	for i, ms := range split(piece.MS(), len(shares), &m.NextExtraMS) {
		shares[i].RunningMS = sign * ms
	}

	var readings []Reading
	part := Span{piece.From, piece.From}
	for group := range slices.Chunk(shares, maxShares) {
		part.From = part.To
		for _, s := range group {
			part.To += Time(sign * s.RunningMS)
		}
		if part.MS() == 0 {
			continue
		}
		before := m.Total()
		m.RunningMS += sign * part.MS()
		m.Accrued = m.Accrued.Plus(m.PerHour(rates, part.From), sign*part.MS())
		for i, amount := range split(int64(m.Total()-before), len(group), &m.NextExtraMicro) {
			group[i].Amount = Micros(amount)
		}
		readings = append(readings, m.reading(rates, part, group))
	}
	return readings
}

// split divides a signed total into n parts. The remainder goes round the parts in turn.
func split(total int64, n int, next *int) []int64 {
	parts := make([]int64, n)
	each, remainder, one := total/int64(n), total%int64(n), int64(1)
	if total < 0 {
		remainder, one = -remainder, -1
	}
	for i := range parts {
		parts[i] = each
	}
	for range remainder {
		parts[*next%n] += one
		*next++
	}
	return parts
}

// PerHour is the sandbox's price in dollars an hour at t.
func (m *Meter) PerHour(rates Rates, t Time) decimal.Decimal {
	rate, _ := rates.At(m.Provider, t.UTC())
	return rate.PerHour(m.VCPUs, m.MemoryMB)
}

// PerHourEach is the part of that price which each of the present holders pays.
func (m *Meter) PerHourEach(rates Rates, t Time) decimal.Decimal {
	return m.PerHour(rates, t).Div(decimal.NewFromInt(int64(max(1, len(m.Holders())))))
}

// TimeToSpend is how long it takes to spend amount at a price in dollars an hour, or a day if that is sooner.
func TimeToSpend(amount Micros, perHour decimal.Decimal) Time {
	if perHour.IsZero() {
		return day
	}
	ms := decimal.NewFromInt(int64(amount)).Mul(accruedPerMicro).Div(perHour).Ceil()
	return Time(decimal.Min(ms, decimal.NewFromInt(int64(day))).IntPart())
}

func (m *Meter) reading(rates Rates, span Span, shares []Share) Reading {
	m.Seq++
	return Reading{
		Seq: m.Seq, State: m.State, Span: span, VCPUs: m.VCPUs, MemoryMB: m.MemoryMB,
		USDPerHour: m.PerHour(rates, span.From).String(),
		Shares:     slices.DeleteFunc(slices.Clone(shares), func(s Share) bool { return s.RunningMS == 0 && s.Amount == 0 }),
		TotalMS:    m.RunningMS, Total: m.Total(), Reported: m.Reported,
	}
}
