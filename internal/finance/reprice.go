package finance

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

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

// postingWidth is how many adjustments are in flight at once.
const postingWidth = 16

// Repricing asks what a period's usage would have cost at other rates.
type Repricing struct {
	Period Period
	Rates  meter.Rates
	// Provider, if set, is the only provider repriced.
	Provider string
}

// Plan is the adjustments that bring the ledger to a repricing.
type Plan struct {
	Period      Period
	Adjustments []events.Adjustment
	// Entries is how many entries of the period were looked at.
	Entries int64
	lines   map[planKey]*planLine
}

type planKey struct{ user, provider string }

// planLine is one user's usage at one provider.
type planLine struct {
	// charged includes earlier repricing.
	charged, rates, trueUps events.Micros
	changed                 bool
}

// history is the amounts of earlier repricing, by cell and by number.
type history map[string]map[int]events.Micros

// add keeps the first amount under an ID, as the ledger does, and gives the ID's cell.
func (h history) add(id string, amount events.Micros) (key string) {
	match := repricingID.FindStringSubmatch(id)
	if match == nil {
		return ""
	}
	key = match[1]
	n, _ := strconv.Atoi(match[2]) // The pattern allows only digits.
	if h[key] == nil {
		h[key] = map[int]events.Micros{}
	}
	if _, seen := h[key][n]; !seen {
		h[key][n] = amount
	}
	return key
}

func (h history) posted(key string) (sum events.Micros) {
	for _, amount := range h[key] {
		sum += amount
	}
	return sum
}

func (h history) nextID(key string) string {
	last := 0
	for n := range h[key] {
		last = max(last, n)
	}
	return key + "-" + strconv.Itoa(last+1)
}

// Plan works out the adjustments. It needs the stream to count those that have
// been posted and not yet settled; without one, the plan is good only for showing.
func (r Repricing) Plan(ctx context.Context, books *ledger.Books, stream *Stream) (*Plan, error) {
	selection := r.Period.Select(ledger.BasisUsage)
	earlier, ahead, err := loadHistory(ctx, books, stream, selection)
	if err != nil {
		return nil, err
	}
	plan := &Plan{Period: r.Period, lines: map[planKey]*planLine{}}
	unpriced := map[string]time.Time{}
	err = books.SandboxHistories(ctx, selection, func(entries []ledger.Posting) error {
		if r.Provider != "" && entries[0].Provider != r.Provider {
			return nil
		}
		for _, e := range entries {
			if !metered(e.Kind) || !r.Period.holds(e.Start) {
				continue
			}
			plan.Entries++
			first, seen := unpriced[e.Provider]
			if _, inForce := r.Rates.At(e.Provider, e.Start); !inForce && (!seen || e.Start.Before(first)) {
				unpriced[e.Provider] = e.Start
			}
		}
		for _, c := range repriceSandbox(entries, r.Rates, r.Period, earlier.posted) {
			if ahead[c.key] && c.target != c.posted {
				return ErrBehind
			}
			plan.add(c, earlier.nextID(c.key))
		}
		return nil
	})
	if err := cmp.Or(err, r.refuse(unpriced)); err != nil {
		return nil, err
	}
	return plan, nil
}

// loadHistory also gives the cells whose history is ahead of the ledger, in that
// it may answer for readings which the ledger has yet to settle.
func loadHistory(ctx context.Context, books *ledger.Books, stream *Stream, selection ledger.Selection) (earlier history, ahead map[string]bool, err error) {
	earlier, ahead = history{}, map[string]bool{}
	err = books.Repricings(ctx, selection, func(p ledger.Posting) error {
		earlier.add(p.AdjustmentID, p.Amount)
		return nil
	})
	if err != nil || stream == nil {
		return earlier, nil, err
	}
	settled, err := stream.settledTo(ctx, books.Standing)
	if err != nil {
		return nil, nil, err
	}
	unsettledReadings := stream.countAfter(settled)
	_, err = stream.adjustments(ctx, events.AdjustmentSubject("*"), settled, func(a events.Adjustment) {
		unsettledReadings--
		ahead[earlier.add(a.ID, a.AmountMicros)] = true
	})
	if unsettledReadings <= 0 {
		ahead = nil
	}
	return earlier, ahead, err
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

func (p *Plan) add(c *cell, id string) {
	e, change := c.first, c.target-c.posted
	if change == 0 && !p.Period.holds(e.Start) {
		return
	}
	key := planKey{e.UserID, e.Provider}
	line := cmp.Or(p.lines[key], &planLine{})
	p.lines[key] = line
	if p.Period.holds(e.Start) {
		line.charged += c.billed + c.posted
	}
	if change == 0 {
		return
	}
	// The reason names no rate or range, so that runs which agree on an amount post the same event.
	day, reason := DayOf(e.Start), "Repricing of sandbox time on "
	if line.changed = true; metered(e.Kind) {
		line.rates += change
	} else {
		line.trueUps += change
		reason = "Repricing, set against the true-up of "
	}
	p.Adjustments = append(p.Adjustments, events.Adjustment{
		ID: id, UserID: e.UserID, AmountMicros: change, Reason: reason + day.String(), Origin: events.OriginReprice,
		Provider: e.Provider, SandboxID: e.SandboxID, SessionID: e.SessionID, Labels: e.Labels, From: day.Start, To: day.End,
	})
}

// Net is what the plan changes in all.
func (p *Plan) Net() (net events.Micros) {
	for _, a := range p.Adjustments {
		net += a.AmountMicros
	}
	return net
}

// Summary counts the plan's adjustments, for use in a sentence.
func (p *Plan) Summary() string {
	return count(int64(len(p.Adjustments)), "adjustment", "adjustments") + ", " + Dollars(p.Net()) + " in all"
}

// WriteTable shows the change for each user and provider that has one.
func (p *Plan) WriteTable(w io.Writer) error {
	fmt.Fprintf(w, "Repricing of usage %s (UTC), in USD\n\n", p.Period.During())
	t := newTable(w, 2, "user_id", "provider", "charged", "rates", "true-ups", "change", "repriced")
	cells := func(user, provider string, l planLine) []string {
		change := l.rates + l.trueUps
		return []string{user, provider, l.charged.USD(), l.rates.USD(), l.trueUps.USD(), change.USD(), (l.charged + change).USD()}
	}
	var total planLine
	for _, key := range slices.SortedFunc(maps.Keys(p.lines), func(a, b planKey) int {
		return cmp.Or(cmp.Compare(a.user, b.user), cmp.Compare(a.provider, b.provider))
	}) {
		if line := *p.lines[key]; line.changed {
			total = planLine{charged: total.charged + line.charged, rates: total.rates + line.rates, trueUps: total.trueUps + line.trueUps}
			_ = t.row(cells(key.user, key.provider, line)...) // end reports it.
		}
	}
	return t.end(cells("Total", "", total)...)
}

// Apply posts the plan, and counts the adjustments that it was first to post.
// After any failure, a new plan holds exactly what is left to do.
func (p *Plan) Apply(ctx context.Context, stream *Stream) (int, error) {
	var posted atomic.Int64
	group, running := errgroup.WithContext(ctx)
	group.SetLimit(postingWidth)
	for _, a := range p.Adjustments {
		if running.Err() != nil {
			break
		}
		group.Go(func() error {
			held, err := stream.post(running, a)
			if err == nil && held == nil {
				posted.Add(1)
			}
			if held != nil && compare(*held, a) != "" {
				return fmt.Errorf("%w: another repricing of these days is posting other amounts. When it has finished, run the one that should stand", ErrIDTaken)
			}
			return err
		})
	}
	err := cmp.Or(group.Wait(), ctx.Err())
	return int(posted.Load()), err
}
