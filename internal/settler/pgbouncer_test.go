//go:build pgbouncer

package settler_test

import (
	"fmt"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger/ledgertest"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// startPgBouncer pools a database by transaction, and gives its URL there. Three
// server connections taken in turn mean that no client can count on keeping one.
func startPgBouncer(t *testing.T, database string) string {
	u, err := url.Parse(database)
	must(t, err)
	password, _ := u.User.Password()
	addr := testenv.FreeAddr(t)
	host, port, err := net.SplitHostPort(addr)
	must(t, err)
	config := filepath.Join(t.TempDir(), "pgbouncer.ini")
	ini := fmt.Sprintf(`[databases]
* = host=%s port=%s user=%s password=%s
[pgbouncer]
listen_addr = %s
listen_port = %s
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 3
min_pool_size = 3
server_round_robin = 1
`, u.Hostname(), u.Port(), u.User.Username(), password, host, port)
	if os.Geteuid() == 0 {
		ini += "user = nobody\n" // It does not run as root.
	}
	must(t, os.WriteFile(config, []byte(ini), 0o600))
	testenv.Start(t, "pgbouncer", nil, config)
	u.Host = addr
	testenv.Eventually(t, "PgBouncer answers", func() bool {
		_, err := ledgertest.DB(u.String()).Try(t.Context(), `SELECT 1`)
		return err == nil
	})
	return u.String()
}

func TestPgBouncerInTransactionModeServesEveryVerb(t *testing.T) {
	database := schemaOwner(t, testenv.Database(t), true)
	d := newDeployment(t, testenv.NATS(t), startPgBouncer(t, database))
	d.startSettler()
	d.monthEnd()
	for range 3 {
		var verbs []*testenv.Process
		for _, verb := range []string{"report --month 2026-10", "report --month 2026-10 --format focus", "archive", "close --month 2026-11", "replay --check", "replay"} {
			verbs = append(verbs, d.start("settler "+verb))
		}
		for _, p := range verbs {
			if p.Wait() != 0 {
				t.Fatal(p.Output())
			}
		}
	}
	d.importReadings([]events.Reading{minuteOn("a", 1, time.November, 3)})
	if log := d.settler.Output(); strings.Contains(log, "cannot settle") {
		t.Fatalf("the settler had to try again:\n%s", log)
	}
}
