package providers

import (
	"context"
	"sync"
	"time"

	"github.com/sandmeter/sandmeter/internal/wait"
)

// glance is how often a command that waits for its turn is asked whether it is still wanted.
const glance = 2 * time.Second

// lines holds, for each user, the commands that wait for a turn. Only the first of a line
// reserves one, so users alternate, and 200 commands of one delay another's by a single turn.
type lines struct {
	mu     sync.Mutex
	byUser map[string]*line
}

type line struct {
	// first is full while a command of this line has a turn reserved.
	first   chan struct{}
	waiting int
}

// join puts a command in its user's line, unless admit refuses, which is told about how many turns come before the command's.
func (ls *lines) join(userID string, admit func(turnsAhead int) bool) *line {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	l, ahead := ls.byUser[userID], 0
	if l != nil {
		for _, other := range ls.byUser {
			ahead += min(other.waiting-1, l.waiting) // each line's first is in the limiter's debt already
		}
	}
	if !admit(ahead) {
		return nil
	}
	if l == nil {
		l = &line{first: make(chan struct{}, 1)}
		ls.byUser[userID] = l
	}
	l.waiting++
	return l
}

func (ls *lines) leave(userID string, l *line) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if l.waiting--; l.waiting == 0 {
		delete(ls.byUser, userID)
	}
}

// AwaitTurn returns once a user's command may be sent, ctx has ended, or wanted, which is asked now and then, gives false.
//
// A place in line is kept even if the throttling ends first, or all would be sent at once and
// bring it back. A command whose turn would come too late takes none, and waits for that end.
func (p *Pacer) AwaitTurn(ctx context.Context, userID string, wanted func() bool) {
	deadline, limited := ctx.Deadline()
	inTime := func(turnsAhead int) bool {
		return !limited || (float64(turnsAhead+1)-p.work.Tokens())/float64(p.work.Limit()) <= time.Until(deadline).Seconds()
	}
	for p.Throttled() {
		if l := p.lines.join(userID, inTime); l != nil {
			defer p.lines.leave(userID, l)
			p.awaitInLine(ctx, l, wanted)
			return
		}
		if !wait.For(ctx, glance) || !wanted() {
			return
		}
	}
}

func (p *Pacer) awaitInLine(ctx context.Context, l *line, wanted func() bool) {
	// A sender that is blocked keeps its place in the channel's queue, which one that came back after each glance would lose.
	ctx, giveUp := context.WithCancel(ctx)
	defer giveUp()
	defer wait.Every(ctx, glance, func(context.Context) {
		if !wanted() {
			giveUp()
		}
	})()
	select {
	case l.first <- struct{}{}:
		defer func() { <-l.first }()
	case <-ctx.Done():
		return
	}
	if turn := p.work.Reserve(); !wait.For(ctx, turn.Delay()) {
		turn.Cancel()
	}
}
