package finance

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
)

// staleAfter is how old settled_through may be before the settler counts as
// stopped. On a replicated stream it trails by 12 s, and a takeover adds 3 s.
const staleAfter = 20 * time.Second

// ForeignStream is the warning for [Backlog.Foreign].
const ForeignStream = "This usage stream is not the one that the ledger last read. If NATS_URL names another deployment, " +
	"nothing posted there reaches this ledger: correct it and run this again. If the stream was recreated, check that the settler is running."

// AllTime selects every entry.
func AllTime() ledger.Selection {
	return Period{Start: earliest, End: latest}.Select(ledger.BasisUsage)
}

// Warnings says why the selected entries may not be the whole story. backlog is
// nil where only Postgres can be asked. Each of a draft's warnings blocks its close.
// Nothing that comes later can reach a closed statement, so its only warning is that it was changed by force.
func Warnings(ctx context.Context, snapshot *ledger.Snapshot, s ledger.Selection, backlog *Backlog, now time.Time) ([]string, error) {
	if s.Statement {
		closed, err := snapshot.Statements(ctx)
		if err != nil {
			return nil, err
		}
		if i := slices.IndexFunc(closed, func(c ledger.Statement) bool { return c.Month.Equal(s.Start) }); i >= 0 {
			return changeWarnings(ctx, snapshot, closed[i])
		}
	}
	warnings, err := UsageWarnings(ctx, snapshot, s, backlog, now)
	if err != nil {
		return nil, err
	}
	stale, err := findStaleRepricings(ctx, snapshot)
	if stale = slices.DeleteFunc(stale, func(r staleRepricing) bool { return !r.concerns(s) }); len(stale) > 0 {
		warnings = append(warnings, describeStale(stale))
	}
	return warnings, err
}

// UsageWarnings is those of [Warnings] that repricing does not mend.
func UsageWarnings(ctx context.Context, snapshot *ledger.Snapshot, s ledger.Selection, backlog *Backlog, now time.Time) ([]string, error) {
	warnings := LagWarnings(snapshot.State, s, backlog, now)
	counts, err := snapshot.CountWarnings(ctx, s)
	for _, c := range counts {
		warnings = append(warnings, describeWarnings(c))
	}
	return warnings, err
}

func changeWarnings(ctx context.Context, snapshot *ledger.Snapshot, closed ledger.Statement) ([]string, error) {
	changed, err := snapshot.ChangedStatements(ctx, []ledger.Statement{closed})
	if len(changed) == 0 {
		return nil, err
	}
	return []string{fmt.Sprintf(`The statement for %s has changed: %s. Do not invoice from it; ask your operator to run "settler replay".`,
		closed.Month.Format(MonthLayout), changed[0])}, nil
}

func describeWarnings(c ledger.WarningCount) string {
	switch c.Topic {
	case ledger.TopicGap:
		return fmt.Sprintf(`The ledger has gaps in the readings of %s (%s), so charges may be missing or wrong. See ledger.gaps, put them right, and run "settler accept --sandbox".`,
			count(c.Count, "sandbox", "sandboxes"), someOf(c.Sandboxes, c.Count))
	case ledger.TopicRejected:
		return fmt.Sprintf(`The ledger has rejected %s, the latest on %s, so charges may be missing. See ledger.rejected_events, make them up, and run "settler accept --rejected".`,
			count(c.Count, "event", "events"), DayOf(c.Latest))
	default:
		return fmt.Sprintf(`An import that began at %s UTC is unfinished, so charges may be missing. Let it finish or run it again; if its file is gone, run "settler accept --import".`,
			c.Latest.UTC().Format(time.DateTime))
	}
}

func describeStale(stale []staleRepricing) string {
	days, excess := stale[0].days, events.Micros(0)
	var names []string
	// The rates that were used may have covered only this provider.
	provider := " --provider " + stale[0].Provider
	for _, r := range stale {
		if r.Provider != stale[0].Provider {
			provider = ""
		}
		days, excess = Period{Start: earlier(days.Start, r.days.Start), End: later(days.End, r.days.End)}, excess+r.excess
		names = append(names, r.SandboxID)
	}
	return fmt.Sprintf(`A true-up came after the repricing of %s (%s), and repricing again would change the charge by %s. Run "settler reprice --from %s --to %s --apply%s" with the same rates.`,
		count(int64(len(stale)), "sandbox", "sandboxes"), someOf(names[:min(len(names), 3)], int64(len(stale))), Dollars(-excess),
		days.Start.Format(time.DateOnly), days.End.AddDate(0, 0, -1).Format(time.DateOnly), provider)
}

// someOf lists the first few of so many names.
func someOf(names []string, all int64) string {
	text := printable(strings.Join(names, ", "))
	if all > int64(len(names)) {
		text += " and others"
	}
	return text
}

// LagWarnings says whether the ledger may have yet to settle some of the selected entries.
func LagWarnings(state ledger.State, s ledger.Selection, backlog *Backlog, now time.Time) []string {
	var warnings []string
	through := state.SettledThrough.UTC()
	// Only an import books more in a period that has been settled, but a correction can be for any day.
	open := s.Statement || s.Basis == ledger.BasisUsage || through.Before(s.End)
	switch {
	case backlog != nil && backlog.Events > 0 && (open || backlog.Imported):
		warnings = append(warnings, fmt.Sprintf("The ledger is behind: it has yet to settle %s. If this lasts, check that the settler is running.",
			count(backlog.Events, "event", "events")))
	case backlog != nil || !open:
	case through.IsZero() && state.StreamSeq > 0:
		warnings = append(warnings, "The ledger is behind: it is still settling an import. If this lasts, check that the settler is running.")
	case through.IsZero():
		warnings = append(warnings, "The ledger may be behind: it has settled nothing yet. Check that the settler is running.")
	case now.Sub(through) > staleAfter, through.Before(s.End) && s.End.Before(now):
		warnings = append(warnings, fmt.Sprintf("The ledger is behind: it is settled only through %s UTC. Check that the settler is running.",
			through.Format(time.DateTime)))
	}
	if backlog != nil && backlog.Foreign {
		warnings = append(warnings, ForeignStream)
	}
	return warnings
}
