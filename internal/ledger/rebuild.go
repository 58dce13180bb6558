package ledger

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype/zeronull"

	"github.com/sandmeter/sandmeter/internal/events"
)

// Rebuild is a second ledger, made from the stream in temporary tables and then
// held against the live one. Publishing it changes only the rows that differ,
// by ordinary DELETE and INSERT in one transaction. So readers are never
// blocked and see the old ledger or the new, and no table or view is replaced.
type Rebuild struct {
	writer
	// Live is the live ledger's status when the rebuild began, or when it was locked.
	Live Status
	// inheritedThrough is zero unless Inherit found rows from an earlier stream.
	inheritedThrough time.Time
}

// temp_buffers holds an index page for each of some 15,000 sandboxes, beside a batch's rows.
// It cannot be set on a pooled connection on which somebody has used a temporary table.
const rebuildSettings = writerSettings + `
	SET LOCAL statement_timeout = 0;
	DO $$ BEGIN SET LOCAL temp_buffers = '160MB'; EXCEPTION WHEN invalid_parameter_value THEN END $$;
	SET LOCAL work_mem = '32MB';`

// The scratch tables have only the indexes that the writer itself reads.
const createScratch = `
	CREATE TEMP TABLE settled_events (LIKE ledger.settled_events, PRIMARY KEY (name, seq, provider)) ON COMMIT DROP;
	CREATE TEMP TABLE entry_rows (LIKE ledger.entry_rows) ON COMMIT DROP;
	CREATE TEMP TABLE sandbox_sums (LIKE ledger.sandbox_sums INCLUDING GENERATED, PRIMARY KEY (sandbox_id, provider)) ON COMMIT DROP;
	CREATE TEMP TABLE entry_sums (LIKE ledger.entry_sums, PRIMARY KEY (user_id, booked_month, grain)) ON COMMIT DROP;
	CREATE TEMP TABLE rejections (LIKE ledger.rejections INCLUDING GENERATED, PRIMARY KEY (stream_seq, stored_at)) ON COMMIT DROP;
	CREATE TEMP TABLE repricing_sums (LIKE ledger.repricing_sums INCLUDING INDEXES) ON COMMIT DROP;
	CREATE TEMP TABLE gap_rows (LIKE ledger.gap_rows INCLUDING INDEXES) ON COMMIT DROP;
	CREATE TEMP TABLE unfinished_imports (LIKE ledger.unfinished_imports INCLUDING INDEXES) ON COMMIT DROP;
	CREATE TEMP TABLE acceptance_rows (LIKE ledger.acceptance_rows INCLUDING INDEXES) ON COMMIT DROP;
	CREATE TEMP TABLE statement_rows (LIKE ledger.statement_rows INCLUDING INDEXES) ON COMMIT DROP;
	CREATE TEMP TABLE statement_members (LIKE ledger.statement_members INCLUDING INDEXES) ON COMMIT DROP;
	CREATE TEMP TABLE late_events (LIKE ledger.late_events INCLUDING INDEXES) ON COMMIT DROP;
	CREATE TEMP TABLE inherited (name text COLLATE "C", provider text COLLATE "C", seq bigint) ON COMMIT DROP;
	CREATE TEMP TABLE confirmed (LIKE inherited) ON COMMIT DROP;`

// BeginCheck starts a rebuild that can only be compared. It sees the live ledger
// as it is at this moment, and holds up nobody. The caller must Close it.
func (l *Ledger) BeginCheck(ctx context.Context) (*Rebuild, error) {
	return l.beginRebuild(ctx, "REPEATABLE READ")
}

// BeginRebuild starts a rebuild that can be published. Settlers carry on until
// [Rebuild.Lock]. The caller must Close it.
func (l *Ledger) BeginRebuild(ctx context.Context) (*Rebuild, error) {
	r, err := l.beginRebuild(ctx, "READ COMMITTED")
	if err != nil {
		return nil, err
	}
	if err := r.fillInPlaceIfEmpty(ctx); err != nil {
		r.Close(ctx)
		return nil, err
	}
	return r, nil
}

func (l *Ledger) beginRebuild(ctx context.Context, isolation string) (*Rebuild, error) {
	tx, err := l.pool.BeginTx(ctx, pgx.TxOptions{BeginQuery: `BEGIN ISOLATION LEVEL ` + isolation + `;` + rebuildSettings + createScratch})
	if err != nil {
		return nil, fmt.Errorf("make temporary tables for the replay: %w", err)
	}
	r := &Rebuild{writer: newWriter(tx, scratchSchema)}
	if r.Live, err = scanStatus(tx.QueryRow(ctx, selectStatus)); err != nil {
		r.Close(ctx)
		return nil, err
	}
	return r, nil
}

// fillInPlaceIfEmpty saves writing every row twice when there is nothing to compare with.
func (r *Rebuild) fillInPlaceIfEmpty(ctx context.Context) error {
	if empty, err := r.liveIsEmpty(ctx); err != nil || !empty {
		return err
	}
	if err := r.Lock(ctx); err != nil {
		return err
	}
	empty, err := r.liveIsEmpty(ctx)
	if empty {
		r.schema = liveSchema
	}
	return err
}

func (r *Rebuild) liveIsEmpty(ctx context.Context) (bool, error) {
	for _, t := range tables {
		var used bool
		if err := r.tx.QueryRow(ctx, `SELECT EXISTS (SELECT FROM ledger.`+t.name+`)`).Scan(&used); err != nil || used {
			return false, err
		}
	}
	return true, nil
}

// Close discards the rebuild, unless Publish succeeded.
func (r *Rebuild) Close(ctx context.Context) { rollback(ctx, r.tx) }

// Inherit must come before Add. It starts the rebuild with what the live ledger
// took from earlier streams, as a settler had those rows before it met this one.
// Otherwise a later copy of an event could move its booking, or a rival under its
// key replace it. Each event must still turn up in the stream, or it counts as lost.
//
// intact says that the stream has every message that it ever had, the one at the
// live position among them. If it does not, every live row may be inherited.
func (r *Rebuild) Inherit(ctx context.Context, intact bool) error {
	r.inheritedThrough = r.Live.inheritedThrough
	if !intact {
		if err := r.tx.QueryRow(ctx, `SELECT `+latestBooking).Scan((*zeronull.Timestamptz)(&r.inheritedThrough)); err != nil {
			return fmt.Errorf("find the ledger's latest booking: %w", err)
		}
	}
	if !r.Inherits() || r.schema == liveSchema {
		return nil
	}
	if err := r.inherit(ctx); err != nil {
		return fmt.Errorf("carry over events from an earlier stream: %w", err)
	}
	return nil
}

func (r *Rebuild) inherit(ctx context.Context) error {
	var batch pgx.Batch
	batch.Queue(`INSERT INTO pg_temp.rejections SELECT stream_seq, stored_at, subject, reason, payload FROM ledger.rejections WHERE stored_at <= $1`, r.inheritedThrough)
	batch.Queue(`INSERT INTO pg_temp.unfinished_imports SELECT * FROM ledger.unfinished_imports WHERE began_at <= $1`, r.inheritedThrough)
	batch.Queue(`DECLARE earlier CURSOR FOR SELECT booked_at, body FROM ledger.settled_events WHERE booked_at <= $1`, r.inheritedThrough)
	if err := r.tx.SendBatch(ctx, &batch).Close(); err != nil {
		return err
	}
	for {
		var records []Record
		var next Record
		rows, _ := r.tx.Query(ctx, `FETCH 2000 FROM earlier`, pgx.QueryExecModeDescribeExec)
		fetched, err := pgx.ForEachRow(rows, []any{&next.FirstBooked, &next.Body}, func() error {
			// A damaged body is left for the stream's copy to replace.
			if next.Event, next.Problem = events.DecodeUsage(next.Body); next.Problem == nil {
				records = append(records, next)
			}
			return nil
		})
		if err != nil {
			return err
		}
		if fetched.RowsAffected() == 0 {
			_, err := r.tx.Exec(ctx, `CLOSE earlier; INSERT INTO pg_temp.inherited SELECT name, provider, seq FROM pg_temp.settled_events`)
			return err
		}
		if _, err := r.writer.Add(ctx, records); err != nil {
			return err
		}
	}
}

// Add settles a batch of records, which must be in stream order, into the rebuild.
func (r *Rebuild) Add(ctx context.Context, records []Record) (Outcome, error) {
	outcome, err := r.writer.Add(ctx, records)
	if err != nil || !r.Inherits() {
		return outcome, err
	}
	return outcome, r.confirm(ctx, outcome.repeats)
}

// Inherits reports whether the rebuild began with rows from an earlier stream.
func (r *Rebuild) Inherits() bool { return !r.inheritedThrough.IsZero() }

// ConfirmInherited settles nothing, but notes which inherited events the records show the stream to have.
func (r *Rebuild) ConfirmInherited(ctx context.Context, records []Record) error {
	held, err := r.findSettled(ctx, records)
	if err != nil {
		return fmt.Errorf("look for repeats: %w", err)
	}
	_, outcome := classify(records, held)
	return r.confirm(ctx, outcome.repeats)
}

func (r *Rebuild) confirm(ctx context.Context, keys keyColumns) error {
	_, err := r.tx.Exec(ctx, `INSERT INTO pg_temp.confirmed SELECT * FROM unnest($1::text[], $2::text[], $3::bigint[])`,
		keys.names, keys.providers, keys.seqs)
	return err
}

// Lock makes settlers wait. The caller then adds what the stream has gained, and publishes.
func (r *Rebuild) Lock(ctx context.Context) error {
	before := r.Live
	err := waitForLock(ctx, r.tx, func(tx pgx.Tx) (err error) {
		r.Live, err = lockPosition(ctx, tx)
		return err
	})
	if err != nil {
		return fmt.Errorf("lock the ledger: %w", err)
	}
	if now := r.Live.inheritedThrough; now.After(before.inheritedThrough) && now.After(r.inheritedThrough) {
		return errors.New("the usage stream was replaced during the replay, and nothing was changed; run it again")
	}
	return nil
}

// CatchUp lets settle add to the locked live ledger what it has yet to take, so that being
// behind does not count as a difference. If the ledger is too damaged for that, it stays as it was.
func (r *Rebuild) CatchUp(ctx context.Context, settle func(add func([]Record) error) error) error {
	if r.schema == liveSchema {
		return nil
	}
	attempt, err := r.tx.Begin(ctx)
	if err != nil {
		return fmt.Errorf("settle what the ledger has yet to take: %w", err)
	}
	live := newWriter(attempt, liveSchema)
	err = settle(func(records []Record) error {
		_, err := live.Add(ctx, records)
		return err
	})
	if err == nil {
		err = live.finish(ctx)
	}
	switch {
	case err == nil:
		return attempt.Commit(ctx)
	case sqlState(err) != "":
		return attempt.Rollback(ctx)
	}
	return err
}

// Publish makes the live ledger equal to the locked rebuild, at the position to,
// and returns how they differed. If the live ledger has events that the stream
// lacks, it changes nothing and fails with [ErrEventsLost].
func (r *Rebuild) Publish(ctx context.Context, to Position, through time.Time) (Comparison, error) {
	if err := r.finish(ctx); err != nil {
		return Comparison{}, err
	}
	suspects, err := r.suspectTables(ctx)
	if err != nil {
		return Comparison{}, err
	}
	comparison, err := r.compare(ctx, suspects)
	if err != nil {
		return Comparison{}, err
	}
	if comparison.LostEvents > 0 {
		return comparison, ErrEventsLost
	}
	comparison.StillChanged = comparison.Changed
	if comparison.Total > 0 {
		if err := r.repair(ctx); err != nil {
			return Comparison{}, fmt.Errorf("replace the rows that differ: %w", err)
		}
		if comparison.StillChanged, err = r.changedStatements(ctx); err != nil {
			return Comparison{}, err
		}
	}
	if _, err := r.tx.Exec(ctx, `UPDATE ledger.stream_position SET inherited_through = $1`, zeronull.Timestamptz(r.inheritedThrough)); err != nil {
		return Comparison{}, fmt.Errorf("commit the replay: %w", err)
	}
	return comparison, commitAt(ctx, r.tx, to, through)
}
