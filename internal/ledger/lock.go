package ledger

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
)

// stalledAfter is how long a writer may keep Postgres waiting while it holds a
// lock that another wants. Ending a healthy one by mistake only repeats its work.
const stalledAfter = 5 * time.Second

// writerSettings overrule a server or role whose defaults would break a promise.
// The idle timeout frees the locks of a frozen writer that we have no right to end.
// Plans are made afresh, because one cached while the tables were small scans them whole.
const writerSettings = `
	SET LOCAL idle_in_transaction_session_timeout = '30s';
	SET LOCAL plan_cache_mode = force_custom_plan;
	SET LOCAL jit = off;`

// beginLocked starts a transaction in which lock has succeeded.
func (l *Ledger) beginLocked(ctx context.Context, lock func(pgx.Tx) error) (pgx.Tx, error) {
	tx, err := l.pool.BeginTx(ctx, pgx.TxOptions{BeginQuery: `BEGIN ISOLATION LEVEL READ COMMITTED;` + writerSettings})
	if err != nil {
		return nil, err
	}
	if err := waitForLock(ctx, tx, lock); err != nil {
		rollback(ctx, tx)
		return nil, err
	}
	return tx, nil
}

// waitForLock waits for as long as the lock's holder is working, and ends one that is not.
func waitForLock(ctx context.Context, tx pgx.Tx, lock func(pgx.Tx) error) error {
	for {
		if _, err := tx.Exec(ctx, `SAVEPOINT waiting; SET LOCAL lock_timeout = '1s'`); err != nil {
			return err
		}
		err := lock(tx)
		if err == nil {
			_, err = tx.Exec(ctx, `SET LOCAL lock_timeout = 0; RELEASE waiting`)
			return err
		}
		if sqlState(err) != sqlLockNotAvailable {
			return err
		}
		if _, err := tx.Exec(ctx, `ROLLBACK TO waiting; RELEASE waiting; SELECT pg_stat_clear_snapshot()`); err != nil {
			return err
		}
		if err := endStalledWriters(ctx, tx); err != nil {
			return fmt.Errorf("end a stalled settler's connection: %w", err)
		}
	}
}

// endStalledWriters is needed because no Postgres timeout covers a client that
// freezes in the middle of a COPY.
func endStalledWriters(ctx context.Context, tx pgx.Tx) error {
	_, err := tx.Exec(ctx, `
		SELECT pg_terminate_backend(a.pid)
		FROM pg_stat_activity a
		WHERE a.datname = current_database() AND a.usename = session_user AND a.application_name = $1
		  AND a.wait_event_type = 'Client' AND a.state_change < clock_timestamp() - $2::interval
		  AND EXISTS (
			SELECT FROM pg_locks held
			WHERE held.pid = a.pid AND held.granted
			  AND (held.locktype = 'advisory'
			    OR held.relation = to_regclass('ledger.stream_position') AND held.mode <> 'AccessShareLock'))`,
		applicationName, stalledAfter)
	return err
}

// rollback does nothing after a commit. If it fails, pgx closes the connection, which has the same effect.
func rollback(ctx context.Context, tx pgx.Tx) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
	defer cancel()
	_ = tx.Rollback(ctx)
}
