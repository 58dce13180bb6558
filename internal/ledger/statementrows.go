package ledger

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype/zeronull"

	"github.com/sandmeter/sandmeter/internal/events"
)

// pendingStatements is what a transaction has yet to do about closes. They are
// worked out from settled_events at its end, so their parts may come in any order.
type pendingStatements struct {
	// months have had a part of their close settled.
	months map[string]bool
	// earliest is the earliest booking that an entry was given, or zero.
	earliest time.Time
}

func (p *pendingStatements) noteBooking(at time.Time) {
	if p.earliest.IsZero() || at.Before(p.earliest) {
		p.earliest = at
	}
}

func (w *writer) writeStatements(ctx context.Context) error {
	pending := w.statements
	w.statements = pendingStatements{months: map[string]bool{}}
	for month := range pending.months {
		if err := w.writeStatement(ctx, month); err != nil {
			return err
		}
	}
	if pending.earliest.IsZero() && len(pending.months) == 0 {
		return nil
	}
	var closedThrough time.Time
	err := w.tx.QueryRow(ctx, `SELECT (max(month) + interval '1 month') AT TIME ZONE 'UTC' FROM `+w.schema+`statement_rows`).
		Scan((*zeronull.Timestamptz)(&closedThrough))
	if err != nil || closedThrough.IsZero() {
		return err
	}
	if len(pending.months) == 0 && !pending.earliest.Before(closedThrough) {
		return nil
	}
	return w.listLateEvents(ctx, closedThrough)
}

// closePart gives nil if the ledger has no sound part under the key.
func (w *writer) closePart(ctx context.Context, key events.Key) (*events.Close, error) {
	var body []byte
	err := w.tx.QueryRow(ctx, `SELECT (SELECT body FROM `+w.schema+`settled_events WHERE (name, seq, provider) = ($1, $2, $3))`,
		key.Name, key.Seq, key.Provider).Scan(&body)
	event, _ := events.DecodeUsage(body) // an error leaves Close nil
	return event.Close, err
}

// writeStatement writes what the ledger has of a month's close. Only the parts
// that go with its first part count; any others are a rival's.
func (w *writer) writeStatement(ctx context.Context, month string) error {
	first, err := w.closePart(ctx, (&events.Close{Month: month, Part: 1}).Key())
	if err != nil || first == nil {
		return err
	}
	_, err = w.tx.Exec(ctx, `
		INSERT INTO `+w.schema+`statement_rows (month, closed_at, closed_by, entries, amount_micros, digest)
		VALUES (($1::text || '-01')::date, $2, $3, $4, $5, $6) ON CONFLICT DO NOTHING`,
		month, first.ClosedAt, first.Author, first.Entries, first.AmountMicros, first.Digest)
	for part := first; part != nil && err == nil; {
		if err = w.insertMembers(ctx, month, part); err == nil {
			part, err = w.closePart(ctx, (&events.Close{ID: first.ID, Month: month, Part: part.Part + 1}).Key())
		}
	}
	return err
}

func (w *writer) insertMembers(ctx context.Context, month string, part *events.Close) error {
	var keys keyColumns
	var lasts []int64
	var opening []bool
	for i, m := range slices.Concat(part.Members, part.Opening) {
		keys.add(eventKey{sandboxKey: sandboxKey{name: m.ID, provider: m.Provider}, seq: m.FirstSeq})
		lasts, opening = append(lasts, m.LastSeq), append(opening, i >= len(part.Members))
	}
	_, err := w.tx.Exec(ctx, `
		INSERT INTO `+w.schema+`statement_members (name, provider, first_seq, last_seq, opening, month)
		SELECT *, ($6::text || '-01')::date FROM unnest($1::text[], $2::text[], $3::bigint[], $4::bigint[], $5::boolean[]) ON CONFLICT DO NOTHING`,
		keys.names, keys.providers, keys.seqs, lasts, opening, month)
	return err
}

// listLateEvents fills late_events afresh. It looks only at the readings that no close has taken.
func (w *writer) listLateEvents(ctx context.Context, closedThrough time.Time) error {
	if w.schema == scratchSchema {
		if _, err := w.tx.Exec(ctx, `CREATE INDEX IF NOT EXISTS scratch_by_sandbox ON pg_temp.entry_rows (sandbox_id, seq)`); err != nil {
			return err
		}
	}
	var batch pgx.Batch
	batch.Queue(`DELETE FROM ` + w.schema + `late_events`)
	// Ranges are of numerics, since one past the highest seq may not fit a bigint.
	batch.Queue(`
		INSERT INTO `+w.schema+`late_events (name, provider, seq)
		SELECT s.sandbox_id, s.provider, e.seq
		FROM `+w.schema+`sandbox_sums s
		LEFT JOIN (SELECT name, provider, range_agg(numrange(first_seq, last_seq + 1.0)) AS seqs FROM `+w.schema+`statement_members
		           WHERE provider <> '' GROUP BY 1, 2) taken ON (taken.name, taken.provider) = (s.sandbox_id, s.provider),
		unnest(nummultirange(numrange(1, greatest(s.last_seq, 0) + 1.0)) - coalesce(taken.seqs, '{}')) AS untaken,
		LATERAL (SELECT DISTINCT seq, booked_at FROM `+w.schema+`entry_rows
		         WHERE sandbox_id = s.sandbox_id AND provider = s.provider AND seq BETWEEN lower(untaken)::bigint AND (upper(untaken) - 1)::bigint
		         OFFSET 0) e
		WHERE e.booked_at < $1
		UNION
		SELECT adjustment_id, '', 0 FROM `+w.schema+`entry_rows e
		WHERE adjustment_id IS NOT NULL AND booked_at < $1
		  AND NOT EXISTS (SELECT FROM `+w.schema+`statement_members m WHERE m.name = e.adjustment_id AND m.provider = '')`, closedThrough)
	return w.tx.SendBatch(ctx, &batch).Close()
}

// insertAcceptances writes a row for each warning that the fresh events accept.
func (w *writer) insertAcceptances(ctx context.Context, fresh []*booking) error {
	for _, b := range fresh {
		a := b.event.Acceptance
		if a == nil {
			continue
		}
		_, err := w.tx.Exec(ctx, `
			INSERT INTO `+w.schema+`acceptance_rows (warning_id, acceptance_id, accepted_at, author, reason)
			SELECT unnest($1::text[]), $2, $3, $4, $5 ON CONFLICT DO NOTHING`, a.Warnings, a.ID, a.AcceptedAt, a.Author, a.Reason)
		if err != nil {
			return err
		}
	}
	return nil
}

// trackImports notes each import that the records begin, and forgets each that they end.
func (w *writer) trackImports(ctx context.Context, records []Record) (err error) {
	for i := 0; i < len(records) && err == nil; i++ {
		switch r := &records[i]; {
		case r.ImportEnds != "":
			_, err = w.tx.Exec(ctx, `DELETE FROM `+w.schema+`unfinished_imports WHERE id = $1`, r.ImportEnds)
		case r.ImportBegins != nil:
			_, err = w.tx.Exec(ctx, `
				INSERT INTO `+w.schema+`unfinished_imports AS i (id, began_at, period_start, period_end) VALUES ($1, $2, $3, $4)
				ON CONFLICT (id) DO UPDATE SET began_at = greatest(i.began_at, $2), period_start = least(i.period_start, $3), period_end = greatest(i.period_end, $4)`,
				r.ImportBegins.ID, r.StoredAt(), r.ImportBegins.From, r.ImportBegins.To)
		}
	}
	return err
}
