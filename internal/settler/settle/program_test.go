package settle_test

import (
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/sandmeter/sandmeter/internal/ledger/ledgertest"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// program starts the settler binary. Later settings overrule earlier ones.
func (r *rig) program(env []string, args ...string) *testenv.Process {
	base := []string{"NATS_URL=" + r.cfg.NATS.URL, "DATABASE_URL=" + r.cfg.DatabaseURL, "HTTP_ADDR=" + testenv.FreeAddr(r.t), "NATS_REPLICAS=", "LOG_LEVEL=", "TZ=Asia/Kathmandu"}
	return testenv.Start(r.t, testenv.Build(r.t, "settler"), append(base, env...), args...)
}

func wantExit(t *testing.T, p *testenv.Process, code int, text string) {
	t.Helper()
	if got := p.Wait(); got != code || !strings.Contains(p.Output(), text) {
		t.Fatalf("exit code %d, want %d and %q in:\n%s", got, code, text, p.Output())
	}
}

func withLogin(t *testing.T, address, user, password string) string {
	u, err := url.Parse(address)
	check(t, err)
	u.User = url.UserPassword(user, password)
	return u.String()
}

// The test holds up the sums, so that each settler is caught with its entries written and not committed.
func TestASettlerKilledOrFrozenInATransactionChargesNothingTwice(t *testing.T) {
	r := setup(t)
	check(t, r.connect().CatchUp(t.Context()))
	blocker, err := pgx.Connect(t.Context(), string(r.DB))
	check(t, err)
	defer func() { check(t, blocker.Close(t.Context())) }()
	catch := func(first, last int64, fault func(*testenv.Process)) *testenv.Process {
		_, err := blocker.Exec(t.Context(), `BEGIN; LOCK ledger.entry_sums IN SHARE MODE`)
		check(t, err)
		r.meter("a", first, last)
		p := r.program(nil)
		r.await(`SELECT count(*) FROM pg_locks JOIN pg_database d ON d.oid = database
			WHERE datname = current_database() AND relation = 'ledger.entry_sums'::regclass AND NOT granted`, "1")
		fault(p)
		_, err = blocker.Exec(t.Context(), `ROLLBACK`)
		check(t, err)
		return p
	}
	catch(1, 5, (*testenv.Process).Kill)
	frozen := catch(6, 10, func(p *testenv.Process) { p.Signal(syscall.SIGSTOP) })
	successor := r.start()
	r.awaitMinutes("a|10")
	successor.stop()

	frozen.Signal(syscall.SIGCONT)
	r.meter("a", 11, 12)
	r.awaitMinutes("a|12")
	frozen.Signal(syscall.SIGTERM)
	wantExit(t, frozen, 0, "")
}

func TestVerbsFromAMissingSettingToARecoveredStream(t *testing.T) {
	r := setup(t)
	wantExit(t, r.program([]string{"DATABASE_URL="}), 1, "set DATABASE_URL")
	r.settled()
	role, err := os.ReadFile("../../../deploy/finance-role.sql")
	check(t, err)
	r.Rows(t, string(role)+`DROP ROLE IF EXISTS auditor; CREATE ROLE auditor LOGIN PASSWORD 'auditor' IN ROLE sandmeter_finance`)
	readOnly := []string{"DATABASE_URL=" + withLogin(t, r.cfg.DatabaseURL, "auditor", "auditor")}

	wantExit(t, r.program(readOnly, "replay", "--check"), 0, "matches")
	r.Tamper(t, `DELETE FROM ledger.entry_rows WHERE sandbox_id = 'b'`)
	wantExit(t, r.program(readOnly, "replay", "--check"), 1, "e2b:b  entries: 2 missing")
	wantExit(t, r.program(readOnly, "replay"), 1, "permission denied")
	wantExit(t, r.program(nil, "replay"), 0, "read 8 of 8")

	r.recreateStream()
	wantExit(t, r.program(nil, "replay"), 1, "settler import")
	archive := r.program(append(readOnly, "NATS_URL=nats://"+testenv.FreeAddr(t)), "archive")
	wantExit(t, archive, 0, "Archived 6 events")
	file := filepath.Join(t.TempDir(), "events.jsonl")
	check(t, os.WriteFile(file, []byte(archive.Stdout()), 0o600))
	piped := testenv.Start(t, "/bin/sh", []string{"NATS_URL=" + r.cfg.NATS.URL}, "-c", `cat "$0" | "$1" import -`, file, testenv.Build(t, "settler"))
	wantExit(t, piped, 0, "Imported 6 events")
	wantExit(t, r.program(nil, "import", file), 0, "Nothing to import")
	wantExit(t, r.program(nil, "replay", "--check"), 0, "matches")
}

func TestCheckSaysWhenTheLedgerIsBehind(t *testing.T) {
	r := setup(t)
	r.settled()
	r.meter("c", 1, 2)
	wantExit(t, r.program(nil, "replay", "--check"), 0, "Checked 8 of 10 messages. The ledger matches the stream that far, and is behind it.")
}

func TestTheShippedNATSUsersCanSettleAndImport(t *testing.T) {
	for _, user := range []string{"AGENT", "CONSUMER", "SETTLER", "FINANCE", "IMPORTER"} {
		t.Setenv("NATS_"+user+"_PASSWORD", "secret")
	}
	srv := testenv.NATS(t, testenv.ConfigFile("../../../deploy/nats.conf"))
	r := &rig{DB: ledgertest.DB(testenv.Database(t)), t: t}
	r.cfg.DatabaseURL, r.cfg.NATS.URL = string(r.DB), withLogin(t, srv.URL(), "settler", "secret")
	s := r.start()
	s.awaitPage("/readyz", http.StatusOK)
	conn := r.connect()

	r.cfg.NATS.URL = withLogin(t, srv.URL(), "importer", "secret")
	r.wantImport(string(ledgertest.Body(ledgertest.Minute("a", 1))), 1, 0)
	r.awaitMinutes("a|1")
	r.replay(conn)
	if s.said("NATS reported an error") {
		t.Fatal("the settler tried something that it may not")
	}
}

func TestTheManualsEventsSettle(t *testing.T) {
	r := setup(t)
	page, err := os.ReadFile("../../../docs/ledger.md")
	check(t, err)
	for _, example := range regexp.MustCompile("(?s)```json\n(.*?)```").FindAllSubmatch(page, -1) {
		r.publish(example[1])
	}
	check(t, r.connect().CatchUp(t.Context()))
	r.Want(t, `SELECT kind, amount_usd FROM ledger.entries ORDER BY 1; TABLE ledger.gaps`,
		"adjustment|-1.500000", "compute|0.001815")
}
