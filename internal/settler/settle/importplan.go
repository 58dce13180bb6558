package settle

import (
	"cmp"
	"hash/maphash"
	"math"
	"math/big"
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
)

const (
	// Events are compared in so many partitions, of which one is in memory at a time.
	partitions = 256
	// A partition's newest factsPerChunk wait in memory too.
	factsPerChunk = 48
	// namedGaps is how many gaps an import describes.
	namedGaps = 100
	// unbooked is the booking of a line that has none. Any copy in the stream will do for it.
	unbooked = math.MaxInt64
)

// fact is what an import needs to know of one event, in the archive or the stream.
type fact struct {
	Key events.Key
	// Fingerprint is as much of the event's digest as tells it from all others.
	Fingerprint string
	// Ordinal counts the archive's events from 1. It is 0 for one in the stream.
	Ordinal, Line int
	// Booked, From and To are in Unix microseconds.
	Booked, From, To int64
	Entries          int
	Amount           events.Micros
	// Reading is zero for any other event.
	Reading ledger.Summary
}

// MonthChange is what an import did to the entries of a month that has ended.
type MonthChange struct {
	// Month is such as 2026-11.
	Month string
	// Entries and Amount are net: an import can also move an entry out of a month.
	Entries int
	Amount  events.Micros
	// Closed means that the stream had a close of this month or a later one, so the next statement takes the change.
	Closed bool
}

// ImportedGap is a gap that one of an archive's readings shows.
type ImportedGap struct {
	Line int
	// Sandbox is such as e2b:iabc123.
	Sandbox, Problem string
}

// importPlan holds an archive against the stream. All of a sandbox's events share a partition.
type importPlan struct {
	seed  maphash.Seed
	facts [partitions]spill[fact]

	// wanted has a bit for each ordinal that is to be published, and count says how many.
	wanted big.Int
	count  int
	// from and to span their periods and bookings, in Unix microseconds.
	from, to int64
	months   map[string]MonthChange
	rivals   int
	gaps     []ImportedGap
	gapCount int
}

func newImportPlan(s *scratch) *importPlan {
	p := &importPlan{seed: maphash.MakeSeed(), months: map[string]MonthChange{}, from: math.MaxInt64}
	for i := range p.facts {
		p.facts[i] = spill[fact]{scratch: s, limit: factsPerChunk}
	}
	return p
}

func (p *importPlan) add(f fact) error {
	return p.facts[maphash.String(p.seed, f.Key.Name)%partitions].add(f, 1)
}

// decide must follow the last add.
func (p *importPlan) decide() error {
	var facts []fact
	for i := range p.facts {
		facts = facts[:0]
		err := p.facts[i].each(func(some []fact) error {
			facts = append(facts, some...)
			return nil
		})
		if err != nil {
			return err
		}
		// Under each key, this is the order in which the ledger will have met them.
		slices.SortStableFunc(facts, func(a, b fact) int {
			return cmp.Or(cmp.Compare(a.Key.Name, b.Key.Name), cmp.Compare(a.Key.Provider, b.Key.Provider), cmp.Compare(a.Key.Seq, b.Key.Seq), cmp.Compare(a.Ordinal, b.Ordinal))
		})
		eachRun(facts, func(f fact) events.Key { return events.Key{Provider: f.Key.Provider, Name: f.Key.Name} }, p.decideSandbox)
	}
	return nil
}

// eachRun passes fn each run of facts that have the same key.
func eachRun(facts []fact, key func(fact) events.Key, fn func([]fact)) {
	for len(facts) > 0 {
		n := 1
		for n < len(facts) && key(facts[n]) == key(facts[0]) {
			n++
		}
		fn(facts[:n])
		facts = facts[n:]
	}
}

// decideSandbox takes the facts of one sandbox, adjustment, close or acceptance.
func (p *importPlan) decideSandbox(facts []fact) {
	var readings []ledger.Summary
	lines := map[int64]int{}
	eachRun(facts, func(f fact) events.Key { return f.Key }, func(copies []fact) {
		if line := p.decideKey(copies); copies[0].Reading.Seq > 0 {
			readings, lines[copies[0].Key.Seq] = append(readings, copies[0].Reading), line
		}
	})
	for _, gap := range ledger.FindGaps(readings) {
		// An imported reading can also be what the next one disagrees with.
		if line := cmp.Or(lines[gap.Seq], lines[gap.Seq-1]); line > 0 {
			p.addGap(ImportedGap{Line: line, Sandbox: events.Identity(facts[0].Key.Provider, facts[0].Key.Name), Problem: gap.Problem})
		}
	}
}

// addGap keeps those that come first in the archive.
func (p *importPlan) addGap(gap ImportedGap) {
	at, _ := slices.BinarySearchFunc(p.gaps, gap.Line+1, func(g ImportedGap, line int) int { return cmp.Compare(g.Line, line) })
	p.gaps = slices.Insert(p.gaps, at, gap)
	p.gaps, p.gapCount = p.gaps[:min(len(p.gaps), namedGaps)], p.gapCount+1
}

// decideKey takes the events under one key, of which the ledger settles the first. It gives the archive's line that has that one, or 0.
func (p *importPlan) decideKey(copies []fact) (line int) {
	first := copies[0]
	booked := map[string]int64{}
	for _, f := range copies {
		settled := f.Fingerprint == first.Fingerprint
		if settled && line == 0 {
			line = f.Line
		}
		// A copy that the stream books later does not count: ours is what restores booked_at.
		before, present := booked[f.Fingerprint]
		if present && before <= f.Booked {
			continue
		}
		if booked[f.Fingerprint] = f.Booked; f.Ordinal == 0 {
			continue
		}
		p.want(f)
		if settled {
			p.change(f, f.Booked, 1)
		}
		if settled && present {
			p.change(f, before, -1)
		}
	}
	if line == 0 && copies[len(copies)-1].Ordinal > 0 {
		p.rivals++
	}
	return line
}

func (p *importPlan) want(f fact) {
	p.wanted.SetBit(&p.wanted, f.Ordinal, 1)
	p.count, p.from, p.to = p.count+1, min(p.from, f.From), max(p.to, f.To)
	if f.Booked != unbooked {
		p.from, p.to = min(p.from, f.Booked), max(p.to, f.Booked)
	}
}

// change counts an event into the month of a booking, or with a sign of -1 out. Without a booking, it is the month that it is for.
func (p *importPlan) change(f fact, booked int64, sign int) {
	if booked == unbooked {
		booked = f.From
	}
	month := time.UnixMicro(booked).UTC().Format(events.MonthLayout)
	c := p.months[month]
	p.months[month] = MonthChange{Month: month, Entries: c.Entries + sign*f.Entries, Amount: c.Amount + events.Micros(sign)*f.Amount}
}

// pastMonths lists the changes to months before the present one, in order.
func (p *importPlan) pastMonths(now time.Time, closedThrough string) (changes []MonthChange) {
	for month, c := range p.months {
		if c.Closed = month <= closedThrough; month < now.UTC().Format(events.MonthLayout) && (c.Entries != 0 || c.Amount != 0) {
			changes = append(changes, c)
		}
	}
	slices.SortFunc(changes, func(a, b MonthChange) int { return cmp.Compare(a.Month, b.Month) })
	return changes
}
