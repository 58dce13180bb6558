package finance

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/meter"
)

const repricingPrefix = "reprice-"

// repricingID is a cell's key and a count of its adjustments.
var repricingID = regexp.MustCompile(`^(` + repricingPrefix + `[0-9a-f]{32})-(\d{1,9})$`)

// ErrBehind means that a plan would undo earlier repricing of usage which the ledger may not hold yet.
var ErrBehind = errors.New("the ledger is behind, and has yet to settle an earlier repricing of these days; run this again once the settler has caught up")

// Repricing asks what a period's usage would have cost at other rates.
type Repricing struct {
	Period Period
	Rates  meter.Rates
	// Provider, if set, is the only provider repriced.
	Provider string
	Author   string
}

// history is the amounts of earlier repricing, by cell and by number.
type history map[string]map[int]events.Micros

// add keeps the first amount under an ID, as the ledger does.
func (h history) add(id string, amount events.Micros) {
	match := repricingID.FindStringSubmatch(id)
	if match == nil {
		return
	}
	key := match[1]
	n, _ := strconv.Atoi(match[2]) // The pattern allows only digits.
	if h[key] == nil {
		h[key] = map[int]events.Micros{}
	}
	if _, seen := h[key][n]; !seen {
		h[key][n] = amount
	}
}

// with gives a cell's amounts by number, and those in later under numbers that are still free.
func (h history) with(later history, key string) map[int]events.Micros {
	amounts := map[int]events.Micros{}
	maps.Copy(amounts, later[key])
	maps.Copy(amounts, h[key])
	return amounts
}

func nextID(key string, amounts map[int]events.Micros) string {
	last := 0
	for n := range amounts {
		last = max(last, n)
	}
	return key + "-" + strconv.Itoa(last+1)
}

// unsettled is the repricing that the stream has and the ledger has yet to settle.
type unsettled struct {
	history
	// withReadings means that readings are unsettled too, which it may answer for.
	withReadings bool
	// after is how far the stream was read.
	after uint64
}

// Plan works out the adjustments. It needs the stream to count those that have
// been posted and not yet settled; without one, the plan is good only for showing.
func (r Repricing) Plan(ctx context.Context, snapshot *ledger.Snapshot, stream *Stream) (*Plan, error) {
	pending, err := loadUnsettled(ctx, snapshot.State, stream)
	if err != nil {
		return nil, err
	}
	plan := &Plan{Period: r.Period, after: pending.after, lines: map[planKey]*planLine{}}
	unpriced := map[string]time.Time{}
	err = snapshot.SandboxHistories(ctx, r.Period.Select(ledger.BasisUsage), func(sandbox ledger.SandboxHistory) error {
		if r.Provider != "" && sandbox.Entries[0].Provider != r.Provider {
			return nil
		}
		for _, e := range sandbox.Entries {
			if !metered(e.Kind) || !r.Period.holds(e.Start) {
				continue
			}
			rate, inForce := r.Rates.At(e.Provider, e.Start)
			if plan.Entries++; !sized(e, rate) {
				plan.unsized++
			}
			if first, seen := unpriced[e.Provider]; !inForce && (!seen || e.Start.Before(first)) {
				unpriced[e.Provider] = e.Start
			}
		}
		return r.planSandbox(plan, sandbox, pending)
	})
	if err := cmp.Or(err, r.refuse(unpriced), plan.adjustments.seal()); err != nil {
		return nil, err
	}
	return plan, nil
}

// repricingOf gives the settled repricing of a sandbox.
func repricingOf(sandbox ledger.SandboxHistory) history {
	settled := history{}
	for _, p := range sandbox.Repricings {
		settled.add(p.AdjustmentID, p.Amount)
	}
	return settled
}

// sums gives what has been posted to each cell, here or later.
func (h history) sums(later history) func(key string) events.Micros {
	return func(key string) (sum events.Micros) {
		for _, amount := range h.with(later, key) {
			sum += amount
		}
		return sum
	}
}

func (r Repricing) planSandbox(plan *Plan, sandbox ledger.SandboxHistory, pending unsettled) error {
	settled := repricingOf(sandbox)
	a := events.Adjustment{Author: r.Author, ThroughSeq: sandbox.Entries[len(sandbox.Entries)-1].Seq}
	cells := repriceSandbox(sandbox.Entries, sandbox.Reported, r.Rates, r.Period, settled.sums(pending.history))
	for _, c := range cells {
		if c.target != c.posted {
			if pending.withReadings && pending.history[c.key] != nil {
				return ErrBehind
			}
			a.ID, a.Reason = nextID(c.key, settled.with(pending.history, c.key)), r.reason(c, cells)
		}
		if err := plan.add(c, a); err != nil {
			return err
		}
	}
	return nil
}

// reason records the rates. For a true-up they are those of the first day that is being repriced.
func (r Repricing) reason(c *cell, all []*cell) string {
	if metered(c.first.Kind) {
		return "Repricing of sandbox time on " + r.ratesOn(c.first)
	}
	reason := "Repricing, set against the provider's own figure on " + DayOf(c.first.Start).String()
	if i := slices.IndexFunc(all, func(c *cell) bool { return c.inRange }); i >= 0 {
		reason += ", for time from " + r.ratesOn(all[i].first)
	}
	return reason
}

// ratesOn names an entry's day and the rates of that day, as far as a reason has room.
func (r Repricing) ratesOn(e ledger.Entry) string {
	day := DayOf(e.Start)
	text := day.String()
	for at, more := day.Start, true; more && at.Before(day.End) && len(text) < events.MaxReasonBytes/2; at, more = r.Rates.NextChange(e.Provider, at) {
		if at.After(day.Start) {
			text += ", and from " + at.UTC().Format(time.TimeOnly)
		}
		rate, _ := r.Rates.At(e.Provider, at)
		text += fmt.Sprintf(" at %.100s USD a vCPU-hour and %.100s a GiB-hour", rate.VCPUHourUSD, rate.GiBHourUSD)
	}
	return text
}

func loadUnsettled(ctx context.Context, state ledger.State, stream *Stream) (unsettled, error) {
	if stream == nil {
		return unsettled{}, nil
	}
	if err := stream.refresh(ctx); err != nil {
		return unsettled{}, err
	}
	reader, err := stream.unsettled(ctx, state)
	if err != nil {
		return unsettled{}, err
	}
	found, messages := history{}, stream.countAfter(reader.after)
	err = reader.read(ctx, func(e events.Billable) error {
		if a := e.Adjustment; a != nil {
			found.add(a.ID, a.AmountMicros)
		}
		return nil
	})
	// If finance has more messages than were counted, the stream has grown since, and what else it gained is not known.
	return unsettled{history: found, withReadings: reader.messages != messages, after: reader.after}, err
}

// refuse names each provider's first usage that has no rate.
func (r Repricing) refuse(unpriced map[string]time.Time) error {
	var missing []string
	for _, provider := range slices.Sorted(maps.Keys(unpriced)) {
		text := fmt.Sprintf("no %s rate for usage on %s", printable(provider), unpriced[provider].UTC().Format(time.DateOnly))
		if rate, _ := r.Rates.At(provider, unpriced[provider]); rate.Provider != "" {
			text += " (its first is from " + rate.From.Format(time.RFC3339) + ")"
		}
		missing = append(missing, text)
	}
	if missing == nil {
		return nil
	}
	return fmt.Errorf("the rates file has %s. Add what is missing, or narrow the repricing with --from or --provider", strings.Join(missing, ", and "))
}
