package livecheck

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
	"github.com/sandmeter/sandmeter/internal/wait"
)

const (
	// counterWatch is long enough for a counter of whole seconds to move by two.
	counterWatch = 2100 * time.Millisecond
	usageLimit   = 10 * time.Second
)

// count reads the counters, and gives the running time of the reading before.
func (q *miosaQuestions) count(ctx context.Context) (before *time.Duration, reading string, err error) {
	ctx, cancel := context.WithTimeout(ctx, usageLimit)
	defer cancel()
	before = q.counted.Runtime
	if q.counted, err = q.Usage(ctx, q.id); err != nil {
		return nil, "", err
	}
	if q.counted.Runtime == nil {
		return nil, "", errors.New("the reply gives no runtime_sec")
	}
	cost := "no cost"
	if q.counted.Cost != nil {
		cost = "$" + strings.TrimSuffix(q.counted.Cost.USD(), "0000")
	}
	return before, fmt.Sprintf("(%s, %s)", *q.counted.Runtime, cost), nil
}

// watch tells whether the counters move.
func (q *miosaQuestions) watch(ctx context.Context, moving, still string) (string, error) {
	if _, _, err := q.count(ctx); err != nil {
		return "", err
	}
	if !wait.For(ctx, counterWatch) {
		return "", ctx.Err()
	}
	before, reading, err := q.count(ctx)
	if err == nil && *q.counted.Runtime > *before {
		return moving + " " + reading, nil
	}
	return still + " " + reading, err
}

func (q *miosaQuestions) usageRunning(ctx context.Context) (string, error) {
	return q.watch(ctx, "the counters move", "the counters did not move in 2 s")
}

func (q *miosaQuestions) usagePaused(ctx context.Context) (string, error) {
	return q.watch(ctx, "the counters go on", "the counters stand still")
}

func (q *miosaQuestions) usageResumed(ctx context.Context) (string, error) {
	before, reading, err := q.count(ctx)
	switch {
	case err != nil:
		return "", err
	case before == nil || *before == 0:
		return "", errors.New("there is no earlier count to compare with")
	case *q.counted.Runtime < *before:
		return "the counters start again " + reading, nil
	}
	return "the counters carry on " + reading, nil
}

func (q *miosaQuestions) usageDestroyed(ctx context.Context) (string, error) {
	_, reading, err := q.count(ctx)
	if err != nil {
		return Refusal(err)
	}
	return "still readable " + reading, nil
}

// price holds MIOSA's price list against the rate at which we meter.
func (q *miosaQuestions) price(ctx context.Context) (string, error) {
	body, _, err := q.Inspect(ctx, "/pricing")
	if err != nil {
		return "", err
	}
	theirs, listed := findPrice(body, "", q.Size(), 0)
	if !listed {
		return "", fmt.Errorf("/pricing gives no usd_per_hour for size %s", q.Size())
	}
	rate, _ := q.visit.Rates.At(q.Name(), time.Now())
	size := q.Traits()
	ours := events.Micros(rate.PerHour(size.VCPUs, size.MemoryMB).Shift(6).Round(0).IntPart())
	// A list may round to four decimals.
	if max(theirs-ours, ours-theirs) > 50 {
		return "", Worry{
			Answer: fmt.Sprintf("%s costs $%s an hour, but is metered at $%s", q.Size(), theirs.USD(), ours.USD()),
			Remedy: "Put MIOSA's price in RATES_FILE. `settler reprice` corrects days that are already metered.",
		}
	}
	return fmt.Sprintf("%s costs $%s an hour, as it is metered", q.Size(), theirs.USD()), nil
}

// findPrice looks at any depth, since the list's nesting is not documented, for
// an object that has a price and is named after the size.
func findPrice(node json.RawMessage, key, size string, depth int) (events.Micros, bool) {
	const maxDepth = 8
	if depth > maxDepth || strings.Contains(key, "computer") { // desktop computers have sizes of the same names
		return 0, false
	}
	var entry struct {
		ID, Name, Size, Product string
		Price                   httpcall.Number `json:"usd_per_hour"`
	}
	httpcall.Decode(node, &entry)
	if strings.Contains(entry.Product, "computer") {
		return 0, false
	}
	if micros, ok := entry.Price.Times(1_000_000); ok && slices.Contains([]string{key, entry.ID, entry.Name, entry.Size}, size) {
		return events.Micros(micros), true
	}
	var items []json.RawMessage
	var fields map[string]json.RawMessage
	httpcall.Decode(node, &items)
	httpcall.Decode(node, &fields)
	for _, item := range items {
		if price, ok := findPrice(item, "", size, depth+1); ok {
			return price, true
		}
	}
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		if price, ok := findPrice(fields[name], name, size, depth+1); ok {
			return price, true
		}
	}
	return 0, false
}
