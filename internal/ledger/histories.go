package ledger

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/sandmeter/sandmeter/internal/events"
)

// SandboxHistory is what repricing needs to know of one sandbox.
type SandboxHistory struct {
	// Entries are those of all its readings, in order.
	Entries []Entry
	// Repricings are the adjustments that repricing has made to it.
	Repricings []Entry
	// Reported is the provider's latest figure for it, or 0.
	Reported events.Micros
}

// SandboxHistories passes each the whole history of each sandbox that has a
// selected reading. It holds one at a time, and reuses the slices.
func (snap *Snapshot) SandboxHistories(ctx context.Context, s Selection, each func(SandboxHistory) error) error {
	from, args := s.entries()
	return snap.histories(ctx, `SELECT provider, sandbox_id `+from+`AND kind <> 'adjustment'`, args, each)
}

// HistoriesOf is [Snapshot.SandboxHistories] for the sandboxes of some late true-ups.
func (snap *Snapshot) HistoriesOf(ctx context.Context, list []LateTrueUp, each func(SandboxHistory) error) error {
	var providers, ids []string
	for _, t := range list {
		providers, ids = append(providers, t.Provider), append(ids, t.SandboxID)
	}
	return snap.histories(ctx, `SELECT * FROM unnest(@providers::text[], @ids::text[])`, pgx.NamedArgs{"providers": providers, "ids": ids}, each)
}

func (snap *Snapshot) histories(ctx context.Context, sandboxes string, args pgx.NamedArgs, each func(SandboxHistory) error) error {
	var h SandboxHistory
	// Adjustments have no seq, so they come after their sandbox's readings.
	err := snap.stream(ctx, selectEntries+`, coalesce(reported_micros, 0)
		FROM (SELECT provider AS at, sandbox_id AS id, reported_micros FROM ledger.sandbox_totals WHERE (provider, sandbox_id) IN (`+sandboxes+`)) AS picked,
		LATERAL (SELECT `+statementColumns+` FROM ledger.entries
		         WHERE sandbox_id = id AND provider = at AND (kind <> 'adjustment' OR origin = 'reprice') OFFSET 0) AS entries
		ORDER BY at, id, entries.seq NULLS LAST, line`, args, func(row pgx.Rows) (err error) {
		var p Entry
		var reported events.Micros
		if err := row.Scan(append(p.fields(), &reported)...); err != nil {
			return fmt.Errorf("read an entry: %w", err)
		}
		if len(h.Entries) > 0 && (h.Entries[0].Provider != p.Provider || h.Entries[0].SandboxID != p.SandboxID) {
			err, h = each(h), SandboxHistory{Entries: h.Entries[:0], Repricings: h.Repricings[:0]}
		}
		if p.Kind == events.KindAdjustment {
			h.Repricings = append(h.Repricings, p)
		} else {
			h.Entries, h.Reported = append(h.Entries, p), reported
		}
		return err
	})
	if err != nil || len(h.Entries) == 0 {
		return err
	}
	return each(h)
}

// AdjustmentsByID passes each the entry of every adjustment that has one of the IDs.
func (snap *Snapshot) AdjustmentsByID(ctx context.Context, ids []string, each func(Entry) error) error {
	return snap.streamEntries(ctx, `FROM ledger.entries WHERE adjustment_id = ANY (@ids)`, pgx.NamedArgs{"ids": ids}, each)
}
