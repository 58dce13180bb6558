package ledger_test

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger/ledgertest"
)

// A sandbox runs in November's last hour. In December come a correction for it, a true-up and a credit.
func TestViewsPutALateCorrectionInTheMonthThatBookedIt(t *testing.T) {
	t.Parallel()
	b := setup(t)
	shared, idle, correction, trueUp := ledgertest.Minute("a", 1), ledgertest.Minute("a", 2), ledgertest.Minute("a", 3), ledgertest.Minute("a", 4)
	acme := events.Labels{"org": "acme"}
	shared.Entries = []events.Entry{
		{Kind: events.KindCompute, SessionID: "s1", RunningMS: 30_000, AmountMicros: 908, Labels: acme},
		{Kind: events.KindCompute, SessionID: "s2", RunningMS: 30_000, AmountMicros: 907},
	}
	idle.Entries[0].Kind, idle.Entries[0].SessionID, idle.ReportedMicros = events.KindIdle, "", new(events.Micros(40_000))
	correction.From, correction.To, correction.TotalRunningMS, correction.TotalMicros = shared.From, shared.To, 110_000, 3327
	correction.Entries = []events.Entry{{Kind: events.KindCorrection, SessionID: "s2", RunningMS: -10_000, AmountMicros: -303}}
	december := ledgertest.Start.Add(61 * time.Minute)
	trueUp.From, trueUp.To, trueUp.State, trueUp.TotalRunningMS, trueUp.TotalMicros = december, december, events.StatePaused, 110_000, 3827
	trueUp.Entries = []events.Entry{{Kind: events.KindTrueUp, SessionID: "s1", AmountMicros: 500, Labels: acme}}
	credit := events.Adjustment{ID: "c1", UserID: "u1", AmountMicros: -1_500_000, Reason: "Outage", Provider: "e2b", SandboxID: "a", SessionID: "s1"}

	b.now = ledgertest.Start.Add(59 * time.Minute)
	b.settle(bodies(shared, idle))
	b.now = december
	b.settle(append(bodies(trueUp, correction), ledgertest.AdjustmentBody(credit)))

	for _, zone := range []string{"UTC", "Pacific/Kiritimati", "America/Los_Angeles"} {
		want := func(sql string, rows ...string) { b.Want(t, "SET timezone = '"+zone+"'; "+sql, rows...) }
		want(`SELECT seq, line, kind, session_id, amount_usd, vcpus, usd_per_hour, adjustment_id, origin, reason FROM ledger.entries ORDER BY 1, 2`,
			"1|1|compute|s1|0.000908|2|0.1089|-|-|-", "1|2|compute|s2|0.000907|2|0.1089|-|-|-", "2|1|idle|-|0.001815|2|0.1089|-|-|-",
			"3|1|correction|s2|-0.000303|2|0.1089|-|-|-", "4|1|true_up|s1|0.000500|2|0.1089|-|-|-", "-|1|adjustment|s1|-1.500000|-|-|c1|manual|Outage")
		want(`SELECT state, running_ms, amount_micros, reported_micros FROM ledger.sandbox_totals`, "paused|110000|3827|40000")
		want(`SELECT session_id, running_ms, amount_micros FROM ledger.session_totals ORDER BY 1`, "s1|30000|1408", "s2|20000|604")
		want(`SELECT day, running_ms, amount_micros FROM ledger.daily_totals ORDER BY 1`, "2025-11-30|110000|-1496673", "2025-12-01|0|500")
		want(`SELECT month, kind, labels, amount_micros FROM ledger.invoice_lines ORDER BY 1, 2, 4`,
			`2025-11-01|compute|{}|907`, `2025-11-01|compute|{"org": "acme"}|908`, `2025-11-01|idle|{"org": "acme"}|1815`,
			`2025-12-01|adjustment|{}|-1500000`, `2025-12-01|correction|{}|-303`, `2025-12-01|true_up|{"org": "acme"}|500`)
		want(`SELECT month, running_ms, vcpu_seconds, gib_seconds, amount_micros FROM ledger.provider_months ORDER BY 1`,
			"2025-11-01|110000|220|55|3327", "2025-12-01|0|0|0|500")
		want(`SELECT sandbox_id, difference_micros FROM ledger.variance`, "a|-36173")
		want(`SELECT stream_seq, settled_through = '2025-12-01 00:01Z', stored_at = settled_through FROM ledger.status`, "5|t|t")
		want(`TABLE ledger.gaps`)
	}
}

func TestGapsShowUntilTheyAreFilled(t *testing.T) {
	t.Parallel()
	b := setup(t)
	minute := ledgertest.Minute
	short, middle, empty := minute("short", 2), minute("middle", 2), minute("empty", 1)
	short.Entries[0].AmountMicros--
	middle.TotalMicros++
	empty.Entries, empty.TotalMicros, empty.TotalRunningMS = nil, 0, 0
	b.settle(bodies(minute("hole", 3), minute("short", 1), short, minute("middle", 3), middle, minute("middle", 1), empty))
	b.Want(t, `SELECT sandbox_id, problem FROM ledger.gaps ORDER BY 1`,
		"hole|missing 2 of readings 1 to 3",
		"middle|a reading before 3 states totals that its entries do not add up to",
		"short|entries add up to 120000 ms and 3629 micros, but reading 2 states 120000 ms and 3630 micros")
	b.settle(bodies(minute("hole", 1), minute("hole", 2)))
	b.Want(t, `SELECT sandbox_id FROM ledger.gaps ORDER BY 1`, "middle", "short")
	b.Want(t, `SELECT amount_micros FROM ledger.sandbox_totals WHERE sandbox_id = 'empty'`, "0")
	if health, err := b.Health(t.Context()); err != nil || health.Gaps != 2 {
		t.Fatalf("health = %+v, %v", health, err)
	}
}

func TestTotalsOutgrowSixtyFourBits(t *testing.T) {
	t.Parallel()
	b := setup(t)
	var huge []events.Reading
	for seq := range int64(4000) {
		r := ledgertest.Minute("a", seq+1)
		r.From, r.To = ledgertest.Minute("a", 1).From, ledgertest.Minute("a", 1).To
		r.Entries[0].AmountMicros = events.MaxCharge
		huge = append(huge, r)
	}
	b.settle(bodies(huge[:2500]...))
	b.settle(bodies(huge[2500:]...))
	for _, view := range []string{"sandbox_totals", "session_totals", "daily_totals", "invoice_lines", "provider_months"} {
		b.Want(t, `SELECT amount_micros, amount_usd FROM ledger.`+view, "40000000000000000000|40000000000000.000000")
	}
}

func TestEntriesAreAppendOnly(t *testing.T) {
	t.Parallel()
	b := setup(t)
	b.settle(bodies(ledgertest.Minute("a", 1)))
	for _, sql := range []string{
		`UPDATE ledger.entries SET amount_micros = 0`, `DELETE FROM ledger.entries`, `TRUNCATE ledger.entry_rows`,
		`DELETE FROM ledger.settled_events`, `DELETE FROM ledger.rejected_events`,
	} {
		if _, err := b.Try(t.Context(), sql); sqlState(err) != "23001" {
			t.Errorf("%s: got %v, want a restrict violation", sql, err)
		}
	}
}

func sqlState(err error) string {
	if pg, ok := errors.AsType[*pgconn.PgError](err); ok {
		return pg.Code
	}
	return ""
}

func TestEveryViewAndColumnHasAComment(t *testing.T) {
	t.Parallel()
	setup(t).Want(t, `
		SELECT count(DISTINCT relname), string_agg(relname || '.' || attname, ', ')
			FILTER (WHERE col_description(c.oid, attnum) IS NULL OR obj_description(c.oid, 'pg_class') IS NULL)
		FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
		WHERE relnamespace = 'ledger'::regnamespace AND relkind = 'v'`, "18|-")
}

func TestFinanceRoleReadsAndCannotWrite(t *testing.T) {
	t.Parallel()
	b := setup(t)
	b.settle(bodies(ledgertest.Minute("a", 1)))
	script, err := os.ReadFile("../../deploy/finance-role.sql")
	check(t, err)
	b.Rows(t, strings.Repeat(string(script), 2)+`CREATE VIEW ledger.added_later AS SELECT 1`)
	const asFinance = `SET SESSION AUTHORIZATION sandmeter_finance; SET sandmeter.rebuilding = on; `

	b.Want(t, asFinance+ledgertest.Everything, b.Rows(t, ledgertest.Everything)...)
	b.Want(t, asFinance+`SELECT stream_seq FROM ledger.status, ledger.added_later`, "1")
	writes := []string{`UPDATE ledger.entries SET amount_micros = 0`, `UPDATE ledger.status SET stream_seq = 9`, `CREATE TABLE ledger.mine ()`, `DROP VIEW ledger.gaps`}
	for _, table := range b.Rows(t, `SELECT tablename FROM pg_tables WHERE schemaname = 'ledger'`) {
		for _, format := range []string{`DELETE FROM ledger.%s`, `TRUNCATE ledger.%s`, `INSERT INTO ledger.%s DEFAULT VALUES`} {
			writes = append(writes, fmt.Sprintf(format, table))
		}
	}
	for _, sql := range writes {
		if _, err := b.Try(t.Context(), asFinance+sql); sqlState(err) != "42501" {
			t.Errorf("%s: got %v, want permission denied", sql, err)
		}
	}
}
