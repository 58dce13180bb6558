package main

import (
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/ledger/ledgertest"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	e2bstandin "github.com/sandmeter/sandmeter/internal/stack/standin/e2b"
	miosastandin "github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

func TestDoctorReportsWhatIsNotConfigured(t *testing.T) {
	d := setup(t)
	d.shows(d.do(1, "doctor", "--live").Stdout(),
		"^FAIL +settings +set E2B_API_KEY", "^skip +NATS", "^skip +files", "^skip +Postgres", "^skip +PostHog", "^skip +MIOSA", "^skip +E2B", "^FAIL +live")
}

func TestDoctorOnADeployment(t *testing.T) {
	d := setup(t)
	r := rig.New(t, rig.Options{})
	d = d.with(append(r.Env(), "DATABASE_URL="+r.DatabaseURL())...)
	d.shows(d.do(0, "doctor").Stdout(), "^warn +streams .*\n +To mend: Start the consumer", "^warn +Postgres .*\n +To mend: Start the settler")
	ledgertest.DB(r.DatabaseURL()).Rows(t, `DROP ROLE IF EXISTS tenant; CREATE ROLE tenant LOGIN PASSWORD 'hunter3'`)
	d.shows(d.with("DATABASE_URL="+r.DatabaseURL()+"&user=tenant&password=hunter3").do(1, "doctor").Stdout(), "^FAIL +Postgres .*CREATE SCHEMA ledger AUTHORIZATION tenant")

	r.Consumer()
	r.Settler()
	testenv.Eventually(t, "a clean bill of health", func() bool {
		return strings.HasSuffix(d.do(0, "doctor").Stdout(), "\n11 passed, 0 failed, 1 skipped.\n")
	})
	if n := r.MIOSA.Count(standin.CallCreate) + r.E2B.Count(standin.CallCreate) + len(r.PostHog.Events()); n > 0 {
		t.Errorf("without --live, %d sandboxes or events were made", n)
	}

	r.E2B.Set(func(s *e2bstandin.Switches) { s.ClockSkew = 9 * time.Minute })
	skewed := d.with("NATS_URL="+r.NATS.Skewed(t, 10*time.Minute)).do(0, "doctor").Stdout()
	for whose, want := range map[string]time.Duration{"this machine": 10 * time.Minute, "e2b": time.Minute} {
		behind, err := time.ParseDuration(d.shows(skewed, "^warn +clocks .*the clock of "+whose+` is (\S+) behind NATS's`))
		d.must(err)
		// A measurement is good to half its round trip, and doctor allows 3 s for all of them.
		if (behind - want).Abs() > 1500*time.Millisecond {
			t.Errorf("the clock of %s is said to be %s behind, want %s", whose, behind, want)
		}
	}

	wrongPassword := strings.Replace(r.DatabaseURL(), "sandmeter:", "sandmeter:hunter2", 1)
	sick := d.with("NATS_URL=nats://ada:hunter2@"+testenv.FreeAddr(t), "DATABASE_URL="+wrongPassword, "ROLLOUT_FLAG=misspelt",
		"MIOSA_API_KEY=msk_hunter2", "E2B_API_URL=http://"+testenv.FreeAddr(t), "SESSION_LEASE=0s",
		"WORKSPACE_STORE=s3://bucket/prefix", "AWS_ENDPOINT_URL=http://"+testenv.FreeAddr(t), "AWS_ACCESS_KEY_ID=ada", "AWS_SECRET_ACCESS_KEY=hunter2").do(1, "doctor")
	const mend = `(?:.*\n)+? +To mend: .*`
	d.shows(sick.Stdout(), "^FAIL +settings +SESSION_LEASE", "^FAIL +NATS"+mend+"NATS_URL", "^FAIL +Postgres"+mend+"password in DATABASE_URL",
		"^FAIL +PostHog"+mend+"ROLLOUT_FLAG", "^FAIL +MIOSA"+mend+"MIOSA_API_KEY", "^FAIL +E2B"+mend+"E2B_API_URL", "^FAIL +files"+mend+"AWS_ENDPOINT_URL")
	d.hides(sick.Output(), "hunter2", r.E2B.Key(), r.PostHog.Key())
}

// allDestroyed also requires that something was made, and under a mark that no consumer has.
func (d *machine) allDestroyed(accounts ...[]standin.Sandbox) {
	d.Helper()
	for _, made := range accounts {
		if len(made) == 0 {
			d.Error("no sandbox was made")
		}
		for _, sandbox := range made {
			d.equal("the state of "+sandbox.ID, string(sandbox.State), string(standin.StateDestroyed))
			d.shows(sandbox.Metadata["sandmeter_deployment"], "^doctor-")
		}
	}
}

func TestLiveDoctor(t *testing.T) {
	d, miosa, e2b := setup(t).providers()
	report := d.do(0, "doctor", "--live").Stdout()
	d.shows(report, `(?s)\nMIOSA\n.*^ok +terminal close.*\nE2B\n.*^ok +terminal close`,
		`record form +bare`, `stream form +"stdout" events with keys \["line"\]; newlines are kept; ends with "exit"`,
		`long exec timeout +24 hours`, `dropped stream +the command runs on`, `duplicate name +refused with HTTP 409`,
		`^seen +price +small costs \$0.089262`, `usage, running +the counters move`, `usage, paused +the counters stand still`,
		`usage, resumed +the counters carry on`, `usage, destroyed +still readable`, `destroy +the reply gives a total`,
		`record, destroyed +still readable`, `destroyed name +accepted`,
		`envd version +"\d+\.\d+`, `idempotency key +honoured`, `without events +an empty list`, `pause event +there at the first look`,
		`execution_time +the same as`, `^seen +kill event`, `^\? +invoice`)
	d.hides(report, miosa.Key(), e2b.Key())
	d.allDestroyed(miosa.Sandboxes(), e2b.Sandboxes())
}

func TestLiveDoctorAlwaysCleansUp(t *testing.T) {
	on := func(call standin.Call, fault standin.Fault) func(standin.Request) standin.Fault {
		return func(r standin.Request) standin.Fault {
			if r.Call == call {
				return fault
			}
			return standin.Fault{}
		}
	}
	for name, hook := range map[string]func(standin.Request) standin.Fault{
		"the create's reply is lost": on(standin.CallCreate, standin.Fault{LoseReply: true}),
		"the create lands late":      on(standin.CallCreate, standin.Fault{Status: http.StatusGatewayTimeout, Late: time.Second}),
	} {
		t.Run(name, func(t *testing.T) {
			d, miosa, e2b := setup(t).providers()
			miosa.SetFault(hook)
			e2b.SetFault(hook)
			d.shows(d.do(1, "doctor", "--live").Stdout(), "^FAIL +create", "^ok +clean-up +destroyed")
			d.allDestroyed(miosa.Sandboxes(), e2b.Sandboxes())
		})
	}
	for _, call := range []standin.Call{standin.CallCreate, standin.CallExec} {
		t.Run("Ctrl-C during "+string(call), func(t *testing.T) {
			d, miosa, e2b := setup(t).providers()
			var held atomic.Int64
			gate := make(chan struct{})
			for _, setFault := range []func(func(standin.Request) standin.Fault){miosa.SetFault, e2b.SetFault} {
				var once atomic.Bool
				setFault(func(r standin.Request) standin.Fault {
					if r.Call != call || once.Swap(true) {
						return standin.Fault{}
					}
					held.Add(1)
					return standin.Fault{LateUntil: gate}
				})
			}
			doctor := d.start("doctor", "--live")
			testenv.Eventually(t, "both providers to be called", func() bool { return held.Load() == 2 })
			doctor.Interrupt()
			close(gate)
			d.ends(doctor, 130)
			d.allDestroyed(miosa.Sandboxes(), e2b.Sandboxes())
		})
	}
	t.Run("or names what is left", func(t *testing.T) {
		d, miosa, _ := setup(t).providers()
		miosa.Set(func(s *miosastandin.Switches) { s.BootFails = true })
		miosa.SetFault(on(standin.CallDestroy, standin.Fault{Status: http.StatusForbidden}))
		report := d.with("E2B_API_KEY=", "ACQUIRE_TIMEOUT=4s").do(1, "doctor", "--live").Stdout()
		d.shows(report, "^FAIL +clean-up +could not destroy "+miosa.Sandboxes()[0].ID+".*\n +To mend")
	})
}
