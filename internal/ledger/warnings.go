package ledger

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// Topic is what a row of ledger.warnings is about.
type Topic string

// The topics.
const (
	TopicGap      Topic = "gap"
	TopicRejected Topic = "rejected"
	TopicImport   Topic = "import"
)

// WarningCount sums up the warnings of one topic.
type WarningCount struct {
	Topic Topic
	// Count is of sandboxes for gaps, and otherwise of warnings.
	Count int64
	// Sandboxes names the first few that have gaps.
	Sandboxes []string
	// Latest is when the newest entered the stream.
	Latest time.Time
}

// CountWarnings sums up the warnings that concern a selection and that nobody has accepted.
//
// A warning concerns the time that it is about, and the time at which it is booked. A
// statement is also concerned by whatever it would take: what is for an earlier month,
// and is booked in its own or a later one, or came by import after that month's close.
func (snap *Snapshot) CountWarnings(ctx context.Context, s Selection) ([]WarningCount, error) {
	concerns := `period_start < @end AND (period_end > @start OR period_start >= @start)`
	concerns += ` OR topic = 'import' AND period_start < @end AND period_end >= @start`
	if s.Statement || s.Basis != BasisUsage {
		concerns += ` OR booked_at >= @start AND booked_at < @end`
	}
	if s.Statement {
		concerns += ` OR period_start < @end AND booked_at >= @start OR late`
	}
	return collect[WarningCount](ctx, snap, pgx.NamedArgs{"start": s.Start, "end": s.End}, `
		SELECT topic, count(DISTINCT coalesce(provider || ':' || sandbox_id, warning_id)),
		       (array_agg(DISTINCT sandbox_id) FILTER (WHERE sandbox_id IS NOT NULL))[:3], coalesce(max(booked_at), max(period_end))
		FROM ledger.warnings WHERE NOT accepted AND (`+concerns+`) GROUP BY 1 ORDER BY 1`)
}

// Warning is a row of ledger.warnings.
type Warning struct {
	ID string
	// Provider is empty unless it is about a sandbox.
	Provider string
	Problem  string
	Accepted bool
}

// Warnings lists those of one topic, and for gaps those of one sandbox, given by its ID or its identity.
func (snap *Snapshot) Warnings(ctx context.Context, topic Topic, sandbox string) ([]Warning, error) {
	return collect[Warning](ctx, snap, pgx.NamedArgs{"topic": topic, "sandbox": sandbox}, `
		SELECT warning_id, coalesce(provider, ''), problem, accepted FROM ledger.warnings
		WHERE topic = @topic AND (sandbox_id IS NULL OR @sandbox IN (sandbox_id, provider || ':' || sandbox_id)) ORDER BY provider, seq, booked_at, warning_id`)
}

// LateTrueUp is a row of ledger.true_ups_after_repricing.
type LateTrueUp struct {
	WarningID, Provider, SandboxID string
	// Open is false if the true-up is in the opening or a statement.
	Open     bool
	Accepted bool
}

// LateTrueUps lists the repriced sandboxes whose latest true-up no repricing has recorded seeing.
func (snap *Snapshot) LateTrueUps(ctx context.Context) ([]LateTrueUp, error) {
	return collect[LateTrueUp](ctx, snap, nil, `
		SELECT warning_id, provider, sandbox_id,
		       EXISTS (SELECT FROM ledger.open_entries e WHERE (e.sandbox_id, e.seq, e.provider) = (t.sandbox_id, t.seq, t.provider) OFFSET 0), accepted
		FROM ledger.true_ups_after_repricing t ORDER BY 2, 3`)
}
