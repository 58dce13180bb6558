package meter

import (
	"slices"
	"time"
)

// Time is milliseconds since the Unix epoch: the unit in which time is charged.
type Time int64

// Forever is the end of what has not ended. It is the largest integer that any JSON reader holds exactly.
const Forever Time = 1<<53 - 1

const day Time = 24 * 60 * 60 * 1000

// At converts t. The zero time gives 0, which stands for "not known" throughout.
func At(t time.Time) Time {
	if t.IsZero() {
		return 0
	}
	return Time(t.UnixMilli())
}

// Add gives t+d.
func (t Time) Add(d time.Duration) Time { return t + Time(d.Milliseconds()) }

// Sub gives t-u.
func (t Time) Sub(u Time) time.Duration { return time.Duration(t-u) * time.Millisecond }

// UTC converts t back.
func (t Time) UTC() time.Time { return time.UnixMilli(int64(t)).UTC() }

// Clamp gives the time nearest to t from low to high. If they cross, low wins.
func (t Time) Clamp(low, high Time) Time { return max(low, min(t, high)) }

func (t Time) startOfDay() Time { return t - t%day }

// Span includes From and leaves out To.
type Span struct {
	From Time `json:"from"`
	To   Time `json:"to"`
}

// MS is the span's length; an inverted span has none.
func (s Span) MS() int64 { return max(0, int64(s.To-s.From)) }

// Has reports whether t is in the span.
func (s Span) Has(t Time) bool { return s.From <= t && t < s.To }

// Within gives the part of s that is inside o.
func (s Span) Within(o Span) Span { return Span{max(s.From, o.From), min(s.To, o.To)} }

// Spans is a set of instants, as spans in order that neither touch nor are
// empty. Its methods return new sets.
type Spans []Span

// Without gives the set less cut.
func (ss Spans) Without(cuts ...Span) Spans {
	for _, cut := range cuts {
		if cut.MS() == 0 {
			continue
		}
		ss = append(ss.Within(Span{0, cut.From}), ss.Within(Span{cut.To, Forever})...)
	}
	return ss
}

// With gives the set and add.
func (ss Spans) With(add Span) Spans {
	if add.MS() == 0 {
		return ss
	}
	var before, after Spans
	for _, s := range ss {
		switch {
		case s.To < add.From:
			before = append(before, s)
		case s.From > add.To:
			after = append(after, s)
		default:
			add = Span{min(s.From, add.From), max(s.To, add.To)}
		}
	}
	return append(append(before, add), after...)
}

// Within gives the part of the set that is inside window.
func (ss Spans) Within(window Span) Spans {
	var inside Spans
	for _, s := range ss {
		if part := s.Within(window); part.MS() > 0 {
			inside = append(inside, part)
		}
	}
	return inside
}

// MS is the set's length.
func (ss Spans) MS() (ms int64) {
	for _, s := range ss {
		ms += s.MS()
	}
	return ms
}

// Last gives the final ms milliseconds of the set, or all of it if it is shorter.
func (ss Spans) Last(ms int64) Spans {
	for _, s := range slices.Backward(ss) {
		if s.MS() >= ms {
			return ss.Within(Span{s.To - Time(ms), Forever})
		}
		ms -= s.MS()
	}
	return ss
}

// From gives the first span that ends after t.
func (ss Spans) From(t Time) (Span, bool) {
	for _, s := range ss {
		if s.To > t {
			return s, true
		}
	}
	return Span{}, false
}

// Has reports whether t is in the set.
func (ss Spans) Has(t Time) bool {
	s, ok := ss.From(t)
	return ok && s.Has(t)
}
