package clock

import (
	"sync"
	"sync/atomic"
	"time"
)

// driftDivisor allows two clocks to drift apart by 1 part in 10,000, which is twice what cheap ones do.
const driftDivisor = 10_000

// Sample is one reading of another clock, which showed Stamp at some moment from
// Sent to Received on ours.
type Sample struct {
	Sent, Received time.Time
	Stamp          time.Time
	// Resolution is how much may have been cut off Stamp.
	Resolution time.Duration
}

// Offset estimates how far another clock is ahead of ours. The zero Offset is
// ready for use, and it is safe for concurrent use.
//
// Each sample gives bounds. If we ask at 10.2 s, hear back at 10.3 s, and are told
// "100 s" in whole seconds, the offset is between 89.7 s and 90.8 s. Later samples
// narrow the bounds. The estimate starts at zero and moves only when the bounds
// rule it out, so clocks that agree are left exactly as they are.
type Offset struct {
	estimate atomic.Int64
	measured atomic.Bool

	mu        sync.Mutex
	low, high time.Duration
	at        time.Time
}

// Get gives the estimate, and whether any sample has been taken.
func (o *Offset) Get() (offset time.Duration, measured bool) {
	measured = o.measured.Load()
	return time.Duration(o.estimate.Load()), measured
}

// Bounds gives the least and the most that the offset can be, and whether any sample has been taken.
func (o *Offset) Bounds() (low, high time.Duration, measured bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.low, o.high, o.measured.Load()
}

// Add takes a sample. One that contradicts the earlier ones replaces them, because a clock has been set since.
func (o *Offset) Add(s Sample) {
	low, high := s.Stamp.Sub(s.Received), s.Stamp.Add(s.Resolution).Sub(s.Sent)
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.measured.Load() {
		drift := s.Received.Sub(o.at).Abs() / driftDivisor
		if bothLow, bothHigh := max(low, o.low-drift), min(high, o.high+drift); bothLow <= bothHigh {
			low, high = bothLow, bothHigh
		}
	}
	o.low, o.high, o.at = low, high, s.Received
	if estimate := time.Duration(o.estimate.Load()); estimate < low || estimate > high {
		o.estimate.Store(int64(low + (high-low)/2))
	}
	o.measured.Store(true)
}
