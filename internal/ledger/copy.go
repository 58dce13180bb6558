package ledger

import (
	"context"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
)

var eventColumns = []string{"seq", "booked_at", "name", "provider", "body"}

func (b *booking) appendValues(values []any) []any {
	return append(values, b.key.seq, b.at, b.key.name, b.key.provider, b.body)
}

var entryColumns = []string{
	"line", "period_start", "period_end", "booked_at", "running_ms", "amount_micros", "kind", "user_id", "labels",
	"provider", "sandbox_id", "session_id", "usd_per_hour", "adjustment_id", "origin", "reason", "author", "seq", "vcpus", "memory_mb",
}

func (e *entryRow) appendValues(values []any) []any {
	values = append(values, int32(e.line), e.start, e.end, e.booked, e.runningMS, e.micros, string(e.kind), e.user, []byte(e.labels))
	for _, text := range [...]string{e.provider, e.sandbox, e.sessionID, e.usdPerHour, e.adjustmentID, e.origin, e.reason, e.author} {
		if text == "" {
			values = append(values, nil)
		} else {
			values = append(values, text)
		}
	}
	if e.adjustmentID != "" {
		return append(values, nil, nil, nil)
	}
	return append(values, e.seq, e.vcpus, e.memoryMB)
}

// copyRows copies n rows into one of the writer's tables. row appends the values of the i-th.
func (w *writer) copyRows(ctx context.Context, table string, columns []string, n int, row func(i int, values []any) []any) error {
	var values []any
	_, err := w.tx.CopyFrom(ctx, pgx.Identifier{strings.TrimSuffix(w.schema, "."), table}, columns, pgx.CopyFromSlice(n, func(i int) ([]any, error) {
		values = row(i, values[:0])
		return values, nil
	}))
	if err != nil {
		return fmt.Errorf("write to the ledger: %w", err)
	}
	return nil
}
