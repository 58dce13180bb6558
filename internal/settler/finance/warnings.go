package finance

import (
	"fmt"
	"time"

	"github.com/sandmeter/sandmeter/internal/ledger"
)

// staleAfter is how old settled_through may be before the settler counts as
// stopped. On a replicated stream it trails by 12 s, and a takeover adds 3 s.
const staleAfter = 20 * time.Second

// ForeignStream is the warning for [Backlog.Foreign].
const ForeignStream = "This usage stream is not the one that the ledger last read. If NATS_URL names another deployment, " +
	"nothing posted there reaches this ledger: correct it and run this again. If the stream was recreated, check that the settler is running."

// Warnings says why the selected entries may not be the whole story. backlog is
// nil where only Postgres can be asked.
func Warnings(standing ledger.Standing, s ledger.Selection, backlog *Backlog, now time.Time) []string {
	var warnings []string
	through := standing.SettledThrough.UTC()
	// Only an import books more in a period that has been settled, but a correction can be for any day.
	open := s.Basis == ledger.BasisUsage || through.Before(s.End)
	switch {
	case backlog != nil && backlog.Events > 0 && (open || backlog.Imported):
		warnings = append(warnings, fmt.Sprintf("The ledger is behind: it has yet to settle %s. If this lasts, check that the settler is running.",
			count(backlog.Events, "event", "events")))
	case backlog != nil || !open:
	case through.IsZero() && standing.StreamSeq > 0:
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
	if standing.Gaps > 0 {
		warnings = append(warnings, fmt.Sprintf("The ledger has gaps in the readings of %s, so charges may be missing. See ledger.gaps.",
			count(standing.Gaps, "sandbox", "sandboxes")))
	}
	// Rejections are kept for ever, but none would have been booked after it was stored.
	if standing.Rejected > 0 && (s.Basis == ledger.BasisUsage || !standing.LastRejected.Before(s.Start)) {
		warnings = append(warnings, fmt.Sprintf("The ledger has rejected %s, the latest on %s, so charges may be missing. See ledger.rejected_events.",
			count(standing.Rejected, "event", "events"), DayOf(standing.LastRejected)))
	}
	return warnings
}
