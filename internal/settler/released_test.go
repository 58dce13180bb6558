//go:build upgrade

package settler_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// releasedViews are the first release's views, in its columns. gaps and variance have since been given more to say.
const releasedViews = `SET timezone = 'UTC';
	SELECT v::text FROM (SELECT provider, sandbox_id, seq, line, kind, user_id, session_id, labels, period_start, period_end, booked_at, running_ms,
		amount_micros, amount_usd, vcpus, memory_mb, usd_per_hour, adjustment_id, origin, reason FROM ledger.entries) v
	UNION ALL SELECT v::text FROM ledger.sandbox_totals v UNION ALL SELECT v::text FROM ledger.session_totals v
	UNION ALL SELECT v::text FROM ledger.daily_totals v UNION ALL SELECT v::text FROM ledger.invoice_lines v
	UNION ALL SELECT v::text FROM ledger.provider_months v
	UNION ALL SELECT v::text FROM (SELECT stream_seq, reason, payload, payload_text, subject, stored_at FROM ledger.rejected_events) v ORDER BY 1`

// deployReleased starts the first release's settler, which .ci/steps/upgrade builds. It also gives today's.
func deployReleased(t *testing.T) (d *deployment, today string) {
	folder := os.Getenv("SANDMETER_RELEASE")
	if folder == "" {
		t.Fatal("set SANDMETER_RELEASE, or run .ci/steps/upgrade")
	}
	d = newDeployment(t, testenv.NATS(t), testenv.Database(t))
	today, d.binary = d.binary, filepath.Join(folder, "bin", "settler")
	d.startSettler()
	return d, today
}

func TestReleasedLedgerIsMigratedWholeAndItsSettlerStops(t *testing.T) {
	t.Parallel()
	d, today := deployReleased(t)
	const reprice = "settler reprice --rates testdata/rates-miosa-higher.json --from 2026-10-10 --to 2026-10-10 --apply"
	d.post("settler import testdata/before-reprice.jsonl")
	d.post(reprice)
	d.post("cd testdata && cat late-true-up.jsonl incomplete-readings.jsonl backdated-credit.jsonl | settler import -")
	d.post("settler adjust --id t-1 --user late --usd -0.5 --for 2026-10 --reason Outage")
	for _, garbage := range []string{"not JSON", `{"type":"other"}`, `{"Type":"sandbox.usage.v1","data":{"seq":"1"}}`, "\xff", ""} {
		_, err := d.js.Publish(t.Context(), "sandbox.usage.e2b.x", []byte(garbage))
		must(t, err)
	}
	d.awaitSettled()
	role, err := os.ReadFile("../../deploy/finance-role.sql")
	must(t, err)
	d.Rows(t, string(role)+`CREATE VIEW mine AS SELECT * FROM ledger.entries NATURAL FULL JOIN ledger.variance NATURAL FULL JOIN ledger.gaps`)
	before, archive, released := d.Rows(t, releasedViews), d.run("settler archive", 0), d.settler

	d.binary = today
	d.run("settler close --month 2026-10 --apply", 1, "start this version of settler")
	d.run("settler adjust --id 'CN/1' --user late --usd -1 --reason r", 1, "start this version of settler")
	d.startSettler()
	if released.Wait() == 0 || !strings.Contains(released.Output(), "run a newer settler") {
		t.Fatalf("the released settler did not stop with the reason:\n%s", released.Output())
	}
	d.Want(t, releasedViews, before...)
	d.run("settler replay --check", 0, "matches")
	d.Want(t, `SET ROLE sandmeter_finance; SELECT sandbox_id FROM ledger.gaps ORDER BY 1; SELECT sandbox_id FROM ledger.variance; TABLE ledger.statements`,
		"longer", "neg", "no-amount", "late")

	d.run("settler close --month 2026-10 --apply", 1, "rejected 5 events", "A true-up came after the repricing of 1 sandbox (late)")
	d.post(reprice, "Posted 1 adjustment, -$0.21476")
	d.post("settler accept --rejected --reason Garbage")
	d.post("settler close --month 2026-10 --apply", "Closed October 2026")
	d.run("settler replay --check", 0, "matches")

	fresh := deploy(t)
	fresh.write("released.jsonl", archive)
	fresh.post("settler import released.jsonl", "Imported 11 events", "!cut short")
}

func TestReleasedSettlerThatWasGivenACloseLosesNothing(t *testing.T) {
	t.Parallel()
	closed := deploy(t)
	closed.monthEnd()
	d, today := deployReleased(t)
	d.binary = today
	d.write("events.jsonl", closed.run("settler archive", 0))
	d.post("settler import events.jsonl")
	d.Want(t, `SELECT count(*) FROM ledger.rejected_events WHERE subject = '`+events.CloseSubject+`'`, "1")

	released := d.settler
	d.startSettler()
	released.Wait()
	d.awaitSettled()
	const statements = `TABLE ledger.statements; TABLE ledger.rejected_events; SELECT adjustment_id, author, statement FROM ledger.entries ORDER BY 1, sandbox_id`
	d.Want(t, statements, closed.Rows(t, statements)...)
	d.run("settler replay --check", 0, "matches")
}
