package financetest

import (
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
)

// November gives a settled ledger of the month that docs/finance.md works
// through. An hour costs $0.1656 on E2B and $0.089262 on MIOSA.
func November(t testing.TB) *Office { return NovemberAsOf(t, afterTheTest()) }

// NovemberAsOf is November with a settler that has not run since the given time.
func NovemberAsOf(t testing.TB, through time.Time) *Office {
	t.Helper()
	const e2b, miosa, hour = events.E2B, events.MIOSA, time.Hour
	o := New(t)
	o.Meter(
		// A session that falls back, after MIOSA has reported more than we metered.
		Use{Provider: miosa, Sandbox: "m-ada", User: "ada", Session: "a1", Org: "acme", From: "2026-11-03 08:00", Time: 10 * hour},
		Use{Provider: miosa, Sandbox: "m-ada", User: "ada", Session: "a1", Org: "acme", From: "2026-11-03 18:00", TrueUp: 57_380, Reported: 950_000},
		Use{Provider: e2b, Sandbox: "e-ada", User: "ada", Session: "a1", Org: "acme", From: "2026-11-03 18:00", Time: 5 * hour},
		Use{Provider: e2b, Sandbox: "e-ada", User: "ada", Org: "acme", From: "2026-11-03 23:00", Time: hour / 2},
		// MIOSA's figure stalled.
		Use{Provider: miosa, Sandbox: "m-cy", User: "cy", Session: "c1", Org: "acme", From: "2026-11-10 00:00", Time: 20 * hour, Reported: 1_500_000},
		// The month's last evening, of which an hour proves in December not to have run.
		Use{Provider: e2b, Sandbox: "e-bo", User: "bo", Session: "b1", Org: "globex", From: "2026-11-30 13:00", Time: 10 * hour},
	)
	o.Adjust(events.Adjustment{ID: "ticket-17", UserID: "cy", AmountMicros: -250_000, Reason: "Slow sandbox", Labels: events.Labels{"org": "acme"}}, "2026-11-30 23:30")
	o.Meter(
		Use{Provider: e2b, Sandbox: "e-bo", User: "bo", Session: "b1", Org: "globex", From: "2026-11-30 22:00", Time: -hour, Kind: events.KindCorrection, Booked: "2026-12-01 00:10"},
		Use{Provider: e2b, Sandbox: "e-bo", User: "bo", Session: "b2", Org: "globex", From: "2026-12-01 09:00", Time: 2 * hour},
	)
	o.SettleAsOf(through)
	return o
}
