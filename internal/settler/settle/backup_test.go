//go:build backup

package settle_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/sandmeter/sandmeter/internal/ledger/ledgertest"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

func TestALedgerEmptiedOrRestoredUnderASettlerCatchesUp(t *testing.T) {
	t.Parallel()
	pg := testenv.Postgres(t, testenv.NoFsync())
	r := newRig(t, testenv.NATS(t), pg.URL())
	run := func(program string, args ...string) { runTool(t, pg.Bin(program), args...) }
	r.start()
	r.meter("a", 1, 2)
	r.awaitMinutes("a|2")
	backup := filepath.Join(t.TempDir(), "backup")
	run("pg_dump", "--format=custom", "--file="+backup, pg.URL())
	r.meter("a", 3, 5)
	r.awaitMinutes("a|5")
	five := r.Rows(t, ledgertest.Everything)

	// Locks taken in the settler's own order cannot deadlock with it.
	const drop = `LOCK ledger.schema_migrations, ledger.stream_position; DROP SCHEMA ledger CASCADE;`
	r.Rows(t, drop)
	r.await(ledgertest.Everything, five...)

	run("pg_restore", "--file="+backup+".sql", backup)
	run("psql", "--no-psqlrc", "--single-transaction", "--set=ON_ERROR_STOP=1", "--command="+drop, "--file="+backup+".sql", pg.URL())
	r.meter("a", 6, 6)
	r.awaitMinutes("a|6")
}

// This is the runbook's restore, with a role and a view of finance's own in the dump.
func TestADumpRestoresIntoANewServer(t *testing.T) {
	t.Parallel()
	lost, fresh := testenv.Postgres(t, testenv.NoFsync()), testenv.Postgres(t, testenv.NoFsync())
	r := newRig(t, testenv.NATS(t), lost.URL())
	r.meter("a", 1, 2)
	check(t, r.connect().CatchUp(t.Context()))
	role, err := os.ReadFile("../../../deploy/finance-role.sql")
	check(t, err)
	r.Rows(t, string(role)+`CREATE VIEW mine AS SELECT sum(amount_micros) FROM ledger.entries; GRANT SELECT ON mine TO sandmeter_finance`)
	backup := filepath.Join(t.TempDir(), "ledger.dump")
	runTool(t, lost.Bin("pg_dump"), "-Fc", "-f", backup, lost.URL())
	r.meter("a", 3, 4)

	r = newRig(t, r.nats, fresh.URL())
	r.Rows(t, `CREATE ROLE sandmeter_finance`)
	runTool(t, fresh.Bin("pg_restore"), "--single-transaction", "-d", fresh.URL(), backup)
	r.start()
	r.awaitMinutes("a|4")
	r.Want(t, `SET ROLE sandmeter_finance; TABLE mine`, "7260")
}

func runTool(t *testing.T, program string, args ...string) {
	t.Helper()
	if out, err := exec.CommandContext(t.Context(), program, args...).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", program, err, out)
	}
}
