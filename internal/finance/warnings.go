package finance

import (
	"fmt"
	"time"

	"github.com/sandmeter/sandmeter/internal/ledger"
)

// staleAfter is how old settled_through may be before the settler counts as stopped.
const staleAfter = time.Minute

// Warnings says why the selected entries may not be the whole story. backlog is
// the number of events not yet settled, or nil where only Postgres can be asked.
func Warnings(standing ledger.Standing, s ledger.Selection, backlog *int64, now time.Time) []string {
	var warnings []string
	through := standing.SettledThrough.UTC()
	// Nothing more is booked in a period that has been settled, but a correction can be for any day.
	open := s.Basis == ledger.BasisUsage || through.Before(s.End)
	switch {
	case !open:
	case backlog != nil && *backlog > 0:
		warnings = append(warnings, fmt.Sprintf("The ledger is behind: it has yet to settle %s. If this lasts, check that the settler is running.",
			count(*backlog, "event", "events")))
	case backlog == nil && through.IsZero():
		warnings = append(warnings, "The ledger may be behind: it has settled nothing yet. Check that the settler is running.")
	case backlog == nil && now.Sub(through) > staleAfter:
		warnings = append(warnings, fmt.Sprintf("The ledger is behind: it is settled only through %s UTC. Check that the settler is running.",
			through.Format(time.DateTime)))
	}
	if standing.Gaps > 0 {
		warnings = append(warnings, fmt.Sprintf("The ledger has gaps in the readings of %s, so charges may be missing. See ledger.gaps.",
			count(standing.Gaps, "sandbox", "sandboxes")))
	}
	if standing.Rejected > 0 {
		warnings = append(warnings, fmt.Sprintf("The ledger has rejected %s, so charges may be missing. See ledger.rejected_events.",
			count(standing.Rejected, "event", "events")))
	}
	return warnings
}
