package ledger

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"math/big"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype/zeronull"

	"github.com/sandmeter/sandmeter/internal/events"
)

// These bound the memory of a transaction, however many events it takes.
const (
	maxPendingSums   = 40_000
	sumsPerStatement = 4_000
)

// pendingSums is what a transaction has yet to add to sandbox_sums and
// entry_sums. Updating a row costs several times what copying one does, so each
// is updated once for many events. The result depends on no order or batching.
type pendingSums struct {
	sandboxes  map[sandboxKey]*sandboxSum
	entrySums  map[sumKey]*sum
	repricings map[sandboxKey]*repricingSum
}

func newPendingSums() pendingSums {
	return pendingSums{sandboxes: map[sandboxKey]*sandboxSum{}, entrySums: map[sumKey]*sum{}, repricings: map[sandboxKey]*repricingSum{}}
}

type sum struct {
	count             int64
	runningMS, micros total
}

// total is a sum that cannot overflow.
type total struct {
	small int64
	spill *big.Int
}

func (t *total) add(v int64) {
	if next := t.small + v; (next > t.small) == (v > 0) {
		t.small = next
		return
	}
	t.spill, t.small = t.big(), v
}

func (t total) big() *big.Int {
	n := big.NewInt(t.small)
	if t.spill != nil {
		n.Add(n, t.spill)
	}
	return n
}

func (t total) String() string {
	if t.spill == nil {
		return strconv.FormatInt(t.small, 10)
	}
	return t.big().String()
}

type sandboxSum struct {
	sum
	chain int64

	lastSeq, statedMS, statedMicros int64
	user                            string
	state                           events.State

	reportedSeq, reportedMicros int64

	trueUpSeq int64
	// chargedUntil is zero while no reading has entries.
	chargedUntil time.Time
}

type repricingSum struct {
	micros     total
	throughSeq int64
}

func (p *pendingSums) addAdjustment(a *events.Adjustment) {
	if a.Origin != events.OriginReprice || a.Provider == "" || a.SandboxID == "" {
		return
	}
	key := sandboxKey{name: a.SandboxID, provider: a.Provider}
	s := cmp.Or(p.repricings[key], &repricingSum{})
	s.micros.add(int64(a.AmountMicros))
	s.throughSeq = max(s.throughSeq, a.ThroughSeq)
	p.repricings[key] = s
}

// addEntry counts a row in, or with a sign of -1 out.
func (p *pendingSums) addEntry(e *entryRow, sign int64) {
	s := p.entrySums[e.sumKey]
	if s == nil {
		s = new(sum)
		p.entrySums[e.sumKey] = s
	}
	s.count += sign
	s.runningMS.add(sign * e.runningMS)
	s.micros.add(sign * e.micros)
}

func (p *pendingSums) addReading(key sandboxKey, r *events.Reading, summary Summary) {
	s := p.sandboxes[key]
	if s == nil {
		s = new(sandboxSum)
		p.sandboxes[key] = s
	}
	s.count++
	for _, e := range r.Entries {
		s.runningMS.add(e.RunningMS)
		s.micros.add(int64(e.AmountMicros))
		if e.Kind == events.KindTrueUp {
			s.trueUpSeq = max(s.trueUpSeq, r.Seq)
		}
	}
	if summary.HasEntries && r.To.After(s.chargedUntil) {
		s.chargedUntil = r.To
	}
	s.chain ^= link(r.Seq-1, summary.Before.MS, summary.Before.Micros) ^ link(r.Seq, r.TotalRunningMS, int64(r.TotalMicros))
	if r.Seq > s.lastSeq {
		s.lastSeq, s.statedMS, s.statedMicros, s.user, s.state = r.Seq, r.TotalRunningMS, int64(r.TotalMicros), r.UserID, r.State
	}
	if r.ReportedMicros != nil && r.Seq > s.reportedSeq {
		s.reportedSeq, s.reportedMicros = r.Seq, int64(*r.ReportedMicros)
	}
}

// link hashes a sandbox's totals after a reading, and is 0 for the empty totals
// before the first. It is stored, so it must never change.
func link(seq, runningMS, micros int64) int64 {
	var h uint64
	for _, v := range [...]int64{seq, runningMS, micros} {
		h = (h ^ uint64(v)) * 0x9e3779b97f4a7c15
		h ^= h >> 32
	}
	return int64(h)
}

// id is stored, so it must never change.
func (g *sumKey) id() [16]byte {
	data := make([]byte, 0, 256)
	for _, n := range [...]int32{g.bookedMonth, g.day, g.vcpus, g.memoryMB} {
		data = binary.BigEndian.AppendUint32(data, uint32(n))
	}
	for _, s := range [...]string{g.user, g.provider, g.sandbox, g.sessionID, string(g.kind), g.labels} {
		data = append(append(data, s...), 0)
	}
	digest := sha256.Sum256(data)
	return [16]byte(digest[:16])
}

// write goes in index order, so that neighbours share pages.
func (p *pendingSums) write(ctx context.Context, tx pgx.Tx, schema string) error {
	byName := slices.SortedFunc(maps.Keys(p.sandboxes), func(a, b sandboxKey) int { return strings.Compare(a.name, b.name) })
	for keys := range slices.Chunk(byName, sumsPerStatement) {
		if err := p.writeSandboxes(ctx, tx, schema, keys); err != nil {
			return err
		}
	}
	byUser := slices.AppendSeq(make([]sumKey, 0, len(p.entrySums)), maps.Keys(p.entrySums))
	slices.SortFunc(byUser, func(a, b sumKey) int { return strings.Compare(a.user, b.user) })
	for entrySums := range slices.Chunk(byUser, sumsPerStatement) {
		if err := p.writeEntrySums(ctx, tx, schema, entrySums); err != nil {
			return err
		}
	}
	err := p.writeRepricings(ctx, tx, schema)
	clear(p.sandboxes)
	clear(p.entrySums)
	clear(p.repricings)
	return err
}

func (p *pendingSums) writeRepricings(ctx context.Context, tx pgx.Tx, schema string) error {
	if len(p.repricings) == 0 {
		return nil
	}
	var keys keyColumns
	var micros []string
	for key, s := range p.repricings {
		keys.add(eventKey{sandboxKey: key, seq: s.throughSeq})
		micros = append(micros, s.micros.String())
	}
	_, err := tx.Exec(ctx, `
		INSERT INTO `+schema+`repricing_sums AS s (sandbox_id, provider, through_seq, amount_micros)
		SELECT * FROM unnest($1::text[], $2::text[], $3::bigint[], $4::text[]::numeric[])
		ON CONFLICT (sandbox_id, provider) DO UPDATE SET
			through_seq = greatest(s.through_seq, excluded.through_seq), amount_micros = s.amount_micros + excluded.amount_micros`,
		keys.names, keys.providers, keys.seqs, micros)
	return err
}

func (p *pendingSums) writeSandboxes(ctx context.Context, tx pgx.Tx, schema string, keys []sandboxKey) error {
	var (
		names, providers, ms, micros, users, states                                     []string
		counts, lastSeqs, statedMS, statedMicros, links, chains, reportedSeqs, reported []int64
		trueUpSeqs                                                                      []int64
		chargedUntil                                                                    []zeronull.Timestamptz
	)
	for _, key := range keys {
		s := p.sandboxes[key]
		names, providers = append(names, key.name), append(providers, key.provider)
		counts, ms, micros = append(counts, s.count), append(ms, s.runningMS.String()), append(micros, s.micros.String())
		lastSeqs, users, states = append(lastSeqs, s.lastSeq), append(users, s.user), append(states, string(s.state))
		statedMS, statedMicros = append(statedMS, s.statedMS), append(statedMicros, s.statedMicros)
		links, chains = append(links, link(s.lastSeq, s.statedMS, s.statedMicros)), append(chains, s.chain)
		reportedSeqs, reported = append(reportedSeqs, s.reportedSeq), append(reported, s.reportedMicros)
		trueUpSeqs, chargedUntil = append(trueUpSeqs, s.trueUpSeq), append(chargedUntil, zeronull.Timestamptz(s.chargedUntil))
	}
	_, err := tx.Exec(ctx, `
		INSERT INTO `+schema+`sandbox_sums AS s (sandbox_id, provider, readings, running_ms, amount_micros,
			last_seq, user_id, state, stated_ms, stated_micros, last_link, chain, reported_seq, reported_micros, true_up_seq, charged_until)
		SELECT name, provider, readings, ms::numeric, micros::numeric,
			last_seq, user_id, state, stated_ms, stated_micros, link, chain, reported_seq, CASE WHEN reported_seq > 0 THEN reported END,
			true_up_seq, charged_until
		FROM unnest($1::text[], $2::text[], $3::bigint[], $4::text[], $5::text[], $6::bigint[], $7::text[], $8::text[],
			$9::bigint[], $10::bigint[], $11::bigint[], $12::bigint[], $13::bigint[], $14::bigint[], $15::bigint[], $16::timestamptz[])
			AS n (name, provider, readings, ms, micros, last_seq, user_id, state, stated_ms, stated_micros, link, chain, reported_seq, reported,
				true_up_seq, charged_until)
		ON CONFLICT (sandbox_id, provider) DO UPDATE SET
			readings        = s.readings + excluded.readings,
			running_ms      = s.running_ms + excluded.running_ms,
			amount_micros   = s.amount_micros + excluded.amount_micros,
			chain           = s.chain # excluded.chain,
			last_seq        = greatest(s.last_seq, excluded.last_seq),
			user_id         = CASE WHEN excluded.last_seq > s.last_seq THEN excluded.user_id ELSE s.user_id END,
			state           = CASE WHEN excluded.last_seq > s.last_seq THEN excluded.state ELSE s.state END,
			stated_ms       = CASE WHEN excluded.last_seq > s.last_seq THEN excluded.stated_ms ELSE s.stated_ms END,
			stated_micros   = CASE WHEN excluded.last_seq > s.last_seq THEN excluded.stated_micros ELSE s.stated_micros END,
			last_link       = CASE WHEN excluded.last_seq > s.last_seq THEN excluded.last_link ELSE s.last_link END,
			true_up_seq     = greatest(s.true_up_seq, excluded.true_up_seq),
			charged_until   = greatest(s.charged_until, excluded.charged_until),
			reported_seq    = greatest(s.reported_seq, excluded.reported_seq),
			reported_micros = CASE WHEN excluded.reported_seq > s.reported_seq THEN excluded.reported_micros ELSE s.reported_micros END`,
		names, providers, counts, ms, micros, lastSeqs, users, states, statedMS, statedMicros, links, chains, reportedSeqs, reported, trueUpSeqs, chargedUntil)
	return err
}

func (p *pendingSums) writeEntrySums(ctx context.Context, tx pgx.Tx, schema string, entrySums []sumKey) error {
	var (
		ids                                                              [][16]byte
		months, days, vcpus, memory                                      []int32
		users, providers, sandboxes, sessions, kinds, labels, ms, micros []string
		counts                                                           []int64
		shrunkUsers                                                      []string
	)
	for _, g := range entrySums {
		s := p.entrySums[g]
		ids, months, days = append(ids, g.id()), append(months, g.bookedMonth), append(days, g.day)
		vcpus, memory = append(vcpus, g.vcpus), append(memory, g.memoryMB)
		users, providers, sandboxes = append(users, g.user), append(providers, g.provider), append(sandboxes, g.sandbox)
		sessions, kinds, labels = append(sessions, g.sessionID), append(kinds, string(g.kind)), append(labels, g.labels)
		counts, ms, micros = append(counts, s.count), append(ms, s.runningMS.String()), append(micros, s.micros.String())
		if s.count <= 0 {
			shrunkUsers = append(shrunkUsers, g.user)
		}
	}
	_, err := tx.Exec(ctx, `
		INSERT INTO `+schema+`entry_sums AS s (grain, booked_month, day, vcpus, memory_mb,
			user_id, provider, sandbox_id, session_id, kind, labels, entries, running_ms, amount_micros)
		SELECT grain, date '1970-01-01' + month, date '1970-01-01' + day, vcpus, memory_mb,
			user_id, nullif(provider, ''), nullif(sandbox, ''), nullif(session, ''), kind, labels::jsonb, entries, ms::numeric, micros::numeric
		FROM unnest($1::uuid[], $2::int[], $3::int[], $4::int[], $5::int[], $6::text[], $7::text[], $8::text[],
			$9::text[], $10::text[], $11::text[], $12::bigint[], $13::text[], $14::text[])
			AS n (grain, month, day, vcpus, memory_mb, user_id, provider, sandbox, session, kind, labels, entries, ms, micros)
		ON CONFLICT (user_id, booked_month, grain) DO UPDATE SET
			entries       = s.entries + excluded.entries,
			running_ms    = s.running_ms + excluded.running_ms,
			amount_micros = s.amount_micros + excluded.amount_micros`,
		ids, months, days, vcpus, memory, users, providers, sandboxes, sessions, kinds, labels, counts, ms, micros)
	if err == nil && len(shrunkUsers) > 0 {
		_, err = tx.Exec(ctx, `DELETE FROM `+schema+`entry_sums WHERE user_id = ANY ($1) AND entries = 0`, shrunkUsers)
	}
	return err
}
