package ledger

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/shopspring/decimal"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
)

// GapKind is what is wrong with a sandbox's readings. The values are stored.
type GapKind string

// The kinds of gap.
const (
	// GapMissing is a run of readings that have not come.
	GapMissing GapKind = "missing"
	// GapTotals is a reading whose totals are not those before it plus its entries.
	GapTotals GapKind = "totals"
	// GapImpossible is a reading whose period, time, rate and amount disagree.
	GapImpossible GapKind = "impossible"
	// GapOverlap is a reading that charges for time that another has charged for.
	GapOverlap GapKind = "overlap"
)

// timeToleranceMS is for a producer that writes its periods in whole seconds.
const timeToleranceMS = 1000

// A micro, and two, in the unit of [meter.Accrued].
var perMicro, twoMicros = decimal.New(36, -1), decimal.New(72, -1)

// Gap is one thing that is wrong with a sandbox's readings, found at the reading Seq.
type Gap struct {
	Seq  int64
	Kind GapKind
	// Missing counts the readings that are missing just before Seq.
	Missing int64
	// From and To are the time that it concerns, in Unix microseconds.
	From, To int64
	// Problem is stored, and a replay compares it.
	Problem string
}

// Summary is what [FindGaps] needs of a reading.
type Summary struct {
	Seq int64
	// From and To are in Unix microseconds.
	From, To   int64
	HasEntries bool
	// RanMS is the time in its compute and idle entries.
	RanMS int64
	// Before and After are the sandbox's totals, as this reading has them.
	Before, After Totals
	// Impossible says how it disagrees with itself, if it does.
	Impossible string
}

// Totals is a sandbox's running time and cost so far.
type Totals struct{ MS, Micros int64 }

// Summarize checks a reading by itself, and keeps what is needed to hold it against its neighbours.
func Summarize(r *events.Reading) Summary {
	after := Totals{MS: r.TotalRunningMS, Micros: int64(r.TotalMicros)}
	s := Summary{Seq: r.Seq, From: r.From.UnixMicro(), To: r.To.UnixMicro(), HasEntries: len(r.Entries) > 0, Before: after, After: after}
	for _, e := range r.Entries {
		s.Before.MS -= e.RunningMS
		s.Before.Micros -= int64(e.AmountMicros)
		if e.Kind == events.KindCompute || e.Kind == events.KindIdle {
			s.RanMS += e.RunningMS
		}
		if s.Impossible == "" {
			s.Impossible = checkEntry(e, r.USDPerHour)
		}
	}
	if periodMS := (s.To - s.From) / 1000; s.Impossible == "" && s.RanMS > periodMS+timeToleranceMS {
		s.Impossible = fmt.Sprintf("charges for %d ms in a period of %d ms", s.RanMS, periodMS)
	}
	return s
}

// checkEntry says why an entry's amount cannot be the price of its time, or gives "".
func checkEntry(e events.Entry, usdPerHour string) string {
	switch {
	case e.Kind == events.KindTrueUp && e.RunningMS != 0:
		return fmt.Sprintf("has a true-up of %d ms, though a true-up is money only", e.RunningMS)
	case e.Kind == events.KindTrueUp:
		return ""
	case e.Kind != events.KindCorrection && (e.RunningMS < 0 || e.AmountMicros < 0):
		return fmt.Sprintf("charges %s USD for %d ms, though only a correction can be negative", e.AmountMicros.USD(), e.RunningMS)
	case usdPerHour == "" && e.RunningMS != 0 && e.AmountMicros == 0:
		return fmt.Sprintf("has neither a rate nor an amount for %d ms", e.RunningMS)
	case usdPerHour == "":
		return ""
	}
	rate, _ := decimal.NewFromString(usdPerHour) // decoding has checked it
	// The meter rounds a sandbox's running total, and shares out time and money each by itself.
	// So an entry can be 2 micros, and the price of 1 ms, from the price of its own time.
	exact := meter.Accrued{}.Plus(rate, e.RunningMS)
	if off := exact.Sub(perMicro.Mul(decimal.NewFromInt(int64(e.AmountMicros)))).Abs(); off.GreaterThan(twoMicros) && off.GreaterThan(twoMicros.Add(rate)) {
		return fmt.Sprintf("charges %s USD for %d ms, which at %s USD an hour cost %s", e.AmountMicros.USD(), e.RunningMS, rate, exact.Micros().USD())
	}
	return ""
}

// FindGaps lists what is wrong with one sandbox's readings, which must be in order of Seq.
func FindGaps(readings []Summary) (gaps []Gap) {
	var before tail
	for _, s := range readings {
		gaps = before.advance(gaps, s)
	}
	return append(gaps, findOverlaps(readings)...)
}

// tail is where a sandbox's readings so far leave off.
type tail struct {
	seq    int64
	totals Totals
	// chargedUntil is the latest To of a reading with entries, or 0.
	chargedUntil int64
}

// follows reports whether s can be judged from the tail alone, and changes the verdict on no other reading.
func (t *tail) follows(s Summary) bool {
	return s.Seq > t.seq && (s.RanMS <= 0 || s.From >= t.chargedUntil)
}

// advance moves the tail on to a later reading, and appends the gaps that this shows.
func (t *tail) advance(gaps []Gap, s Summary) []Gap {
	found := func(kind GapKind, problem string) {
		gaps = append(gaps, Gap{Seq: s.Seq, Kind: kind, From: s.From, To: s.To, Problem: fmt.Sprintf("reading %d %s", s.Seq, problem)})
	}
	if s.Seq-1 > t.seq {
		gaps = append(gaps, t.missingBefore(s))
	} else if s.Before != t.totals {
		found(GapTotals, "states totals that are not those before it plus its entries")
	}
	if s.Impossible != "" {
		found(GapImpossible, s.Impossible)
	}
	t.seq, t.totals = s.Seq, s.After
	if s.HasEntries {
		t.chargedUntil = max(t.chargedUntil, s.To)
	}
	return gaps
}

// missingBefore places missing readings between their neighbours. With none before
// them, they began no later than their own running time before s.
func (t *tail) missingBefore(s Summary) Gap {
	from := t.chargedUntil
	if from == 0 {
		from = s.From - min(max(s.Before.MS, 0), s.From/1000)*1000
	}
	problem := fmt.Sprintf("readings %d to %d are missing", t.seq+1, s.Seq-1)
	if t.seq+2 == s.Seq {
		problem = fmt.Sprintf("reading %d is missing", s.Seq-1)
	}
	return Gap{Seq: s.Seq, Kind: GapMissing, Missing: s.Seq - 1 - t.seq, From: min(from, s.From), To: max(from, s.From), Problem: problem}
}

// findOverlaps names each reading that, with an earlier one, charges for more time than passed.
func findOverlaps(readings []Summary) (gaps []Gap) {
	ran := slices.DeleteFunc(slices.Clone(readings), func(s Summary) bool { return s.RanMS <= 0 || s.Impossible != "" })
	slices.SortStableFunc(ran, func(a, b Summary) int { return cmp.Compare(a.From, b.From) })
	var latest Summary
	for _, s := range ran {
		passedMS := (max(s.To, latest.To) - latest.From) / 1000
		if s.From < latest.To && s.RanMS+latest.RanMS > passedMS+timeToleranceMS {
			problem := fmt.Sprintf("reading %d charges for time that reading %d charges for too", s.Seq, latest.Seq)
			gaps = append(gaps, Gap{Seq: s.Seq, Kind: GapOverlap, From: s.From, To: s.To, Problem: problem})
		}
		if s.To > latest.To {
			latest = s
		}
	}
	return gaps
}
