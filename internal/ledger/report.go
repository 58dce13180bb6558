package ledger

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype/zeronull"
	"github.com/shopspring/decimal"

	"github.com/sandmeter/sandmeter/internal/events"
)

// Books is the ledger as it stood at one moment, for reading. It reads only the
// views, so a role that may select from those is enough. It runs one query at a time.
type Books struct {
	tx pgx.Tx
	// Standing is how complete these books are.
	Standing Standing
}

// Standing is how far the ledger has read, and what it knows to be wrong.
type Standing struct {
	Health
	StreamSeq uint64
	// StoredAt is when the stream stored the message at StreamSeq, to the microsecond.
	StoredAt time.Time
	// SettledThrough is zero until a settler has run.
	SettledThrough time.Time
	// LastRejected is when the latest rejected event was stored, or zero.
	LastRejected time.Time
}

// Read gives read one snapshot, in a transaction that cannot write. It fails
// with [ErrNotMigrated] if the database has no ledger.
func (l *Ledger) Read(ctx context.Context, read func(*Books) error) error {
	tx, err := l.pool.BeginTx(ctx, pgx.TxOptions{
		BeginQuery: `BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL jit = off`,
	})
	if err != nil {
		return fmt.Errorf("connect to Postgres: %w", err)
	}
	defer rollback(ctx, tx)
	b := &Books{tx: tx}
	s := &b.Standing
	err = tx.QueryRow(ctx, `
		SELECT coalesce(max(stream_seq), 0), max(stored_at), max(settled_through),
		       (SELECT count(*) FROM ledger.gaps), (SELECT count(*) FROM ledger.rejected_events), (SELECT max(stored_at) FROM ledger.rejected_events)
		FROM ledger.status`).Scan(&s.StreamSeq, (*zeronull.Timestamptz)(&s.StoredAt), (*zeronull.Timestamptz)(&s.SettledThrough),
		&s.Gaps, &s.Rejected, (*zeronull.Timestamptz)(&s.LastRejected))
	if state := sqlState(err); state == sqlUndefinedTable || state == sqlUndefinedSchema {
		return ErrNotMigrated
	}
	if err != nil {
		return fmt.Errorf("read the ledger: %w", err)
	}
	return read(b)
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
}

func (s Selection) timeColumn() string {
	if s.Basis == BasisUsage {
		return "period_start"
	}
	return "booked_at"
}

// entries is a FROM clause, with the arguments that it names.
func (s Selection) entries() (string, pgx.NamedArgs) {
	from := fmt.Sprintf(` FROM ledger.entries WHERE %[1]s >= @start AND %[1]s < @end`, s.timeColumn())
	if s.User != "" {
		from += ` AND user_id = @user`
	}
	if s.Session != nil && *s.Session == "" {
		from += ` AND session_id IS NULL`
	} else if s.Session != nil {
		from += ` AND session_id = @session`
	}
	return from + " ", pgx.NamedArgs{"start": s.Start, "end": s.End, "user": s.User, "session": s.Session}
}

// Window is a page of rows. The zero value is all of them.
type Window struct{ Offset, Limit int }

func (w Window) sql() string {
	if w.Limit == 0 {
		return ""
	}
	return fmt.Sprintf(" LIMIT %d OFFSET %d", w.Limit, w.Offset)
}

// Posting is a row of ledger.entries. A null is its field's zero value.
type Posting struct {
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
}

const selectPostings = `
	SELECT coalesce(provider, ''), coalesce(sandbox_id, ''), coalesce(seq, 0), kind, user_id, coalesce(session_id, ''), labels,
	       period_start, period_end, booked_at, running_ms, amount_micros,
	       coalesce(vcpus, 0), coalesce(memory_mb, 0), coalesce(usd_per_hour, 0)::text,
	       coalesce(adjustment_id, ''), coalesce(reason, ''), coalesce(origin, '') `

// Postings passes each selected entry to each, in order of time, and keeps none.
func (b *Books) Postings(ctx context.Context, s Selection, w Window, each func(Posting) error) error {
	from, args := s.entries()
	order := `ORDER BY ` + s.timeColumn() + `, provider, sandbox_id, seq, line, adjustment_id`
	return b.postings(ctx, from+order+w.sql(), args, each)
}

// SandboxHistory is what repricing needs to know of one sandbox.
type SandboxHistory struct {
	// Entries are those of all its readings, in order.
	Entries []Posting
	// Repricings are the adjustments that repricing has made to it.
	Repricings []Posting
}

// SandboxHistories passes each the whole history of each sandbox that has a
// selected reading. It holds one at a time, and reuses the slices.
func (b *Books) SandboxHistories(ctx context.Context, s Selection, each func(SandboxHistory) error) error {
	from, args := s.entries()
	var h SandboxHistory
	// Adjustments have no seq, so they come after their sandbox's readings.
	err := b.postings(ctx, `
		FROM ledger.entries
		WHERE (kind <> 'adjustment' OR origin = 'reprice')
		  AND (provider, sandbox_id) IN (SELECT provider, sandbox_id `+from+`AND kind <> 'adjustment')
		ORDER BY entries.provider, entries.sandbox_id, entries.seq NULLS LAST, line`, args, func(p Posting) (err error) {
		if len(h.Entries) > 0 && (h.Entries[0].Provider != p.Provider || h.Entries[0].SandboxID != p.SandboxID) {
			err, h = each(h), SandboxHistory{h.Entries[:0], h.Repricings[:0]}
		}
		if p.Kind == events.KindAdjustment {
			h.Repricings = append(h.Repricings, p)
		} else {
			h.Entries = append(h.Entries, p)
		}
		return err
	})
	if err != nil || len(h.Entries) == 0 {
		return err
	}
	return each(h)
}

// HasUser reports whether a user has any entry.
func (b *Books) HasUser(ctx context.Context, user string) (found bool, err error) {
	if err := b.tx.QueryRow(ctx, `SELECT EXISTS (SELECT FROM ledger.entries WHERE user_id = $1)`, user).Scan(&found); err != nil {
		return false, fmt.Errorf("read the ledger: %w", err)
	}
	return found, nil
}

// ErrNoAdjustment means that the ledger holds no adjustment under an ID.
var ErrNoAdjustment = errors.New("no such adjustment")

// Adjustment finds the entry of an adjustment.
func (b *Books) Adjustment(ctx context.Context, id string) (found Posting, err error) {
	err = b.postings(ctx, `FROM ledger.entries WHERE adjustment_id = @id`, pgx.NamedArgs{"id": id}, func(p Posting) error {
		found = p
		return nil
	})
	if err == nil && found.AdjustmentID == "" {
		err = ErrNoAdjustment
	}
	return found, err
}

func (b *Books) postings(ctx context.Context, from string, args pgx.NamedArgs, each func(Posting) error) error {
	return b.stream(ctx, selectPostings+from, args, func(row pgx.Rows) error {
		var p Posting
		err := row.Scan(&p.Provider, &p.SandboxID, &p.Seq, &p.Kind, &p.UserID, &p.SessionID, &p.Labels,
			&p.Start, &p.End, &p.BookedAt, &p.RunningMS, &p.Amount,
			&p.VCPUs, &p.MemoryMB, &p.USDPerHour, &p.AdjustmentID, &p.Reason, &p.Origin)
		if err != nil {
			return fmt.Errorf("read an entry: %w", err)
		}
		return each(p)
	})
}

// stream holds one row at a time; Postgres does any sorting, on its disk if need be.
func (b *Books) stream(ctx context.Context, sql string, args pgx.NamedArgs, each func(pgx.Rows) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	rows, _ := b.tx.Query(ctx, sql, args) // Err reports it.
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
