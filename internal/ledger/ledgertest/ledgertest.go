// Package ledgertest makes usage events for tests, and reads a ledger as text that they can compare.
package ledgertest

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandmeter/sandmeter/internal/events"
)

// Start is when the first [Minute] of every sandbox begins.
var Start = time.Date(2025, 11, 30, 23, 0, 0, 0, time.UTC)

// Minute is the seq-th of a run of one-minute readings on E2B, at 1,815 micros each.
func Minute(sandbox string, seq int64) events.Reading {
	from := Start.Add(time.Duration(seq-1) * time.Minute)
	return events.Reading{
		Provider: events.E2B, SandboxID: sandbox, Seq: seq, UserID: "u1", State: events.StateRunning,
		From: from, To: from.Add(time.Minute), VCPUs: 2, MemoryMB: 512, USDPerHour: "0.1089",
		Entries:        []events.Entry{{Kind: events.KindCompute, SessionID: "s1", RunningMS: 60_000, AmountMicros: 1815, Labels: events.Labels{"org": "acme"}}},
		TotalRunningMS: 60_000 * seq, TotalMicros: events.Micros(1815 * seq),
	}
}

// Body is a reading's event.
func Body(r events.Reading) []byte { return marshal(events.NewUsageEvent(r, r.To)) }

// AdjustmentBody is the event of an adjustment made at [Start].
func AdjustmentBody(a events.Adjustment) []byte { return marshal(events.NewAdjustmentEvent(a, Start)) }

func marshal[T any](event T) []byte {
	body, err := events.Marshal(event)
	if err != nil {
		panic(err)
	}
	return body
}

// DB is a database's URL. Each call connects afresh, so it outlasts a restart.
type DB string

// Try runs statements and gives their rows as Postgres prints them, with | between values and - for null.
func (db DB) Try(ctx context.Context, sql string) ([]string, error) {
	conn, err := pgx.Connect(ctx, string(db))
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.Close(ctx) }()
	results, err := conn.PgConn().Exec(ctx, sql).ReadAll()
	var lines []string
	for _, result := range results {
		for _, row := range result.Rows {
			values := make([]string, len(row))
			for i, value := range row {
				if values[i] = string(value); value == nil {
					values[i] = "-"
				}
			}
			lines = append(lines, strings.Join(values, "|"))
		}
	}
	return lines, err
}

// Rows is Try for statements that must succeed.
func (db DB) Rows(t testing.TB, sql string) []string {
	t.Helper()
	rows, err := db.Try(t.Context(), sql)
	if err != nil {
		t.Fatalf("%s: %v", sql, err)
	}
	return rows
}

// Want fails the test unless the statement gives exactly these rows.
func (db DB) Want(t testing.TB, sql string, want ...string) {
	t.Helper()
	if got := db.Rows(t, sql); !slices.Equal(got, want) {
		t.Fatalf("%s\n got: %s\nwant: %s", sql, strings.Join(got, "\n      "), strings.Join(want, "\n      "))
	}
}

// Everything is a statement that gives every row of every view that settled events decide.
const Everything = `SET timezone = 'UTC';
	SELECT v::text FROM ledger.entries v UNION ALL SELECT v::text FROM ledger.sandbox_totals v
	UNION ALL SELECT v::text FROM ledger.session_totals v UNION ALL SELECT v::text FROM ledger.daily_totals v
	UNION ALL SELECT v::text FROM ledger.invoice_lines v UNION ALL SELECT v::text FROM ledger.provider_months v
	UNION ALL SELECT v::text FROM ledger.variance v UNION ALL SELECT v::text FROM ledger.gaps v
	UNION ALL SELECT v::text FROM ledger.statements v UNION ALL SELECT v::text FROM ledger.statement_lines v
	UNION ALL SELECT v::text FROM ledger.late_entries v UNION ALL SELECT v::text FROM ledger.acceptances v ORDER BY 1`

// Tamper runs statements past the append-only triggers, as only a superuser can.
func (db DB) Tamper(t testing.TB, sql string) {
	t.Helper()
	db.Rows(t, `SET session_replication_role = replica; `+sql)
}
