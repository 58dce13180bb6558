package ledger

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/sandmeter/sandmeter/internal/events"
)

// statementsVersion is the migration that added gap_rows and authors.
const statementsVersion = 3

// backfill does the part of that migration which takes the decoder: it finds the
// gaps and authors of the events that an older settler has settled.
func backfill(ctx context.Context, tx pgx.Tx) error {
	w := newWriter(tx, liveSchema)
	rows, _ := tx.Query(ctx, `SELECT sandbox_id, provider FROM ledger.sandbox_sums ORDER BY 1`)
	sandboxes, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (key sandboxKey, err error) {
		err = row.Scan(&key.name, &key.provider)
		return key, err
	})
	if err != nil {
		return fmt.Errorf("list the sandboxes: %w", err)
	}
	for keys := range slices.Chunk(sandboxes, sandboxesPerCheck) {
		if err := w.recheck(ctx, keys); err != nil {
			return fmt.Errorf("check the readings: %w", err)
		}
	}
	if err := backfillAuthors(ctx, tx); err != nil {
		return fmt.Errorf("read the adjustments' authors: %w", err)
	}
	return nil
}

func backfillAuthors(ctx context.Context, tx pgx.Tx) error {
	var batch pgx.Batch
	batch.Queue(allowChanges)
	var body []byte
	rows, _ := tx.Query(ctx, `SELECT body FROM ledger.settled_events WHERE provider = '' AND position('"author"' IN body) > 0`)
	_, err := pgx.ForEachRow(rows, []any{&body}, func() error {
		event, _ := events.DecodeUsage(body) // an error leaves Adjustment nil
		if a := event.Adjustment; a != nil && a.Author != "" {
			batch.Queue(`UPDATE ledger.entry_rows SET author = $2 WHERE adjustment_id = $1`, a.ID, a.Author)
			batch.Queue(`UPDATE ledger.repricing_sums SET through_seq = greatest(through_seq, $3) WHERE (sandbox_id, provider) = ($1, $2)`,
				a.SandboxID, a.Provider, a.ThroughSeq)
		}
		return nil
	})
	if err != nil {
		return err
	}
	return tx.SendBatch(ctx, &batch).Close()
}
