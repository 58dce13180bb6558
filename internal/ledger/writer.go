package ledger

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandmeter/sandmeter/internal/events"
)

// The schemas that a writer can fill. A rebuild makes temporary tables under the live ones' names.
const (
	liveSchema    = "ledger."
	scratchSchema = "pg_temp."
)

// allowChanges lifts the append-only triggers until the transaction ends.
const allowChanges = `SET LOCAL sandmeter.rebuilding = on`

// maxTails bounds the sandboxes whose tail a writer remembers.
const maxTails = 100_000

// Outcome is what became of the records of one batch.
type Outcome struct {
	Settled  int
	Rejected []Rejection
	// repeats are the events that were already there.
	repeats keyColumns
}

// Repeats counts the records that were dropped because their event was already settled.
func (o Outcome) Repeats() int { return len(o.repeats.seqs) }

// Rejection is a record that went to ledger.rejected_events.
type Rejection struct {
	*Record
	Reason string
}

// writer turns records into rows. Settling and replay both use it, so they cannot disagree.
type writer struct {
	tx     pgx.Tx
	schema string
	// tails is where each sandbox met lately leaves off. A reading beyond that needs no lookup.
	tails      map[sandboxKey]*tail
	sums       pendingSums
	gaps       pendingGaps
	statements pendingStatements

	// entries are those of the batch in hand.
	entries []entryRow
}

func newWriter(tx pgx.Tx, schema string) writer {
	return writer{
		tx: tx, schema: schema, tails: map[sandboxKey]*tail{},
		sums: newPendingSums(), gaps: newPendingGaps(), statements: pendingStatements{months: map[string]bool{}},
	}
}

// booking is the event that holds a key.
type booking struct {
	key  eventKey
	body []byte
	// event is empty for one that was read from the database, until a repeat proves it.
	event events.Billable
	at    time.Time
	// storedAt is the booked_at that the database has, if it has the event.
	storedAt time.Time
	// replaced is the copy that held the key before an import's earlier one.
	replaced events.Billable
}

// Add settles a batch of records, which must be in stream order.
func (w *writer) Add(ctx context.Context, records []Record) (Outcome, error) {
	held, err := w.findSettled(ctx, records)
	if err != nil {
		return Outcome{}, fmt.Errorf("look for repeats: %w", err)
	}
	fresh, outcome := classify(records, held)
	outcome.Settled = len(fresh)
	if err := w.insert(ctx, fresh); err != nil {
		return Outcome{}, err
	}
	if err := w.rebook(ctx, held); err != nil {
		return Outcome{}, fmt.Errorf("restore imported booking times: %w", err)
	}
	if err := w.reject(ctx, outcome.Rejected); err != nil {
		return Outcome{}, fmt.Errorf("store rejected events: %w", err)
	}
	if err := w.trackImports(ctx, records); err != nil {
		return Outcome{}, fmt.Errorf("note an import: %w", err)
	}
	if len(w.tails) > maxTails {
		clear(w.tails) // They are read again from the sums, which are therefore written now.
		return outcome, w.flush(ctx)
	}
	if len(w.sums.sandboxes)+len(w.sums.entrySums) > maxPendingSums {
		return outcome, w.flush(ctx)
	}
	return outcome, nil
}

// classify decides each record's fate, given the events that hold keys so far, and adds new ones to held.
func classify(records []Record, held map[eventKey]*booking) (fresh []*booking, outcome Outcome) {
	for i := range records {
		r := &records[i]
		if r.Problem != nil {
			outcome.Rejected = append(outcome.Rejected, Rejection{r, r.Problem.Error()})
			continue
		}
		if r.Inert {
			continue
		}
		key := keyOf(r.Event)
		first, taken := held[key]
		switch {
		case !taken:
			held[key] = &booking{key: key, body: r.Body, event: r.Event, at: r.BookedAt()}
			fresh = append(fresh, held[key])
		case first.matches(r):
			outcome.repeats.add(key)
			if !r.FirstBooked.IsZero() && r.BookedAt().Before(first.at) {
				first.replaced = cmp.Or(first.replaced, first.event)
				first.at, first.body, first.event = r.BookedAt(), r.Body, r.Event
			}
		default:
			outcome.Rejected = append(outcome.Rejected, Rejection{r, fmt.Sprintf("conflict: %s is already settled with a different body", key)})
		}
	}
	return fresh, outcome
}

func (b *booking) matches(r *Record) bool {
	if bytes.Equal(b.body, r.Body) {
		b.event = r.Event
		return true
	}
	event, err := events.DecodeUsage(b.body)
	if err != nil {
		return false
	}
	b.event = event
	return event.Digest() == r.Event.Digest()
}

// findSettled fetches the events that already hold any of the records' keys.
func (w *writer) findSettled(ctx context.Context, records []Record) (map[eventKey]*booking, error) {
	if err := w.loadTails(ctx, records); err != nil {
		return nil, err
	}
	var maybeSettled keyColumns
	for i := range records {
		if !records[i].settles() {
			continue
		}
		key := keyOf(records[i].Event)
		if t := w.tails[key.sandboxKey]; t == nil || key.seq <= t.seq {
			maybeSettled.add(key)
		}
	}
	held := make(map[eventKey]*booking, len(records))
	if len(maybeSettled.seqs) == 0 {
		return held, nil
	}
	// LIMIT keeps the planner to one index probe per key, however stale its statistics.
	rows, _ := w.tx.Query(ctx, `
		SELECT k.name, k.provider, k.seq, e.booked_at, e.body
		FROM unnest($1::text[], $2::text[], $3::bigint[]) AS k (name, provider, seq),
		LATERAL (SELECT * FROM `+w.schema+`settled_events WHERE (name, provider, seq) = (k.name, k.provider, k.seq) LIMIT 1) e`,
		maybeSettled.names, maybeSettled.providers, maybeSettled.seqs)
	var b booking
	_, err := pgx.ForEachRow(rows, []any{&b.key.name, &b.key.provider, &b.key.seq, &b.at, &b.body}, func() error {
		held[b.key] = &booking{key: b.key, body: b.body, at: b.at, storedAt: b.at}
		return nil
	})
	return held, err
}

// loadTails takes each last seq from the events' own index, so that a damaged sum cannot hold up settling.
func (w *writer) loadTails(ctx context.Context, records []Record) error {
	var unknown keyColumns
	for i := range records {
		if !records[i].settles() || records[i].Event.Reading == nil {
			continue
		}
		if key := keyOf(records[i].Event); w.tails[key.sandboxKey] == nil {
			w.tails[key.sandboxKey] = &tail{}
			unknown.add(key)
		}
	}
	if len(unknown.seqs) == 0 {
		return nil
	}
	rows, _ := w.tx.Query(ctx, `
		SELECT k.name, k.provider, e.seq, coalesce(s.last_seq = e.seq, false),
		       coalesce(s.stated_ms, 0), coalesce(s.stated_micros, 0), coalesce(s.charged_until, 'epoch')
		FROM unnest($1::text[], $2::text[]) AS k (name, provider),
		LATERAL (SELECT seq FROM `+w.schema+`settled_events WHERE name = k.name AND provider = k.provider ORDER BY seq DESC LIMIT 1) e
		LEFT JOIN LATERAL (SELECT * FROM `+w.schema+`sandbox_sums WHERE sandbox_id = k.name AND provider = k.provider LIMIT 1) s ON true`,
		unknown.names, unknown.providers)
	var key sandboxKey
	var t tail
	var sound bool
	var until time.Time
	_, err := pgx.ForEachRow(rows, []any{&key.name, &key.provider, &t.seq, &sound, &t.totals.MS, &t.totals.Micros, &until}, func() error {
		t.chargedUntil = until.UnixMicro()
		*w.tails[key] = t
		if !sound {
			w.gaps.recheck[key] = true
		}
		return nil
	})
	return err
}

func (w *writer) insert(ctx context.Context, fresh []*booking) error {
	if len(fresh) == 0 {
		return nil
	}
	// In index order, neighbours share pages.
	slices.SortFunc(fresh, func(a, b *booking) int {
		return cmp.Or(strings.Compare(a.key.name, b.key.name), cmp.Compare(a.key.seq, b.key.seq))
	})
	// The entries are worked out while Postgres takes the events.
	var entries sync.WaitGroup
	entries.Go(func() { w.prepareEntries(fresh) })
	err := w.copyRows(ctx, "settled_events", eventColumns, len(fresh), func(i int, values []any) []any { return fresh[i].appendValues(values) })
	entries.Wait()
	if err != nil {
		return err
	}
	err = w.copyRows(ctx, "entry_rows", entryColumns, len(w.entries), func(i int, values []any) []any { return w.entries[i].appendValues(values) })
	if err != nil {
		return err
	}
	return w.insertAcceptances(ctx, fresh)
}

func (w *writer) prepareEntries(fresh []*booking) {
	w.entries = slices.Grow(w.entries[:0], len(fresh))
	for _, b := range fresh {
		first := len(w.entries)
		w.entries = appendEntries(w.entries, b.event, b.at)
		for i := first; i < len(w.entries); i++ {
			w.sums.addEntry(&w.entries[i], 1)
			w.statements.noteBooking(b.at)
		}
		switch key := b.key.sandboxKey; {
		case b.event.Reading != nil:
			summary := Summarize(b.event.Reading)
			w.gaps.addReading(key, w.tails[key], summary)
			w.sums.addReading(key, b.event.Reading, summary)
		case b.event.Adjustment != nil:
			w.sums.addAdjustment(b.event.Adjustment)
		case b.event.Close != nil:
			w.statements.months[b.event.Close.Month] = true
		}
	}
}

func (w *writer) reject(ctx context.Context, rejected []Rejection) error {
	if len(rejected) == 0 {
		return nil
	}
	var batch pgx.Batch
	for _, r := range rejected {
		at := cmp.Or(r.Staged, r.Position)
		// A message is met again when a restored stream is read from its start.
		batch.Queue(`INSERT INTO `+w.schema+`rejections (stream_seq, stored_at, subject, reason, payload)
			VALUES ($1, $2, $3, $4, coalesce($5, ''::bytea)) ON CONFLICT DO NOTHING`,
			at.Seq, at.StoredAt(), storable(r.Subject), storable(r.Reason), r.Body)
	}
	return w.tx.SendBatch(ctx, &batch).Close()
}

// storable replaces what a text column cannot hold.
func storable(s string) string {
	return strings.ReplaceAll(strings.ToValidUTF8(s, "\ufffd"), "\x00", "\ufffd")
}

// flush writes the sums and gaps that have built up.
func (w *writer) flush(ctx context.Context) error {
	if err := w.sums.write(ctx, w.tx, w.schema); err != nil {
		return fmt.Errorf("update the ledger's totals: %w", err)
	}
	if err := w.writeGaps(ctx); err != nil {
		return fmt.Errorf("update the ledger's gaps: %w", err)
	}
	return nil
}

// finish writes all that is pending. It comes before a commit or a comparison.
func (w *writer) finish(ctx context.Context) error {
	if err := w.flush(ctx); err != nil {
		return err
	}
	if err := w.writeStatements(ctx); err != nil {
		return fmt.Errorf("update the ledger's statements: %w", err)
	}
	return nil
}
