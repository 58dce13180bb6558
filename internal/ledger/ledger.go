// Package ledger is Sandmeter's SQL: it stores the usage stream in Postgres
// and reads it back.
//
// Invariants:
//   - Rows and the stream position that covers them commit together, and only
//     from the position at which their writer started. See [Ledger.Begin].
//   - One event is settled under each key. The first in the stream wins, and
//     one that differs from it is rejected.
//   - An entry's amount never changes. Its booked_at moves only back, and only
//     when an import shows that the same event was booked earlier.
//   - Every sum is written in the transaction that writes its entries.
//   - A close lists its events by key. Statements, gaps and sums thus depend on
//     which events are settled, and not on the order in which they came.
//
// period_start and period_end are when usage happened, by the consumer's clock.
// booked_at is when its event first entered a stream, by the NATS server's.
package ledger

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// applicationName marks our connections, the only ones that we ever end.
const applicationName = "sandmeter-settler"

// Ledger is the database. It is safe for concurrent use.
type Ledger struct {
	pool *pgxpool.Pool
	// left is what the last transaction knew when it committed, until the next takes it.
	left atomic.Pointer[handover]
}

// Open prepares connections to the database at url, and makes none yet. Follow
// it with [Ledger.Migrate] to write, or with [Ledger.Ready] only to read.
func Open(ctx context.Context, url string) (*Ledger, error) {
	if url == "" {
		return nil, errors.New("set DATABASE_URL, for example to postgres://user:password@localhost:5432/sandmeter")
	}
	cfg, err := pgxpool.ParseConfig(url)
	if err != nil {
		// The parser's message can repeat the password.
		return nil, errors.New("DATABASE_URL is not a Postgres URL such as postgres://user:password@localhost:5432/sandmeter, or names a file that cannot be read")
	}
	if cfg.ConnConfig.ConnectTimeout == 0 {
		cfg.ConnConfig.ConnectTimeout = 10 * time.Second
	}
	cfg.ConnConfig.RuntimeParams["application_name"] = applicationName
	cfg.ConnConfig.RuntimeParams["client_encoding"] = "UTF8"
	if cfg.ConnConfig.DefaultQueryExecMode == pgx.QueryExecModeCacheStatement {
		// Behind a pooler in transaction mode, a prepared statement's name may be taken or gone.
		cfg.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	}
	pool, err := pgxpool.NewWithConfig(ctx, cfg)
	if err != nil {
		return nil, fmt.Errorf("open the ledger: %w", err)
	}
	return &Ledger{pool: pool}, nil
}

// Close waits for queries in progress and closes the connections.
func (l *Ledger) Close() { l.pool.Close() }

// Health is what an operator watches.
type Health struct {
	// Gaps and Rejected count the rows of ledger.gaps and ledger.rejected_events that nobody has accepted.
	Gaps, Rejected int64
}

// Health costs in proportion to the faults that it counts, not to the ledger's size.
func (l *Ledger) Health(ctx context.Context) (Health, error) {
	return scanHealth(l.pool.QueryRow(ctx, selectHealth))
}

const selectHealth = `SELECT (SELECT count(*) FROM ledger.gaps WHERE NOT accepted), (SELECT count(*) FROM ledger.rejected_events WHERE NOT accepted)`

func scanHealth(row pgx.Row) (h Health, err error) {
	if err := row.Scan(&h.Gaps, &h.Rejected); err != nil {
		return Health{}, fmt.Errorf("count gaps and rejected events: %w", err)
	}
	return h, nil
}

// EachEvent calls fn with every settled event as it was sent, in order of booking,
// and with how many there are. It sees one moment's ledger, and holds one event in memory at a time.
func (l *Ledger) EachEvent(ctx context.Context, fn func(body []byte, bookedAt time.Time, total int) error) error {
	var body []byte
	var bookedAt time.Time
	var total int
	rows, _ := l.pool.Query(ctx, `
		SELECT body, booked_at, (SELECT count(*) FROM ledger.settled_events) FROM ledger.settled_events ORDER BY booked_at, name, seq, provider`)
	_, err := pgx.ForEachRow(rows, []any{&body, &bookedAt, &total}, func() error { return fn(body, bookedAt, total) })
	return err
}

// The SQLSTATEs that we act on.
const (
	sqlUndefinedTable        = "42P01"
	sqlUndefinedSchema       = "3F000"
	sqlLockNotAvailable      = "55P03"
	sqlInsufficientPrivilege = "42501"
)

func sqlState(err error) string {
	if pg, ok := errors.AsType[*pgconn.PgError](err); ok {
		return pg.Code
	}
	return ""
}
