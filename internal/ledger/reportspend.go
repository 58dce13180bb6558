package ledger

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandmeter/sandmeter/internal/events"
)

// Spend is a sum of entries. Idle, Adjustments and Earlier are each a part of Amount.
type Spend struct {
	RunningMS   int64
	Amount      events.Micros
	Idle        events.Micros
	Adjustments events.Micros
	// Earlier is what is for a month before the one it was booked in.
	Earlier events.Micros
}

// selectSpend gives the fields of a Spend. A correction with no session corrects idle time.
var selectSpend = `sum(running_ms)::bigint, sum(amount_micros)::bigint AS amount, ` +
	sumWhere(`kind = 'idle' OR kind = 'correction' AND session_id IS NULL`) + `, ` +
	sumWhere(`kind = 'adjustment'`) + `, ` + sumWhere(forEarlierMonth)

// Usage is the amount without adjustments.
func (s Spend) Usage() events.Micros { return s.Amount - s.Adjustments }

// Plus is the sum of both.
func (s Spend) Plus(o Spend) Spend {
	return Spend{s.RunningMS + o.RunningMS, s.Amount + o.Amount, s.Idle + o.Idle, s.Adjustments + o.Adjustments, s.Earlier + o.Earlier}
}

// DaySpend is one UTC day's spend at one provider, or at none.
type DaySpend struct {
	Day      time.Time
	Provider string
	Spend
}

// DailySpend lists the days and providers that have selected entries, in order.
func (b *Books) DailySpend(ctx context.Context, s Selection) ([]DaySpend, error) {
	from, args := s.entries()
	return collect[DaySpend](ctx, b, args,
		`SELECT `+utc(s.timeColumn())+`::date, coalesce(provider, ''), `+selectSpend+from+`GROUP BY 1, 2 ORDER BY 1, 2`)
}

// UserSpend is one user's spend.
type UserSpend struct {
	UserID string
	Spend
}

// TopUsers lists users, the highest amount first.
func (b *Books) TopUsers(ctx context.Context, s Selection, w Window) ([]UserSpend, error) {
	from, args := s.entries()
	return collect[UserSpend](ctx, b, args, `SELECT user_id, `+selectSpend+from+`GROUP BY 1 ORDER BY amount DESC, 1`+w.sql())
}

// SessionSpend is the sum of a session's entries, its adjustments included. With
// no SessionID it is the sum of the user's entries that have no session.
type SessionSpend struct {
	UserID, SessionID string
	Providers         []string
	Start             time.Time
	RunningMS         int64
	Amount            events.Micros
	// Adjustments is a part of Amount.
	Adjustments events.Micros
}

// TopSessions lists sessions, the highest amount first.
func (b *Books) TopSessions(ctx context.Context, s Selection, w Window) ([]SessionSpend, error) {
	return b.sessions(ctx, s, w, `true`)
}

// SessionsOnSeveralProviders is [Books.TopSessions] for those that ran on more than one provider.
func (b *Books) SessionsOnSeveralProviders(ctx context.Context, s Selection, w Window) ([]SessionSpend, error) {
	return b.sessions(ctx, s, w, `session_id IS NOT NULL AND count(*) FILTER (WHERE ran) > 1`)
}

func (b *Books) sessions(ctx context.Context, s Selection, w Window, having string) ([]SessionSpend, error) {
	from, args := s.entries()
	return collect[SessionSpend](ctx, b, args, `
		SELECT user_id, coalesce(session_id, ''), array_agg(provider ORDER BY start) FILTER (WHERE ran),
		       min(start), sum(running_ms)::bigint, sum(micros)::bigint AS amount, sum(adjusted)::bigint
		FROM (SELECT user_id, session_id, provider, bool_or(kind <> 'adjustment') AS ran,
		             coalesce(min(period_start) FILTER (WHERE kind <> 'adjustment'), min(booked_at)) AS start,
		             sum(running_ms) AS running_ms, sum(amount_micros) AS micros,
		             `+sumWhere(`kind = 'adjustment'`)+` AS adjusted`+from+`GROUP BY 1, 2, 3) AS by_provider
		GROUP BY user_id, session_id HAVING `+having+` ORDER BY amount DESC, 1, 2`+w.sql())
}

// SandboxVariance is a row of ledger.variance.
type SandboxVariance struct {
	Provider, SandboxID, UserID  string
	Amount, Reported, Difference events.Micros
}

// Variances lists the variance of the sandboxes that have a selected entry, the largest first.
func (b *Books) Variances(ctx context.Context, s Selection, w Window) ([]SandboxVariance, error) {
	from, args := s.entries()
	return collect[SandboxVariance](ctx, b, args, `
		SELECT provider, sandbox_id, user_id, amount_micros::bigint, reported_micros, difference_micros::bigint
		FROM ledger.variance v
		WHERE EXISTS (SELECT `+from+`AND provider = v.provider AND sandbox_id = v.sandbox_id)
		ORDER BY abs(difference_micros) DESC, 1, 2`+w.sql())
}

// collect scans columns into T's fields in order.
func collect[T any](ctx context.Context, b *Books, args pgx.NamedArgs, sql string) ([]T, error) {
	rows, _ := b.tx.Query(ctx, sql, args) // CollectRows reports it.
	list, err := pgx.CollectRows(rows, pgx.RowToStructByPos[T])
	if err != nil {
		return nil, fmt.Errorf("read the ledger: %w", err)
	}
	return list, nil
}
