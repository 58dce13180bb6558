package ledger

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// rebook puts back the copies of events that an import says were booked
// first. That happens when a new stream got an event again, from a
// consumer that had seen no acknowledgement, before the archive was imported.
func (w *writer) rebook(ctx context.Context, held map[eventKey]*booking) error {
	var keys keyColumns
	var times []time.Time
	var made []*time.Time
	var bodies [][]byte
	for key, b := range held {
		if !b.at.Before(b.storedAt) {
			continue
		}
		keys.add(key)
		w.statements.noteBooking(b.at)
		times, bodies = append(times, b.at), append(bodies, b.body)
		// An adjustment that names no period is for the moment in its envelope.
		var moment *time.Time
		if a := b.event.Adjustment; a != nil && a.From.IsZero() {
			moment = &b.event.Time
		}
		made = append(made, moment)
		for _, row := range appendEntries(nil, b.replaced, b.storedAt) {
			w.sums.addEntry(&row, -1)
		}
		for _, row := range appendEntries(nil, b.event, b.at) {
			w.sums.addEntry(&row, 1)
		}
	}
	if len(times) == 0 {
		return nil
	}
	const from = ` FROM unnest($1::text[], $2::text[], $3::bigint[], $4::timestamptz[], $5::timestamptz[], $6::bytea[]) AS k (name, provider, seq, at, made, body) `
	var batch pgx.Batch
	batch.Queue(allowChanges)
	for _, update := range []string{
		`settled_events e SET booked_at = k.at, body = k.body` + from + `WHERE (e.name, e.provider, e.seq) = (k.name, k.provider, k.seq)`,
		`entry_rows e SET booked_at = k.at` + from + `WHERE (e.sandbox_id, e.provider, e.seq) = (k.name, k.provider, k.seq)`,
		`entry_rows e SET booked_at = k.at, period_start = coalesce(k.made, period_start), period_end = coalesce(k.made, period_end)` +
			from + `WHERE e.adjustment_id = k.name AND k.provider = ''`,
	} {
		batch.Queue(`UPDATE `+w.schema+update, keys.names, keys.providers, keys.seqs, times, made, bodies)
	}
	return w.tx.SendBatch(ctx, &batch).Close()
}
