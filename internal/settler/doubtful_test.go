package settler_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
)

func TestATrueUpAfterARepricingBlocksTheCloseUntilItIsRepricedAgain(t *testing.T) {
	t.Parallel()
	d := deploy(t)
	const reprice = "settler reprice --rates testdata/rates-miosa-higher.json --from 2026-10-10 --to 2026-10-10 --apply"
	const charged = `SELECT user_id, sum(amount_usd) FROM ledger.entries GROUP BY 1 ORDER BY 1`
	d.post("settler import testdata/before-reprice.jsonl", "!warning")
	d.post(reprice)
	d.Want(t, charged, "late|2.000000", "over|2.000000")
	d.Want(t, `SELECT sandbox_id FROM ledger.variance`)

	d.post("settler import testdata/late-true-up.jsonl")
	d.Want(t, `SELECT sandbox_id, difference_usd FROM ledger.variance`, "late|0.214760")
	d.run("settler report --month 2026-10", 0, "A true-up came after the repricing of 1 sandbox (late)")
	d.run("settler report --month 2026-09", 0, "!warning")
	d.run("settler close --month 2026-10 --apply", 1, "settler reprice --from 2026-10-10 --to 2026-10-10 --apply --provider miosa")

	d.post(reprice)
	d.Want(t, charged, "late|2.000000", "over|2.000000")
	d.Want(t, `SELECT sandbox_id FROM ledger.variance`)
	d.post("settler close --month 2026-10 --apply", "Closed October 2026")
	d.post("settler close --month 2026-11 --apply", "Closed November 2026")
}

func TestReadingsThatCannotBeTrueAreImportedAndNamed(t *testing.T) {
	t.Parallel()
	d := deploy(t)
	d.post("settler import testdata/incomplete-readings.jsonl", "Imported 4 events",
		"line 1: sandbox e2b:no-amount: reading 1 charges 0.000000 USD", "line 3: sandbox e2b:neg", "line 4: sandbox e2b:longer")
	d.Want(t, `SELECT sandbox_id FROM ledger.gaps ORDER BY 1`, "longer", "neg", "no-amount")
	d.write("same.json", `[{"provider":"e2b","from":"2026-01-01","vcpu_hour_usd":"0.0504","gib_hour_usd":"0.0162"}]`)
	d.run("settler reprice --rates same.json --from 2026-11-01 --to 2026-11-30", 0, "Nothing to post", "gaps in the readings of 3 sandboxes")
	d.run("settler close --month 2026-11 --apply", 1, "gaps in the readings of 3 sandboxes")

	// Each of these is sound alone. The second charges for the first's minute, and the third skips a total.
	first, second, third := minuteOn("n", 1, time.May, 4), minuteOn("n", 2, time.May, 4), minuteOn("n", 3, time.May, 4)
	second.From, second.To, third.TotalMicros = first.From, first.To, third.TotalMicros+1
	d.importReadings([]events.Reading{first}, "!warning")
	d.importReadings([]events.Reading{third, second}, "line 2: sandbox e2b:n: reading 2 charges for time that reading 1", "line 1: sandbox e2b:n: reading 3 states totals")
	d.Want(t, `SELECT seq FROM ledger.warnings WHERE sandbox_id = 'n' ORDER BY 1`, "2", "3")
}

func TestAGapWarnsOnlyForItsMonthAndOnlyUntilItIsAccepted(t *testing.T) {
	t.Parallel()
	d := deploy(t)
	d.importReadings([]events.Reading{minuteOn("g", 1, time.June, 3), minuteOn("g", 3, time.June, 3), minuteOn("g", 4, time.July, 3)}, "reading 2 is missing")
	d.run("settler report --month 2026-06", 0, "gaps in the readings of 1 sandbox (g)")
	d.run("settler report --month 2026-05", 0, "!warning")
	d.run("settler report --month 2026-07", 0, "!warning")
	d.post("settler adjust --id gap-g --user u1 --usd 0.001815 --for 2026-06-03 --reason 'A lost minute' --label org=acme")
	d.run("settler close --month 2026-06 --apply", 1, "gaps")

	d.run("settler accept --sandbox h --reason typo", 1, `no sandbox "h"`)
	d.post("settler accept --sandbox g --reason 'Made up by gap-g'", "Accepted: reading 2 is missing")
	d.post("settler accept --sandbox g --reason again", "Nothing posted")
	d.run("settler replay", 0, "differences mended: 0")
	d.run("settler report --month 2026-06", 0, "!warning")
	d.Want(t, `SELECT author, reason FROM ledger.acceptances`, "maria|Made up by gap-g")
	d.post("settler close --month 2026-06 --apply", "3 entries and $0.005445")

	d.importReadings([]events.Reading{minuteOn("g", 6, time.July, 4)})
	d.run("settler close --month 2026-07 --apply", 1, "gaps")
	d.importReadings([]events.Reading{minuteOn("g", 5, time.July, 3)})
	d.post("settler close --month 2026-07 --apply", "3 entries")
}

func TestRejectionsBlockTheCloseUntilThoseSoFarAreAccepted(t *testing.T) {
	t.Parallel()
	d := deploy(t)
	garble := func() {
		_, err := d.js.Publish(t.Context(), "sandbox.usage.e2b.x", []byte("not JSON"))
		must(t, err)
		d.awaitSettled()
	}
	garble()
	d.run("settler close --month 2026-06 --apply", 1, "rejected 1 event")
	d.post("settler accept --rejected --reason 'A test message' --author Ngozi")
	garble()
	d.run("settler replay", 0, "differences mended: 0")
	d.run("settler close --month 2026-06 --apply", 1, "rejected 1 event")
	d.post("settler accept --rejected --reason 'Another'")
	d.post("settler close --month 2026-06 --apply", "Closed June 2026")
}

func TestEqualSandboxesAtTheProvidersFigureEndEqualAfterARepricing(t *testing.T) {
	t.Parallel()
	d := deploy(t)
	twentyHours := func(sandbox string, reported events.Micros) events.Reading {
		from := time.Date(2026, 10, 10, 0, 0, 0, 0, time.UTC)
		return events.Reading{
			Provider: events.MIOSA, SandboxID: sandbox, Seq: 1, UserID: sandbox, State: events.StatePaused, From: from, To: from.Add(20 * time.Hour),
			VCPUs: 2, MemoryMB: 4096, USDPerHour: "0.089", TotalRunningMS: 72_000_000, TotalMicros: 1_780_000, ReportedMicros: &reported,
			Entries: []events.Entry{{Kind: events.KindCompute, SessionID: "s", RunningMS: 72_000_000, AmountMicros: 1_780_000}},
		}
	}
	metered, lifted := twentyHours("metered", 1_800_000), twentyHours("lifted", 1_800_000)
	metered.USDPerHour, metered.Entries[0].AmountMicros, metered.TotalMicros = "0.09", 1_800_000, 1_800_000
	lifted.Entries, lifted.TotalMicros = append(lifted.Entries, events.Entry{Kind: events.KindTrueUp, SessionID: "s", AmountMicros: 20_000}), 1_800_000
	d.importReadings([]events.Reading{metered, lifted}, "!warning")
	for _, c := range []struct{ price, want string }{{price: "0.0225", want: "1.800000"}, {price: "0.05", want: "2.000000"}} {
		d.write("rates.json", fmt.Sprintf(`[{"provider":"miosa","from":"2026-01-01","vcpu_hour_usd":%q,"gib_hour_usd":"0"}]`, c.price))
		d.post("settler reprice --rates rates.json --from 2026-10-01 --to 2026-10-31 --apply --author Ngozi")
		d.Want(t, `SELECT sum(amount_usd) FROM ledger.entries GROUP BY user_id`, c.want, c.want)
	}
	d.Want(t, `SELECT DISTINCT author, reason ~ 'at (0.0225|0.05) USD a vCPU-hour and 0 a GiB-hour' FROM ledger.entries WHERE origin = 'reprice'`, "Ngozi|t")
}
