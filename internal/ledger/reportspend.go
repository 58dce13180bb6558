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
func (s Selection) selectSpend() string {
	return `sum(running_ms)::bigint, sum(amount_micros)::bigint AS amount, ` +
		sumWhere(`kind = 'idle' OR kind = 'correction' AND session_id IS NULL`) + `, ` +
		sumWhere(`kind = 'adjustment'`) + `, ` + s.sumEarlier()
}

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
func (snap *Snapshot) DailySpend(ctx context.Context, s Selection) ([]DaySpend, error) {
	from, args := s.entries()
	return collect[DaySpend](ctx, snap, args,
		`SELECT `+utc(s.timeColumn())+`::date, coalesce(provider, ''), `+s.selectSpend()+from+`GROUP BY 1, 2 ORDER BY 1, 2`)
}

// GroupSpend is the spend of one user, or under one value of a label.
type GroupSpend struct {
	// Key is nil for the entries that lack the label.
	Key *string
	Spend
}

// TopGroups lists the values of a grouping's first column, the highest amount first.
func (snap *Snapshot) TopGroups(ctx context.Context, s Selection, g Grouping, w Window) ([]GroupSpend, error) {
	from, args := s.entries()
	return collect[GroupSpend](ctx, snap, args, `SELECT (`+g.keys(s, args)[0].sql+`) COLLATE "C", `+s.selectSpend()+from+`GROUP BY 1 ORDER BY amount DESC, 1`+w.sql())
}

// GroupAmount is the amount of one user, or under one value of a label. Key is nil for what lacks the label.
type GroupAmount struct {
	Key    *string
	Amount events.Micros
}

// BookedInMonth totals what was booked in the month that s begins, by user or by one label.
// It reads sums and no entries, so s must not name a session or a statement.
func (snap *Snapshot) BookedInMonth(ctx context.Context, s Selection, g Grouping) ([]GroupAmount, error) {
	from, args := s.narrow(` FROM ledger.invoice_lines WHERE month = ` + statementMonth)
	return collect[GroupAmount](ctx, snap, args, `SELECT `+g.keys(s, args)[0].sql+`, sum(amount_micros)::bigint`+from+`GROUP BY 1`)
}

// Adjustments lists the selected adjustments: those made by hand and then those of repricing, the latest first.
func (snap *Snapshot) Adjustments(ctx context.Context, s Selection, w Window) (list []Entry, err error) {
	from, args := s.entries()
	err = snap.streamEntries(ctx, from+`AND adjustment_id IS NOT NULL ORDER BY entries.origin = 'reprice', booked_at DESC, entries.adjustment_id`+w.sql(), args, func(p Entry) error {
		list = append(list, p)
		return nil
	})
	return list, err
}

// SandboxVariance is a row of ledger.variance.
type SandboxVariance struct {
	Provider, SandboxID, UserID  string
	Amount, Reported, Difference events.Micros
}

// Variances lists the variance of the sandboxes that have a selected entry, the largest first.
func (snap *Snapshot) Variances(ctx context.Context, s Selection, w Window) ([]SandboxVariance, error) {
	from, args := s.entries()
	return collect[SandboxVariance](ctx, snap, args, `
		SELECT provider, sandbox_id, user_id, amount_micros::bigint, reported_micros, difference_micros::bigint
		FROM ledger.variance v
		WHERE EXISTS (SELECT `+from+`AND provider = v.provider AND sandbox_id = v.sandbox_id)
		ORDER BY abs(difference_micros) DESC, 1, 2`+w.sql())
}

// collect scans columns into T's fields in order.
func collect[T any](ctx context.Context, snap *Snapshot, args pgx.NamedArgs, sql string) ([]T, error) {
	rows, _ := snap.tx.Query(ctx, sql, args) // CollectRows reports it.
	list, err := pgx.CollectRows(rows, pgx.RowToStructByPos[T])
	if err != nil {
		return nil, fmt.Errorf("read the ledger: %w", err)
	}
	return list, nil
}
