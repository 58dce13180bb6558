package settle

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/sandmeter/sandmeter/internal/ledger"
)

// Progress is told how many of the stream's messages have been read. It may be nil.
type Progress func(done, total uint64)

// Replayed is what a replay or a check found.
type Replayed struct {
	ledger.Comparison
	// Messages counts those that were read from the stream.
	Messages uint64
	// Unsettled counts those that a check left out, because the ledger has yet to take them.
	Unsettled uint64
}

// Replay rebuilds the ledger from the stream, in one transaction, while
// settlers and readers carry on. The comparison says which rows it replaced. It
// fails with [ledger.ErrEventsLost], and changes nothing, rather than drop events.
func (c *Conn) Replay(ctx context.Context, progress Progress) (Replayed, error) {
	if err := c.prepare(ctx, c.newKeeper()); err != nil {
		return Replayed{}, err
	}
	rebuild, err := c.Ledger.BeginRebuild(ctx)
	if err != nil {
		return Replayed{}, err
	}
	defer rebuild.Close(ctx)
	r, err := c.openReplay(ctx, rebuild, progress)
	if err != nil {
		return Replayed{}, err
	}
	defer r.feed.close(ctx)

	// Most of the stream is read before the lock, and what came meanwhile under it.
	if err := r.readToEnd(ctx); err != nil {
		return Replayed{}, err
	}
	if err := rebuild.Lock(ctx); err != nil {
		return Replayed{}, err
	}
	if err := r.readToEnd(ctx); err != nil {
		return Replayed{}, err
	}
	through, ended, err := r.feed.atEnd(ctx)
	if err != nil {
		return Replayed{}, err
	}
	if !ended {
		through = r.feed.through()
	}
	if err := r.catchUpLive(ctx); err != nil {
		return Replayed{}, err
	}
	comparison, err := rebuild.Publish(ctx, r.feed.at, through)
	return Replayed{Comparison: comparison, Messages: r.read}, err
}

// Check compares the ledger with a replay of the stream up to the ledger's position, and changes nothing.
func (c *Conn) Check(ctx context.Context, progress Progress) (Replayed, error) {
	if err := c.Ledger.Ready(ctx); err != nil {
		return Replayed{}, err
	}
	rebuild, err := c.Ledger.BeginCheck(ctx)
	if err != nil {
		return Replayed{}, err
	}
	defer rebuild.Close(ctx)
	r, err := c.openReplay(ctx, rebuild, progress)
	if err != nil {
		return Replayed{}, err
	}
	defer r.feed.close(ctx)

	last := rebuild.Live.Seq
	if r.replaced {
		last = r.feed.state.LastSeq
	}
	// An inherited event is not lost if it was imported and is only waiting for the settler.
	end := last
	if rebuild.Inherits() {
		end = r.feed.state.LastSeq
	}
	err = r.feed.each(ctx, end, func(batch []ledger.Record) error {
		n := countThrough(batch, last)
		if err := r.add(ctx, batch[:n], last); err != nil || !rebuild.Inherits() {
			return err
		}
		return rebuild.ConfirmInherited(ctx, batch[n:])
	})
	if err != nil {
		return Replayed{}, err
	}
	comparison, err := rebuild.Compare(ctx)
	return Replayed{Comparison: comparison, Messages: r.read, Unsettled: r.feed.state.Msgs - min(r.read, r.feed.state.Msgs)}, err
}

// replay feeds the whole stream to a rebuild.
type replay struct {
	rebuild  *ledger.Rebuild
	feed     *feed
	progress Progress
	// replaced says that the stream lacks the message at the live ledger's position.
	replaced bool
	read     uint64
}

func (c *Conn) openReplay(ctx context.Context, rebuild *ledger.Rebuild, progress Progress) (*replay, error) {
	r := &replay{rebuild: rebuild, progress: progress}
	probe, err := openFeed(ctx, c.js, rebuild.Live.Position, batchRecords)
	intact := false
	switch {
	case errors.Is(err, errNotInStream):
		r.replaced = true
	case err != nil:
		return nil, err
	default:
		intact = probe.state.Msgs == probe.state.LastSeq
		probe.close(ctx)
	}
	// Inheriting can take longer than an unread feed lasts.
	if err := rebuild.Inherit(ctx, intact); err != nil {
		return nil, err
	}
	r.feed, err = openFeed(ctx, c.js, ledger.Position{}, batchRecords)
	return r, err
}

func (r *replay) readToEnd(ctx context.Context) error {
	state, err := streamState(ctx, r.feed.js)
	if err != nil {
		return err
	}
	return r.feed.each(ctx, state.LastSeq, func(batch []ledger.Record) error { return r.add(ctx, batch, state.LastSeq) })
}

// catchUpLive brings the locked live ledger to where the rebuild is.
func (r *replay) catchUpLive(ctx context.Context) error {
	from, last := r.rebuild.Live.Position, r.feed.at.Seq
	if from.Seq >= last {
		return nil
	}
	return r.rebuild.CatchUp(ctx, func(add func([]ledger.Record) error) error {
		_, err := ReadAfter(ctx, r.feed.js, from, func(batch []ledger.Record) error { return add(batch[:countThrough(batch, last)]) })
		if errors.Is(err, errNotInStream) {
			return nil // The ledger has read none of this stream, and the comparison says what it lacks.
		}
		return err
	})
}

// countThrough counts a batch's records up to and including the message at last.
func countThrough(batch []ledger.Record, last uint64) int {
	n, _ := slices.BinarySearchFunc(batch, last+1, func(r ledger.Record, seq uint64) int { return cmp.Compare(r.Seq, seq) })
	return n
}

func (r *replay) add(ctx context.Context, batch []ledger.Record, last uint64) error {
	if _, err := r.rebuild.Add(ctx, batch); err != nil {
		return err
	}
	r.read += countMessages(batch)
	if r.progress != nil && len(batch) > 0 {
		r.progress(r.read, r.read+last-min(last, r.feed.at.Seq))
	}
	return nil
}
