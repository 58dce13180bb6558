package commands

import (
	"sync"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
)

const (
	// smallCommand is what an ordinary command takes in the results stream and the journal together.
	smallCommand = 2 << 10
	// largestResult is a result of 1 MiB while both the journal and the stream hold it.
	largestResult = 2 << 20
)

// resultSpace divides the bytes of the results stream and the journal between users. Nothing leaves
// those early, so room is kept by refusing work. Of a limit of 1,000 MiB:
//
//   - One user may fill 810 MiB.
//   - The next 90 MiB are the reserve of [fits], for those who hold little.
//   - The last 100 MiB are for cancel, release and terminate, and for refusals.
//
// The total is measured, so it counts every consumer's. Who holds it is an estimate from what this consumer wrote.
type resultSpace struct {
	mu       sync.Mutex
	measured streams.Use
	// written has been stored since the measurement began.
	written int64
	// promised is for the commands that are running, and fromReserve is the part of it that came out of the reserve.
	promised, fromReserve int64
	held                  map[string]int64
	// hours has what each user stored in each hour, oldest first.
	hours []hourOfResults
}

type hourOfResults struct {
	began  time.Time
	byUser map[string]int64
}

func newResultSpace() *resultSpace { return &resultSpace{held: map[string]int64{}} }

// promise is the room that one command may count on.
type promise struct {
	space               *resultSpace
	user                string
	amount, fromReserve int64
}

func (s *resultSpace) promise(user string) *promise { return &promise{space: s, user: user} }

// room gives what is free for work, leaving promises out, and the size of the reserve.
func (s *resultSpace) room() (free, reserve int64) {
	forWork := s.measured.Limit - s.measured.Limit/10
	return forWork - s.measured.Bytes - s.written, max(forWork/10, min(largestResult, forWork/3))
}

// add promises more, if the user may have it.
func (p *promise) add(more int64) bool {
	s := p.space
	s.mu.Lock()
	defer s.mu.Unlock()
	free, reserve := s.room()
	// What is promised may be in the measurement already. Counting it twice only stops a heavy user a little
	// early, but it would seem to use up the reserve, which none of those promises can reach.
	if free-s.promised-more < reserve {
		if !fits(more, s.held[p.user], min(free, reserve)-s.fromReserve, reserve) {
			return false
		}
		p.fromReserve += more
		s.fromReserve += more
	}
	p.amount += more
	s.promised += more
	s.held[p.user] += more
	return true
}

// end exchanges the promise for what was really stored.
func (p *promise) end(stored int64, now time.Time) {
	s := p.space
	s.mu.Lock()
	defer s.mu.Unlock()
	s.promised -= p.amount
	s.fromReserve -= p.fromReserve
	s.written += stored
	s.addHeld(p.user, stored-p.amount)
	p.amount, p.fromReserve = 0, 0
	if stored == 0 {
		return
	}
	if len(s.hours) == 0 || now.Sub(s.hours[len(s.hours)-1].began) >= time.Hour {
		s.hours = append(s.hours, hourOfResults{began: now, byUser: map[string]int64{}})
	}
	s.hours[len(s.hours)-1].byUser[p.user] += stored
}

func (s *resultSpace) addHeld(user string, amount int64) {
	if s.held[user] += amount; s.held[user] == 0 {
		delete(s.held, user)
	}
}

// mayRefuse reports whether there is room to tell a user that there is no room. A refusal is stored
// like any result, so a heavy user's stop at half of the reserve, and everybody's well before the limit.
func (s *resultSpace) mayRefuse(user string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	free, reserve := s.room()
	// A large result counts twice or more until it is stored and measured. Whoever may fit after that waits for it.
	unsettled := s.fromReserve > reserve/4 || s.muchUnmeasured()
	if unsettled && s.held[user] <= reserve {
		return false
	}
	if s.held[user] > reserve/4 {
		return free > reserve/2
	}
	return free > -s.measured.Limit/20
}

// exhausted reports whether even a user who holds nothing would be refused.
func (s *resultSpace) exhausted() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	free, _ := s.room()
	return s.measured.Limit > 0 && free < smallCommand
}

// stale reports whether so much has been written that other consumers may have used the room up.
func (s *resultSpace) stale() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.muchUnmeasured()
}

// muchUnmeasured is stale, for a caller that holds the lock.
func (s *resultSpace) muchUnmeasured() bool { return s.written > s.measured.Limit/32 }

// beginMeasuring returns the function that takes the measurement.
func (s *resultSpace) beginMeasuring() func(streams.Use, time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	before := s.written
	return func(use streams.Use, now time.Time) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.measured, s.written = use, s.written-before
		for len(s.hours) > 0 && now.Sub(s.hours[0].began) > events.Retention+time.Hour {
			for user, stored := range s.hours[0].byUser {
				s.addHeld(user, -stored)
			}
			s.hours = s.hours[1:]
		}
	}
}
