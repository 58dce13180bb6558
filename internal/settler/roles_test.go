package settler_test

import (
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/internal/ledger/ledgertest"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// schemaOwner gives the URL of a new role, as a managed Postgres would have it: it may
// create nothing in the database. It owns the schema ledger if withSchema is set.
func schemaOwner(t *testing.T, database string, withSchema bool) string {
	role := "owner_" + strings.ToLower(rand.Text())
	admin := ledgertest.DB(database)
	admin.Rows(t, fmt.Sprintf(`CREATE ROLE %[1]s LOGIN PASSWORD '%[1]s'; REVOKE ALL ON SCHEMA public FROM PUBLIC`, role))
	if withSchema {
		admin.Rows(t, `CREATE SCHEMA ledger AUTHORIZATION `+role)
	}
	u, err := url.Parse(database)
	must(t, err)
	u.User = url.UserPassword(role, role)
	return u.String()
}

// monthEnd uses each verb that touches Postgres.
func (d *deployment) monthEnd() {
	d.t.Helper()
	d.post("settler import testdata/before-reprice.jsonl")
	d.post("settler reprice --rates testdata/rates-miosa-higher.json --from 2026-10-10 --to 2026-10-10 --apply")
	d.post("settler adjust --id 'CN/7' --user late --usd -1 --for 2026-10 --reason Outage")
	d.post("settler close --month 2026-10 --apply", "$3.00 in all")
	d.run("settler report --month 2026-10 --basis usage", 0, "3.000000", "!warning")
	d.run("settler archive", 0, "Archived 6 events")
	d.run("settler replay", 0, "differences mended: 0")
}

func TestARoleWithoutTheSchemaIsToldWhatToAskForAndThenNeedsNoMore(t *testing.T) {
	t.Parallel()
	database := testenv.Database(t)
	d := newDeployment(t, testenv.NATS(t), schemaOwner(t, database, false))
	addr := testenv.FreeAddr(t)
	settler := testenv.Start(t, d.binary, slices.Concat(d.env, []string{"HTTP_ADDR=" + addr}))
	var remedy []string
	testenv.Eventually(t, "/readyz and the log name the remedy", func() bool {
		response, err := (&http.Client{Timeout: testenv.Patience}).Get("http://" + addr + "/readyz")
		if err != nil {
			return false
		}
		defer response.Body.Close()
		body, _ := io.ReadAll(response.Body) // what is missing is asked for again
		remedy = strings.Split(string(body), `"`)
		return response.StatusCode == http.StatusServiceUnavailable && len(remedy) == 3 && strings.Contains(settler.Output(), "CREATE SCHEMA ledger AUTHORIZATION")
	})
	ledgertest.DB(database).Rows(t, remedy[1])
	d.awaitSettled()
	d.monthEnd()
}
