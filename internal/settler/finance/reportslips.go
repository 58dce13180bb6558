package finance

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/sandmeter/sandmeter/internal/ledger"
)

// CheckUser warns if the report is of a user who has never had an entry, which may be a slip.
func (r Report) CheckUser(ctx context.Context, snapshot *ledger.Snapshot) ([]string, error) {
	if r.User == "" {
		return nil, nil
	}
	if known, err := snapshot.HasUser(ctx, r.User); err != nil || known {
		return nil, err
	}
	near, err := (&nameCheck{snapshot: snapshot}).nearestUser(ctx, r.User)
	return []string{fmt.Sprintf("No entry has the user %q.%s", r.User, didYouMean(near))}, err
}

// CheckLabels looks for keys that no entry has ever had, under which a report would show nothing, or all as "(none)".
// One that is near a known key is a slip, and an error. Another may be yet to come, and is a warning.
func (r Report) CheckLabels(ctx context.Context, snapshot *ledger.Snapshot) (warnings []string, err error) {
	asked := slices.Concat(r.By.Labels(), slices.Sorted(maps.Keys(r.Labels)))
	if len(asked) == 0 {
		return nil, nil
	}
	known, err := labelKeys(ctx, snapshot)
	if err != nil {
		return nil, err
	}
	for _, key := range asked {
		if slices.Contains(known, key) {
			warning, err := checkLabelValue(ctx, snapshot, key, r.Labels[key])
			if err != nil {
				return nil, err
			}
			warnings = append(warnings, warning...)
			continue
		}
		if before, after, found := strings.Cut(key, ","); found && slices.Contains(known, before) {
			return nil, fmt.Errorf("--by has %q, which is not a grouping", after)
		}
		if near := closest(key, known); near != "" {
			return nil, fmt.Errorf("no entry has the label %q; did you mean %q?", key, near)
		}
		warning := fmt.Sprintf("No entry has the label %q.", key)
		if len(known) > 0 {
			warning += " The ledger has " + listed(known) + "."
		}
		warnings = append(warnings, warning)
	}
	return warnings, nil
}

// checkLabelValue warns of a filter that nothing has ever met.
func checkLabelValue(ctx context.Context, snapshot *ledger.Snapshot, key string, value *string) ([]string, error) {
	if value == nil {
		return nil, nil
	}
	known, err := snapshot.LabelValues(ctx, key)
	if err != nil || slices.Contains(known, *value) {
		return nil, err
	}
	return []string{fmt.Sprintf("No entry has the label %s=%q.%s", printable(key), *value, didYouMean(closest(*value, known)))}, nil
}

func labelKeys(ctx context.Context, snapshot *ledger.Snapshot) (keys []string, err error) {
	all, err := snapshot.AllLabelKeys(ctx)
	for _, k := range all {
		keys = append(keys, k.Key)
	}
	return keys, err
}
