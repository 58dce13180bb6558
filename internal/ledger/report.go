package ledger

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype/zeronull"
	"github.com/shopspring/decimal"

	"github.com/sandmeter/sandmeter/internal/events"
)

// Snapshot is the ledger as it stood at one moment, for reading. It reads only the
// views, so a role that may select from those is enough. It runs one query at a time.
type Snapshot struct {
	tx pgx.Tx
	// State is how complete this snapshot is.
	State State
}

// State is how far the ledger has read, and what it knows to be wrong.
type State struct {
	Health
	StreamSeq uint64
	// StoredAt is when the stream stored the message at StreamSeq, to the microsecond.
	StoredAt time.Time
	// SettledThrough is zero until a settler has run.
	SettledThrough time.Time
}

// Read gives read one snapshot, in a transaction that cannot write. It fails
// with [ErrNotMigrated] if the database has no ledger, and with [ErrOutdated] if it has an older one.
func (l *Ledger) Read(ctx context.Context, read func(*Snapshot) error) error {
	tx, err := l.pool.BeginTx(ctx, pgx.TxOptions{
		BeginQuery: `BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL jit = off`,
	})
	if err != nil {
		return fmt.Errorf("connect to Postgres: %w", err)
	}
	defer rollback(ctx, tx)
	snap := &Snapshot{tx: tx}
	s := &snap.State
	var current bool
	err = tx.QueryRow(ctx, `
		SELECT coalesce(max(stream_seq), 0), max(stored_at), max(settled_through), to_regclass('ledger.statements') IS NOT NULL
		FROM ledger.status`).Scan(&s.StreamSeq, (*zeronull.Timestamptz)(&s.StoredAt), (*zeronull.Timestamptz)(&s.SettledThrough), &current)
	if state := sqlState(err); state == sqlUndefinedTable || state == sqlUndefinedSchema {
		return ErrNotMigrated
	}
	if err != nil {
		return fmt.Errorf("read the ledger: %w", err)
	}
	if !current {
		return ErrOutdated
	}
	if s.Health, err = scanHealth(tx.QueryRow(ctx, selectHealth)); err != nil {
		return err
	}
	return read(snap)
}

// Basis is which of an entry's two times places it in a period.
type Basis string

// The bases.
const (
	// BasisBooked goes by when the event entered the stream, as invoices do.
	BasisBooked Basis = "booked"
	// BasisUsage goes by when the usage began, as a provider's bill does.
	BasisUsage Basis = "usage"
)

// Selection picks entries from Start up to, but not including, End.
type Selection struct {
	Start, End time.Time
	Basis      Basis
	// User, if set, is the only user picked.
	User string
	// Session, if not nil, is the only session picked. An empty one picks the entries that have none.
	Session *string
	// Statement picks the entries of the statement of the month from Start to End, or of
	// its draft, whatever the Basis. Their time is when they were used, which no import moves.
	Statement bool
	// Labels picks the entries that have each label with that value, or for nil lack it.
	Labels map[string]*string
}

func (s Selection) timeColumn() string {
	if s.Basis == BasisUsage || s.Statement {
		return "period_start"
	}
	return "booked_at"
}

// entries is a FROM clause, with the arguments that it names.
func (s Selection) entries() (string, pgx.NamedArgs) {
	from := fmt.Sprintf(` FROM ledger.entries WHERE %[1]s >= @start AND %[1]s < @end`, s.timeColumn())
	if s.Statement {
		from = ` FROM ` + statementEntries + ` WHERE true`
	}
	return s.narrow(from)
}

// narrow adds the conditions on user, session and labels to a FROM clause that has a WHERE.
func (s Selection) narrow(from string) (string, pgx.NamedArgs) {
	if s.User != "" {
		from += ` AND user_id = @user`
	}
	if s.Session != nil && *s.Session == "" {
		from += ` AND session_id IS NULL`
	} else if s.Session != nil {
		from += ` AND session_id = @session`
	}
	args := pgx.NamedArgs{"start": s.Start, "end": s.End, "user": s.User, "session": s.Session}
	for i, key := range slices.Sorted(maps.Keys(s.Labels)) {
		from += fmt.Sprintf(` AND labels ->> @key%[1]d::text IS NOT DISTINCT FROM @value%[1]d::text`, i)
		args["key"+strconv.Itoa(i)], args["value"+strconv.Itoa(i)] = key, s.Labels[key]
	}
	return from + " ", args
}

// Window is a page of rows. The zero value is all of them.
type Window struct{ Offset, Limit int }

func (w Window) sql() string {
	if w.Limit == 0 {
		return ""
	}
	return fmt.Sprintf(" LIMIT %d OFFSET %d", w.Limit, w.Offset)
}

// Entry is a row of ledger.entries. A null is its field's zero value.
type Entry struct {
	Provider, SandboxID  string
	Seq                  int64
	Kind                 events.Kind
	UserID, SessionID    string
	Labels               events.Labels
	Start, End, BookedAt time.Time
	RunningMS            int64
	Amount               events.Micros
	VCPUs, MemoryMB      int
	USDPerHour           decimal.Decimal
	AdjustmentID, Reason string
	Origin               events.AdjustmentOrigin
	Author               string
}

// fields are where the columns of selectEntries go.
func (p *Entry) fields() []any {
	return []any{
		&p.Provider, &p.SandboxID, &p.Seq, &p.Kind, &p.UserID, &p.SessionID, &p.Labels, &p.Start, &p.End, &p.BookedAt, &p.RunningMS, &p.Amount,
		&p.VCPUs, &p.MemoryMB, &p.USDPerHour, &p.AdjustmentID, &p.Reason, &p.Origin, &p.Author,
	}
}

const selectEntries = `
	SELECT coalesce(provider, ''), coalesce(sandbox_id, ''), coalesce(seq, 0), kind, user_id, coalesce(session_id, ''), labels,
	       period_start, period_end, booked_at, running_ms, amount_micros,
	       coalesce(vcpus, 0), coalesce(memory_mb, 0), coalesce(usd_per_hour, 0)::text,
	       coalesce(adjustment_id, ''), coalesce(reason, ''), coalesce(origin, ''), coalesce(author, '') `

// Entries passes each selected entry to each, in order of time, and keeps none.
func (snap *Snapshot) Entries(ctx context.Context, s Selection, w Window, each func(Entry) error) error {
	from, args := s.entries()
	order := `ORDER BY ` + s.timeColumn() + `, provider, sandbox_id, seq, line, adjustment_id`
	return snap.streamEntries(ctx, from+order+w.sql(), args, each)
}

// HasUser reports whether a user has any entry.
func (snap *Snapshot) HasUser(ctx context.Context, user string) (found bool, err error) {
	if err := snap.tx.QueryRow(ctx, `SELECT EXISTS (SELECT FROM ledger.entries WHERE user_id = $1)`, user).Scan(&found); err != nil {
		return false, fmt.Errorf("read the ledger: %w", err)
	}
	return found, nil
}

func (snap *Snapshot) streamEntries(ctx context.Context, from string, args pgx.NamedArgs, each func(Entry) error) error {
	return snap.stream(ctx, selectEntries+from, args, func(row pgx.Rows) error {
		var p Entry
		if err := row.Scan(p.fields()...); err != nil {
			return fmt.Errorf("read an entry: %w", err)
		}
		return each(p)
	})
}

// stream holds one row at a time; Postgres does any sorting, on its disk if need be.
func (snap *Snapshot) stream(ctx context.Context, sql string, args pgx.NamedArgs, each func(pgx.Rows) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	rows, _ := snap.tx.Query(ctx, sql, args) // Err reports it.
	defer rows.Close()
	for rows.Next() {
		if err := each(rows); err != nil {
			// Close would otherwise read every row that is left.
			cancel()
			return err
		}
	}
	if err := rows.Err(); err != nil {
		return fmt.Errorf("read the ledger: %w", err)
	}
	return nil
}

// utc is a timestamptz column as a UTC timestamp, whatever the session's time zone.
func utc(column string) string { return "(" + column + " AT TIME ZONE 'UTC')" }
