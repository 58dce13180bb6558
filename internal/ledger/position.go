package ledger

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype/zeronull"
)

// ErrMoved means that the ledger is not where its writer thought: another
// settler or a replay got there first, or the database was restored.
var ErrMoved = errors.New("the ledger's position has moved")

// Position is a message of the usage stream. The zero value is before any.
type Position struct {
	Seq uint64
	// StoredNS is when the message was stored, in Unix nanoseconds. It tells the
	// message from one that a recreated or restored stream holds under the same Seq.
	StoredNS int64
}

// Status is how far the ledger has read.
type Status struct {
	Position
	// SettledThrough is zero until a settler has run.
	SettledThrough time.Time
	// inheritedThrough is zero unless the stream has been replaced.
	inheritedThrough time.Time
}

const selectStatus = `SELECT stream_seq, stored_ns, settled_through, inherited_through FROM ledger.stream_position`

func scanStatus(row pgx.Row) (Status, error) {
	var s Status
	err := row.Scan(&s.Seq, &s.StoredNS, (*zeronull.Timestamptz)(&s.SettledThrough), (*zeronull.Timestamptz)(&s.inheritedThrough))
	if err != nil && !errors.Is(err, pgx.ErrNoRows) {
		return Status{}, fmt.Errorf("read the ledger's position: %w", err)
	}
	return s, nil
}

// Status reads the ledger's position.
func (l *Ledger) Status(ctx context.Context) (Status, error) {
	return scanStatus(l.pool.QueryRow(ctx, selectStatus))
}

// lockPosition makes tx the ledger's only writer.
func lockPosition(ctx context.Context, tx pgx.Tx) (Status, error) {
	// Without its row, as after the tables were emptied by hand, there would be nothing to lock.
	// Naming the key keeps us out while a restore has loaded the tables but not yet their keys.
	if _, err := tx.Exec(ctx, `INSERT INTO ledger.stream_position (needs_newer_settler) VALUES (true) ON CONFLICT (only_row) DO NOTHING`); err != nil {
		return Status{}, err
	}
	return scanStatus(tx.QueryRow(ctx, selectStatus+` FOR UPDATE`))
}

// Tx is the ledger's one writer. Nothing that it adds is seen before Commit.
type Tx struct {
	writer
	ledger *Ledger
}

// handover saves the next transaction a lookup for each sandbox, if the ledger is
// still where this one left it. Should rows have been added by hand meanwhile, the
// primary key fails that transaction, and the one after it starts afresh.
type handover struct {
	at    Position
	tails map[sandboxKey]*tail
}

// Begin waits to become the ledger's writer. The caller means to add what
// follows from in the stream, so it fails with [ErrMoved] if the ledger is
// anywhere else. The caller must Close the transaction.
func (l *Ledger) Begin(ctx context.Context, from Position) (*Tx, error) {
	var found Status
	tx, err := l.beginLocked(ctx, func(tx pgx.Tx) (err error) {
		found, err = lockPosition(ctx, tx)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("lock the ledger: %w", err)
	}
	// The position check. Without it, a ledger restored from a backup would skip
	// every event between the backup and its settler's place in the stream.
	if found.Position != from {
		rollback(ctx, tx)
		return nil, ErrMoved
	}
	t := &Tx{newWriter(tx, liveSchema), l}
	if left := l.left.Swap(nil); left != nil && left.at == from {
		t.tails = left.tails
	}
	return t, nil
}

// Commit records that the stream is settled up to and including the message at
// to, and that no message still to come was stored at or before through.
func (t *Tx) Commit(ctx context.Context, to Position, through time.Time) error {
	if err := t.finish(ctx); err != nil {
		return err
	}
	if err := commitAt(ctx, t.tx, to, through); err != nil {
		return err
	}
	t.ledger.left.Store(&handover{at: to, tails: t.tails})
	return nil
}

// Close rolls back, unless Commit succeeded.
func (t *Tx) Close(ctx context.Context) { rollback(ctx, t.tx) }

func commitAt(ctx context.Context, tx pgx.Tx, to Position, through time.Time) error {
	_, err := tx.Exec(ctx, `UPDATE ledger.stream_position SET stream_seq = $1, stored_ns = $2, settled_through = greatest(settled_through, $3)`,
		to.Seq, to.StoredNS, zeronull.Timestamptz(through))
	if err == nil {
		err = tx.Commit(ctx)
	}
	if err != nil {
		return fmt.Errorf("commit to the ledger: %w", err)
	}
	return nil
}

// latestBooking is the time up to which the ledger holds anything.
const latestBooking = `greatest((SELECT max(booked_at) FROM ledger.settled_events), (SELECT max(stored_at) FROM ledger.rejections),
	(SELECT max(began_at) FROM ledger.unfinished_imports))`

// Rewind moves the position from a message that the stream does not have to
// before the stream's first. Every row stays, and repeats will be dropped.
func (l *Ledger) Rewind(ctx context.Context, from Position) error {
	t, err := l.Begin(ctx, from)
	if err != nil {
		return err
	}
	defer t.Close(ctx)
	if _, err := t.tx.Exec(ctx, `UPDATE ledger.stream_position SET inherited_through = `+latestBooking); err != nil {
		return fmt.Errorf("rewind the ledger: %w", err)
	}
	return t.Commit(ctx, Position{}, time.Time{})
}
