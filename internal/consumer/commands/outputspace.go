package commands

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/wait"
)

const (
	// leastTracked is the output below which a command is not worth remembering.
	leastTracked = 4 << 10
	// purgeRetry is how long NATS is left to drop the oldest output after it has failed to purge,
	// as it does with the permissions of an earlier release. Each failure stalls a command for seconds.
	purgeRetry = 5 * time.Minute
)

// outputSpace decides whose output goes when the output stream fills. NATS would drop the oldest, whoever
// printed it. So above 80% of the limit, a user who holds over 10% loses their own oldest, down to 70%.
// The total is measured, and who holds it is an estimate from what this consumer wrote.
type outputSpace struct {
	purge func(ctx context.Context, subject string, upTo uint64) error
	now   func() time.Time

	// trimming is held while the stream is purged or measured, so that no purge is counted twice.
	trimming sync.Mutex
	failedAt time.Time

	mu  sync.Mutex
	use streams.Use
	// written is a running total, which tells what was written during a measurement.
	written int64
	users   map[string]*printed
}

// printed is one user's stored output, oldest first.
type printed struct {
	bytes int64
	runs  []outputRun
}

// outputRun is neighbouring messages of one command, which are purged together.
type outputRun struct {
	subject string
	last    uint64
	bytes   int64
}

// stored counts a message. The caller says how much of the command's output that makes to remember.
func (s *outputSpace) stored(user string, size int64, run outputRun) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.use.Bytes += size
	s.written += size
	if run.bytes == 0 {
		return
	}
	p := s.users[user]
	if p == nil {
		p = &printed{}
		s.users[user] = p
	}
	p.bytes += run.bytes
	if i := len(p.runs) - 1; i >= 0 && p.runs[i].subject == run.subject && p.runs[i].bytes < s.use.Limit/64 {
		p.runs[i].last, p.runs[i].bytes = run.last, p.runs[i].bytes+run.bytes
		return
	}
	p.runs = append(p.runs, run)
}

// oldest gives the run that a user has to give up, if the stream is over that many tenths of its limit.
func (s *outputSpace) oldest(user string, tenths int64) (outputRun, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.users[user]
	if p == nil || p.bytes <= s.use.Limit/10 || s.use.Bytes <= s.use.Limit/10*tenths {
		return outputRun{}, false
	}
	return p.runs[0], true
}

// makeRoom comes before a user's next message. It holds up only a user who has to give something up.
func (s *outputSpace) makeRoom(ctx context.Context, user string) {
	if _, over := s.oldest(user, 8); !over {
		return
	}
	s.trimming.Lock()
	defer s.trimming.Unlock()
	for s.now().Sub(s.failedAt) > purgeRetry {
		run, over := s.oldest(user, 7)
		if !over {
			return
		}
		if err := s.purge(ctx, run.subject, run.last); err != nil {
			if ctx.Err() == nil {
				s.failedAt = s.now()
			}
			wait.LogRetry(ctx, "drop the heaviest user's oldest output, without which everybody's oldest goes", err)
			return
		}
		s.mu.Lock()
		s.use.Bytes -= run.bytes
		s.forgetOldest(user)
		s.mu.Unlock()
	}
}

func (s *outputSpace) forgetOldest(user string) {
	p := s.users[user]
	p.bytes -= p.runs[0].bytes
	if p.runs = p.runs[1:]; len(p.runs) == 0 {
		delete(s.users, user)
	}
}

// measure takes the stream's size from read, and then makes room at the cost of those who hold much, the heaviest first.
func (s *outputSpace) measure(ctx context.Context, read func() (streams.Space, error)) error {
	s.trimming.Lock()
	s.mu.Lock()
	before := s.written
	s.mu.Unlock()
	space, err := read()
	var heavy []string
	if err == nil {
		heavy = s.setSize(space, before)
	}
	s.trimming.Unlock()
	for _, user := range heavy {
		s.makeRoom(ctx, user)
	}
	return err
}

func (s *outputSpace) setSize(space streams.Space, writtenBefore int64) (heavy []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.use = space.Output
	s.use.Bytes += s.written - writtenBefore
	for user, p := range s.users {
		for len(p.runs) > 0 && p.runs[0].last < space.OldestOutput {
			s.forgetOldest(user)
		}
		if p.bytes > s.use.Limit/10 {
			heavy = append(heavy, user)
		}
	}
	slices.SortFunc(heavy, func(a, b string) int { return int(s.users[b].bytes - s.users[a].bytes) })
	return heavy
}
