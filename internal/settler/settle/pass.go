package settle

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/wait"
)

const (
	// idleEvery is how often settled_through advances while nothing arrives.
	idleEvery = time.Second
	// A backlog is committed in parts of at most this size and length. Longer
	// ones update each sum less often; shorter ones lose less work in a crash.
	commitRecords = 100_000
	commitEvery   = 4 * time.Second
	// txTimeout gives up on a Postgres that has stopped answering.
	txTimeout = 2 * time.Minute
	// loggedRejections is how many rejections of one transaction get a line each.
	loggedRejections = 10
)

// pass settles from one reading of the ledger's position until something fails.
type pass struct {
	*Conn
	feed *feed
	// committed is the ledger's position, unless somebody else has moved it.
	committed ledger.Position
}

func (c *Conn) openPass(ctx context.Context) (*pass, error) {
	status, err := c.Ledger.Status(ctx)
	if err != nil {
		return nil, err
	}
	p := &pass{Conn: c, committed: status.Position}
	p.feed, err = openFeed(ctx, c.js, p.committed, batchRecords)
	if errors.Is(err, errNotInStream) {
		if err := c.rewind(ctx, p.committed); err != nil {
			return nil, err
		}
		p.committed = ledger.Position{}
		p.feed, err = openFeed(ctx, c.js, p.committed, batchRecords)
	}
	return p, err
}

func (c *Conn) rewind(ctx context.Context, from ledger.Position) error {
	state, err := streamState(ctx, c.js)
	if err != nil {
		return err
	}
	if err := c.Ledger.Rewind(ctx, from); err != nil {
		return err
	}
	c.counts.rewinds.Inc()
	what := "the usage stream was recreated or restored to an earlier point"
	if state.FirstSeq > from.Seq {
		what = "the usage stream was trimmed past the ledger's position"
	}
	c.log.Warn(what+"; keeping every row and reading it from its start. Put back what it lacks with settler archive and settler import",
		"ledger_seq", from.Seq, "stream_first_seq", state.FirstSeq, "stream_last_seq", state.LastSeq)
	return nil
}

// step commits what has arrived or, if nothing does for a while, that there was nothing.
func (p *pass) step(ctx context.Context) error {
	batch, err := p.feed.take(ctx, idleEvery)
	if err != nil {
		return err
	}
	if len(batch) > 0 {
		return p.commit(ctx, batch, time.Time{})
	}
	through, ended, err := p.feed.atEnd(ctx)
	if err != nil || !ended {
		return err
	}
	return p.commit(ctx, nil, through)
}

// commit settles batch, and the backlog behind it, in one transaction.
func (p *pass) commit(ctx context.Context, batch []ledger.Record, through time.Time) error {
	// A commit's events must share a transaction however many they are, so the limit is on each batch.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	watchdog := time.AfterFunc(txTimeout, cancel)
	defer watchdog.Stop()
	tx, err := p.Ledger.Begin(ctx, p.committed)
	if err != nil {
		return err
	}
	defer tx.Close(ctx)

	var done tally
	for began := time.Now(); len(batch) > 0; {
		outcome, err := tx.Add(ctx, batch)
		if err != nil {
			return err
		}
		watchdog.Reset(txTimeout)
		done.add(outcome)
		done.messages += countMessages(batch)
		through = p.feed.through()
		if enough := done.messages >= commitRecords || time.Since(began) >= commitEvery; !p.feed.more || (enough && !p.feed.midCommit) {
			break
		}
		if batch, err = p.feed.take(ctx, straggleWait); err != nil {
			return err
		}
	}
	if err := tx.Commit(ctx, p.feed.at, through); err != nil {
		return err
	}
	p.report(done)
	p.committed = p.feed.at
	return nil
}

func (p *pass) report(done tally) {
	p.counts.add(done.Counts)
	if absent := p.feed.at.Seq - p.committed.Seq - done.messages; absent > 0 {
		p.log.Warn("the usage stream was trimmed, and no longer has some messages; import an archive that has any which were never settled",
			"missing", absent, "after_seq", p.committed.Seq)
	}
	for _, r := range done.firstRejections {
		p.log.Warn("rejected a usage event; it is kept in ledger.rejected_events", "stream_seq", r.seq, "reason", r.reason)
	}
	if done.Rejected > loggedRejections {
		p.log.Warn("rejected further usage events", "count", done.Rejected-loggedRejections)
	}
}

// Counts is what became of the events that were read.
type Counts struct {
	Settled, Repeats, Rejected uint64
}

// countMessages leaves out the events that commits posted, which were counted when they were staged.
func countMessages(batch []ledger.Record) (n uint64) {
	for i := range batch {
		if batch[i].Staged.Seq == 0 {
			n++
		}
	}
	return n
}

// tally holds what is to be told once a transaction has committed.
type tally struct {
	Counts
	messages        uint64
	firstRejections []rejection
}

type rejection struct {
	seq    uint64
	reason string
}

func (t *tally) add(o ledger.Outcome) {
	t.Settled += uint64(o.Settled)
	t.Repeats += uint64(o.Repeats())
	t.Rejected += uint64(len(o.Rejected))
	for _, r := range o.Rejected[:min(len(o.Rejected), loggedRejections-len(t.firstRejections))] {
		t.firstRejections = append(t.firstRejections, rejection{r.Seq, r.Reason})
	}
}

// CatchUp returns once the ledger has every message that the stream had when it
// was called. It leaves a running settler a moment to see to that, and otherwise
// settles them itself, which needs a settler's rights.
func (c *Conn) CatchUp(ctx context.Context) error {
	if err := c.prepare(ctx, c.newKeeper()); err != nil {
		return err
	}
	goal, err := streamState(ctx, c.js)
	if err != nil || goal.Msgs == 0 {
		return err
	}
	for began := time.Now(); ; {
		status, err := c.Ledger.Status(ctx)
		switch {
		case err != nil:
			return err
		case status.Seq >= goal.LastSeq && status.StoredNS >= goal.LastTime.UnixNano():
			return nil
		case time.Since(began) < 300*time.Millisecond:
			if !wait.For(ctx, 10*time.Millisecond) {
				return ctx.Err()
			}
		default:
			if err = c.settleTo(ctx, goal.LastSeq); err == nil {
				return nil
			}
		}
		if err != nil && !errors.Is(err, ledger.ErrMoved) {
			return err
		}
	}
}

func (c *Conn) settleTo(ctx context.Context, last uint64) error {
	p, err := c.openPass(ctx)
	if err != nil {
		return err
	}
	defer p.feed.close(ctx)
	return p.feed.each(ctx, last, func(batch []ledger.Record) error { return p.commit(ctx, batch, time.Time{}) })
}

// ReadAfter passes fn, in batches, the records that follow from in the usage stream, and gives the position of the last.
func ReadAfter(ctx context.Context, js jetstream.JetStream, from ledger.Position, fn func([]ledger.Record) error) (ledger.Position, error) {
	f, err := openFeed(ctx, js, from, batchRecords)
	if err != nil {
		return from, err
	}
	defer f.close(ctx)
	err = f.each(ctx, f.state.LastSeq, fn)
	return f.at, err
}
