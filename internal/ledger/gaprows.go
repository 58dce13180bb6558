package ledger

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandmeter/sandmeter/internal/events"
)

// sandboxesPerCheck is how many sandboxes' readings one query fetches.
const sandboxesPerCheck = 1000

// pendingGaps is what a transaction has yet to write to gap_rows. The result
// depends only on which readings there are, and not on their order.
type pendingGaps struct {
	// added are those of readings that followed their sandbox's tail.
	added map[sandboxKey][]Gap
	// recheck holds the sandboxes that had a reading out of order. Their gaps are found afresh.
	recheck map[sandboxKey]bool
}

func newPendingGaps() pendingGaps {
	return pendingGaps{added: map[sandboxKey][]Gap{}, recheck: map[sandboxKey]bool{}}
}

func (p *pendingGaps) addReading(key sandboxKey, t *tail, s Summary) {
	if !t.follows(s) {
		p.recheck[key] = true
	}
	if s.Seq > t.seq {
		if gaps := t.advance(p.added[key], s); gaps != nil {
			p.added[key] = gaps
		}
	} else if s.HasEntries {
		t.chargedUntil = max(t.chargedUntil, s.To)
	}
}

func (w *writer) writeGaps(ctx context.Context) error {
	maps.DeleteFunc(w.gaps.added, func(key sandboxKey, _ []Gap) bool { return w.gaps.recheck[key] })
	if err := w.insertGaps(ctx, w.gaps.added); err != nil {
		return err
	}
	for keys := range slices.Chunk(slices.Collect(maps.Keys(w.gaps.recheck)), sandboxesPerCheck) {
		if err := w.recheck(ctx, keys); err != nil {
			return err
		}
	}
	w.gaps = newPendingGaps()
	return nil
}

// recheck replaces the gaps of some sandboxes with those that all their readings show.
func (w *writer) recheck(ctx context.Context, sandboxes []sandboxKey) error {
	var keys keyColumns
	for _, key := range sandboxes {
		keys.add(eventKey{sandboxKey: key})
	}
	_, err := w.tx.Exec(ctx, `DELETE FROM `+w.schema+`gap_rows WHERE (sandbox_id, provider) IN (SELECT * FROM unnest($1::text[], $2::text[]))`,
		keys.names, keys.providers)
	if err != nil {
		return err
	}
	found := map[sandboxKey][]Gap{}
	var body []byte
	var key sandboxKey
	rows, _ := w.tx.Query(ctx, `
		SELECT k.name, k.provider, e.body FROM unnest($1::text[], $2::text[]) AS k (name, provider),
		LATERAL (SELECT body FROM `+w.schema+`settled_events WHERE name = k.name AND provider = k.provider ORDER BY seq OFFSET 0) e`,
		keys.names, keys.providers)
	var current sandboxKey
	var readings []Summary
	judge := func() {
		if gaps := FindGaps(readings); gaps != nil {
			found[current] = gaps
		}
		current, readings = key, readings[:0]
	}
	_, err = pgx.ForEachRow(rows, []any{&key.name, &key.provider, &body}, func() error {
		if key != current {
			judge()
		}
		// A damaged body counts as missing, until a replay mends it.
		if event, err := events.DecodeUsage(body); err == nil && event.Reading != nil {
			readings = append(readings, Summarize(event.Reading))
		}
		return nil
	})
	if err != nil {
		return err
	}
	judge()
	return w.insertGaps(ctx, found)
}

func (w *writer) insertGaps(ctx context.Context, found map[sandboxKey][]Gap) error {
	if len(found) == 0 {
		return nil
	}
	var keys keyColumns
	var kinds, problems []string
	var missing []int64
	var starts, ends []time.Time
	for key, gaps := range found {
		for _, g := range gaps {
			keys.add(eventKey{sandboxKey: key, seq: g.Seq})
			kinds, problems, missing = append(kinds, string(g.Kind)), append(problems, g.Problem), append(missing, g.Missing)
			starts, ends = append(starts, time.UnixMicro(g.From)), append(ends, time.UnixMicro(g.To))
		}
	}
	_, err := w.tx.Exec(ctx, `
		INSERT INTO `+w.schema+`gap_rows (sandbox_id, provider, seq, kind, missing, period_start, period_end, problem)
		SELECT * FROM unnest($1::text[], $2::text[], $3::bigint[], $4::text[], $5::bigint[], $6::timestamptz[], $7::timestamptz[], $8::text[])
		ON CONFLICT DO NOTHING`, keys.names, keys.providers, keys.seqs, kinds, missing, starts, ends, problems)
	return err
}
