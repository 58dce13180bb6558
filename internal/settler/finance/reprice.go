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

// repricingID is a cell's key and a count of its adjustments. Two runs that see
// the same history choose the same next ID, so only one of them can post it.
var repricingID = regexp.MustCompile(`^(` + repricingPrefix + `[0-9a-f]{32})-(\d{1,9})$`)

// ErrBehind means that a plan would undo earlier repricing of usage which the ledger may not hold yet.
var ErrBehind = errors.New("the ledger is behind, and has yet to settle an earlier repricing of these days; run this again once the settler has caught up")

// Repricing asks what a period's usage would have cost at other rates.
type Repricing struct {
	Period Period
	Rates  meter.Rates
	// Provider, if set, is the only provider repriced.
	Provider string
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
}

// Plan works out the adjustments. It needs the stream to count those that have
// been posted and not yet settled; without one, the plan is good only for showing.
func (r Repricing) Plan(ctx context.Context, books *ledger.Books, stream *Stream) (*Plan, error) {
	pending, err := loadUnsettled(ctx, books.Standing, stream)
	if err != nil {
		return nil, err
	}
	plan := &Plan{Period: r.Period, lines: map[planKey]*planLine{}}
	unpriced := map[string]time.Time{}
	err = books.SandboxHistories(ctx, r.Period.Select(ledger.BasisUsage), func(sandbox ledger.SandboxHistory) error {
		if r.Provider != "" && sandbox.Entries[0].Provider != r.Provider {
			return nil
		}
		for _, e := range sandbox.Entries {
			if !metered(e.Kind) || !r.Period.holds(e.Start) {
				continue
			}
			if plan.Entries++; !sized(e) {
				plan.unsized++
			}
			first, seen := unpriced[e.Provider]
			if _, inForce := r.Rates.At(e.Provider, e.Start); !inForce && (!seen || e.Start.Before(first)) {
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

func (r Repricing) planSandbox(plan *Plan, sandbox ledger.SandboxHistory, pending unsettled) error {
	settled := history{}
	for _, p := range sandbox.Repricings {
		settled.add(p.AdjustmentID, p.Amount)
	}
	posted := func(key string) (sum events.Micros) {
		for _, amount := range settled.with(pending.history, key) {
			sum += amount
		}
		return sum
	}
	for _, c := range repriceSandbox(sandbox.Entries, r.Rates, r.Period, posted) {
		if pending.withReadings && pending.history[c.key] != nil && c.target != c.posted {
			return ErrBehind
		}
		if err := plan.add(c, nextID(c.key, settled.with(pending.history, c.key))); err != nil {
			return err
		}
	}
	return nil
}

func loadUnsettled(ctx context.Context, standing ledger.Standing, stream *Stream) (unsettled, error) {
	if stream == nil {
		return unsettled{}, nil
	}
	settled, err := stream.settledTo(ctx, standing)
	if err != nil {
		return unsettled{}, err
	}
	found, readings := history{}, stream.countAfter(settled)
	_, err = stream.adjustments(ctx, events.AdjustmentSubject("*"), settled, func(a events.Adjustment) {
		readings--
		found.add(a.ID, a.AmountMicros)
	})
	// Below zero, the stream has grown since it was counted, and what else it gained is not known.
	return unsettled{found, readings != 0}, err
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
