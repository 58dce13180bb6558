package main

import (
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

func TestUpOnStandIns(t *testing.T) {
	d := setup(t).with("POSTHOG_API_KEY=phc_real", "POSTHOG_SECRET_KEY=phx_real", onMIOSA)
	up := d.up()
	natsAddr := d.shows(up.Stdout(), "on stand-ins", `NATS_URL=nats://\w{20,}@(127\.0\.0\.1:\d+)$`)
	if nc, err := nats.Connect("nats://" + natsAddr); err == nil {
		nc.Close()
		t.Error("NATS let a client in without the token")
	}
	for _, name := range []string{"stack.json", "running.json", "env", "postgres/password"} {
		info, err := os.Stat(filepath.Join(d.home, "stand-ins", name))
		d.must(err)
		d.equal("the mode of "+name, info.Mode().String(), "-rw-------")
	}
	d.shows(d.do(1, "up").Stderr(), "already running")

	d.shows(d.do(0, "run", "--user", "ada", "--label", "team=a,b", "echo kept > note").Stderr(), "stand-in", "on miosa:")
	testenv.Eventually(t, "the charge to be settled", func() bool {
		return d.query(up, "SELECT min(labels->>'team') FROM ledger.entries WHERE user_id = 'ada' AND amount_micros > 0") == "a,b"
	})
	page, err := http.Get(d.shows(up.Stdout(), `Finance page +(\S+)`))
	d.must(err)
	body, _ := io.ReadAll(page.Body)
	d.must(page.Body.Close())
	d.shows(string(body), ">ada<")

	d.shows(d.do(0, "provider", "drain", "MIOSA").Stdout(), "^miosa +drained since", "^e2b +enabled$")
	testenv.Eventually(t, "sessions to fall back", func() bool {
		return strings.Contains(d.do(0, "run", "true").Stderr(), "miosa could not deliver")
	})
	doctor := d.do(0, "doctor").Stdout()
	d.shows(doctor, "running `sandmeter up`", "^ok +NATS", "^ok +files", "^ok +consumers", "^ok +Postgres", "^ok +PostHog .* is true", "^ok +MIOSA", "^ok +E2B", "^warn +switches +miosa")
	d.hides(doctor, d.shows(up.Stdout(), `nats://(\w+)@`), d.shows(up.Stdout(), `sandmeter:(\w+)@`))
	sourced := d.with(d.shows(up.Stdout(), `(NATS_URL=\S+)`), d.shows(up.Stdout(), `(DATABASE_URL=\S+)`))
	d.shows(sourced.do(0, "doctor").Stdout(), "running `sandmeter up`", "^ok +MIOSA")
	d.hides(d.with("NATS_URL=nats://"+testenv.FreeAddr(t), "POSTHOG_API_KEY=", "POSTHOG_SECRET_KEY=").do(1, "doctor").Stdout(), "running `sandmeter up`")
	d.do(0, "provider", "enable", "miosa")
	d.shows(d.do(0, "provider").Stdout(), "^miosa +enabled since")

	if len(d.processes()) == 0 {
		t.Fatal("the search for processes finds none while the stack runs")
	}
	d.stop(up)
	d.nothingIsLeft()
	d.equal("stderr", up.Stderr(), "")

	again := d.up()
	d.equal("the addresses after a restart", d.shows(again.Stdout(), `(?s)NATS_URL.*Metrics`), d.shows(up.Stdout(), `(?s)NATS_URL.*Metrics`))
	d.equal("ada's sandbox", d.query(again, "SELECT state FROM ledger.sandbox_totals WHERE user_id = 'ada'"), "paused")
	d.equal("the note", d.do(0, "run", "--user", "ada", "cat note").Stdout(), "kept\n")
	d.stop(again)
}

func TestUpAfterKill(t *testing.T) {
	d := setup(t).with(onMIOSA)
	up := d.up()
	d.do(0, "run", "echo kept > note")
	up.Kill()
	testenv.Eventually(t, "its processes to end", func() bool { return len(d.processes()) == 0 })

	// Another program now has the port that the stale file names.
	addr := d.shows(up.Stdout(), `NATS_URL=\S+@(\S+)`)
	squatter, err := net.Listen("tcp", addr)
	d.closes(squatter, err)
	d.shows(d.do(1, "provider", "status").Stderr(), "set NATS_URL")
	d.equal("the note", d.do(0, "run", "cat note").Stdout(), "kept\n")

	page := testenv.FreeAddr(t)
	again := d.up("--web-port", strings.TrimPrefix(page, "127.0.0.1:"))
	d.hides(again.Stdout(), addr)
	d.equal("the page", d.shows(again.Stdout(), `Finance page +http://(\S+)/`), page)
	d.equal("sessions in the ledger", d.query(again, "SELECT count(*) FROM ledger.session_totals WHERE amount_micros > 0"), "2")
	d.stop(again)
}

func TestUpOnRealProviders(t *testing.T) {
	d := setup(t)
	d.do(0, "run", "--user", "pretend", "true")
	live, miosa, e2b := d.providers()
	up := live.up()
	deployment := d.shows(up.Stdout(), "real sandboxes from MIOSA and E2B", `deployment "(local-\w+)"`)

	d.shows(d.do(1, "provider", "break", "miosa").Stderr(), "on real providers")
	d.hides(d.do(0, "run", "--user", "idle", "--provider", "miosa", "true").Stderr(), "stand-in")
	d.await(d.start("run", "--user", "busy", "--provider", "e2b", "echo started; sleep 600"), "started")
	testenv.Eventually(t, "a charge", func() bool { return d.query(up, "SELECT count(*) FROM ledger.entries WHERE user_id = 'idle'") != "0" })
	d.equal("stand-in charges", d.query(up, "SELECT count(*) FROM ledger.entries WHERE user_id = 'pretend'"), "0")
	announced, err := os.ReadFile(filepath.Join(d.home, "live", "running.json"))
	d.must(err)
	d.hides(string(announced)+up.Output(), miosa.Key(), e2b.Key())

	d.stop(up)
	idle, busy := miosa.Sandboxes()[0], e2b.Sandboxes()[0]
	d.equal("the mark", idle.Metadata["sandmeter_deployment"], deployment)
	d.equal("the idle sandbox", string(idle.State), string(standin.StatePaused))
	d.shows(up.Stderr(), "e2b:"+busy.ID+` of user "busy" is still running`)
	d.hides(up.Stderr(), idle.ID)
}

func TestBadSettingsStopTheStart(t *testing.T) {
	d := setup(t)
	bad := d.with("METER_INTERVAL=1ms", "CLOUD_SANDBOX_PROVIDER=modal")
	d.shows(bad.do(1, "up").Stderr(), "METER_INTERVAL must be", "CLOUD_SANDBOX_PROVIDER must be")
	d.shows(bad.do(125, "run", "true").Stderr(), "METER_INTERVAL must be", "CLOUD_SANDBOX_PROVIDER must be")
	d.shows(d.do(1, "up", "--http-addr", ":0").Stderr(), "loopback only")
	d.shows(d.do(2, "provider", "drain", "modal").Stderr(), "miosa or e2b")
	d.shows(d.do(2, "run", "--budget", "1,5", "--label", "x", "--provider", "modal", "true").Stderr(), "--budget", "--label", "provider")
	d.shows(d.do(2, "run", "--").Stderr(), "command")
	d.shows(d.do(2, "shell").Stderr(), "needs a terminal")
	d.nothingIsLeft()
}
