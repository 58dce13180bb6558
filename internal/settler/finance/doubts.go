package finance

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
)

// maxSuggestions bounds the searches through all users for one that was meant.
const maxSuggestions = 100

// nameCheck finds the names in adjustments that the ledger has not seen. A slip in
// one would make a new user or a new customer, and leave the real one uncredited.
type nameCheck struct {
	snapshot *ledger.Snapshot
	// values has the values that each user's sessions have had, by user and label key.
	values map[[2]string][]string
	// users is every user's ID. It is read when the first unknown one is met.
	users       []string
	suggestions int
}

// checkNames adds to Doubts the names in the pending rows that the ledger has not seen.
func (f *AdjustmentFile) checkNames(ctx context.Context, snapshot *ledger.Snapshot) error {
	var users []string
	for _, a := range f.Pending() {
		users = append(users, a.UserID)
	}
	check, err := newNameCheck(ctx, snapshot, users)
	if err != nil {
		return err
	}
	for _, row := range f.Rows {
		if row.Posted {
			continue
		}
		doubts, err := check.doubts(ctx, row.Adjustment)
		if err != nil {
			return err
		}
		for _, doubt := range doubts {
			f.Doubts = append(f.Doubts, fmt.Sprintf("Row %d: %s", row.Number, doubt))
		}
	}
	return nil
}

// Doubts says, in sentences, what may be a slip in an adjustment's names.
func Doubts(ctx context.Context, snapshot *ledger.Snapshot, a events.Adjustment) ([]string, error) {
	check, err := newNameCheck(ctx, snapshot, []string{a.UserID})
	if err != nil {
		return nil, err
	}
	return check.doubts(ctx, a)
}

func newNameCheck(ctx context.Context, snapshot *ledger.Snapshot, users []string) (*nameCheck, error) {
	sets, err := snapshot.LabelsOf(ctx, users)
	c := &nameCheck{snapshot: snapshot, values: map[[2]string][]string{}}
	for _, set := range sets {
		for key, value := range set.Labels {
			if at := [2]string{set.UserID, key}; !slices.Contains(c.values[at], value) {
				c.values[at] = append(c.values[at], value)
			}
		}
	}
	return c, err
}

// doubts says, in sentences, what may be a slip in one adjustment.
func (c *nameCheck) doubts(ctx context.Context, a events.Adjustment) (doubts []string, err error) {
	if known, err := c.snapshot.HasUser(ctx, a.UserID); err != nil {
		return nil, err
	} else if !known {
		near, err := c.nearestUser(ctx, a.UserID)
		return []string{fmt.Sprintf("The ledger has no other entry for %q.%s", a.UserID, didYouMean(near))}, err
	}
	for _, key := range slices.Sorted(maps.Keys(a.Labels)) {
		value, had := a.Labels[key], c.values[[2]string{a.UserID, key}]
		if slices.Contains(had, value) {
			continue
		}
		hint := didYouMean(closest(value, had))
		if hint == "" && len(had) > 0 {
			hint = " Their sessions have had " + listed(had) + "."
		}
		doubts = append(doubts, fmt.Sprintf("No session of %q has had the label %s=%q.%s", a.UserID, printable(key), value, hint))
	}
	if a.SessionID == "" {
		return doubts, nil
	}
	known, err := c.snapshot.HasSession(ctx, a.UserID, a.SessionID)
	if !known {
		doubts = append(doubts, fmt.Sprintf("%q has had no session %q.", a.UserID, a.SessionID))
	}
	return doubts, err
}

func (c *nameCheck) nearestUser(ctx context.Context, typed string) (string, error) {
	if c.suggestions++; c.suggestions > maxSuggestions {
		return "", nil
	}
	if c.users == nil {
		if err := c.snapshot.EachUser(ctx, func(id string) { c.users = append(c.users, id) }); err != nil {
			return "", err
		}
	}
	return closest(typed, c.users), nil
}

func didYouMean(name string) string {
	if name == "" {
		return ""
	}
	return fmt.Sprintf(" Did you mean %q?", name)
}
