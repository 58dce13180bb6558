//go:build slow

package faulttest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// prices are the published ones, in billionths of a dollar an hour.
var prices = map[string]struct{ vcpu, gib int64 }{
	events.MIOSA: {27_216_000, 8_707_500},
	events.E2B:   {50_400_000, 16_200_000},
}

// slackPerRun is the error allowed for each true run. E2B gives the times of its runs, and MIOSA does not.
var slackPerRun = map[string]time.Duration{events.E2B: time.Second, events.MIOSA: meterInterval}

// slackPerLostRun is added for a run whose end E2B has no record of. That end is known only to lie
// between two lists, and an unplugged provider or a busy machine can put them this far apart.
const slackPerLostRun = acquireTimeout

// account is a sandbox as it truly was, beside its row of the ledger.
type account struct {
	cloud *cloud
	truth standin.Sandbox
	// users are those whose results name it.
	users []string
	// booked is nil if the ledger has no row.
	booked *booked
}

type booked struct {
	Provider, SandboxID, UserID string
	State                       events.State
	RunningMS, AmountMicros     int64
}

func (w *world) accounts() (all []account) {
	var totals []*booked
	testenv.Eventually(w.t, "the ledger's totals", func() bool {
		rows, _ := w.DB().Query(context.Background(),
			"SELECT provider, sandbox_id, user_id, state, running_ms::bigint, amount_micros::bigint FROM ledger.sandbox_totals")
		var err error
		totals, err = pgx.CollectRows(rows, pgx.RowToAddrOfStructByPos[booked])
		return err == nil
	})
	for _, c := range w.clouds {
		for _, truth := range c.Sandboxes() {
			a := account{cloud: c, truth: truth, users: w.agent.users[truth.ID]}
			if i := slices.IndexFunc(totals, func(b *booked) bool { return b.Provider == c.name && b.SandboxID == truth.ID }); i >= 0 {
				a.booked = totals[i]
				totals = slices.Delete(totals, i, i+1)
			}
			all = append(all, a)
		}
	}
	for _, b := range totals {
		all = append(all, account{cloud: w.cloud(b.Provider), truth: standin.Sandbox{ID: b.SandboxID}, booked: b})
	}
	return all
}

// excess is how much more time was charged than ran.
func (a account) excess() time.Duration {
	return time.Duration(a.booked.RunningMS)*time.Millisecond - a.truth.RunningTime()
}

func (a account) slack() time.Duration {
	return time.Duration(len(a.truth.Runs))*slackPerRun[a.cloud.name] + time.Duration(a.truth.LostRuns)*slackPerLostRun
}

// due is the ledger's own time at the published price, to the nearest micro.
func (a account) due() int64 {
	price := prices[a.cloud.name]
	perHour := int64(a.truth.VCPUs)*price.vcpu + int64(a.truth.MemoryMB)*price.gib/1024
	const divisor = 1000 * 3_600_000 // nanos in a micro, times milliseconds in an hour
	return (a.booked.RunningMS*perHour + divisor/2) / divisor
}

func (a account) problem() string {
	switch {
	case a.truth.State == "":
		return "is in the ledger, but was never made"
	case a.truth.State == standin.StateRunning:
		return "was left running"
	case a.booked == nil && len(a.truth.Runs) == 0:
		return ""
	case a.booked == nil:
		return fmt.Sprintf("ran for %s and is not in the ledger", a.truth.RunningTime())
	case a.booked.State == events.StateRunning:
		return "has stopped, but is running by the ledger"
	case slices.ContainsFunc(a.users, func(user string) bool { return user != a.booked.UserID }):
		return fmt.Sprintf("is charged to %s, and was given to %v", a.booked.UserID, a.users)
	case a.excess().Abs() > a.slack():
		return fmt.Sprintf("ran for %s and is charged %d ms, which is off by more than %s", a.truth.RunningTime(), a.booked.RunningMS, a.slack())
	case a.booked.AmountMicros != a.due():
		return fmt.Sprintf("is charged %d micros for %d ms, which cost %d", a.booked.AmountMicros, a.booked.RunningMS, a.due())
	}
	return ""
}

func (w *world) judgeLedger() {
	accounts := w.accounts()
	for _, a := range accounts {
		if problem := a.problem(); problem != "" {
			w.failSandbox(a, problem)
		} else if alive := a.cloud.Processes(a.truth.ID); len(alive) > 0 {
			w.failSandbox(a, fmt.Sprintf("still has processes: %.400s", fmt.Sprintf("%+v", alive)))
		}
	}
	for _, c := range w.clouds {
		w.summarizeTime(c, accounts)
	}
	for _, view := range []string{"gaps", "rejected_events"} {
		rows, _ := w.DB().Query(context.Background(), "SELECT left(v::text, 300) FROM ledger."+view+" v")
		found, err := pgx.CollectRows(rows, pgx.RowTo[string])
		if len(found) > 0 {
			err = errors.Join(err, fmt.Errorf("ledger.%s has %d rows, the first being %s", view, len(found), found[0]))
		}
		if err != nil {
			w.t.Error(err)
		}
	}
	check := testenv.Start(withoutLogs{w.t}, testenv.Build(w.t, "settler"), []string{"NATS_URL=" + w.NATSURL(), "DATABASE_URL=" + w.DatabaseURL()}, "replay", "--check")
	if check.Wait() != 0 {
		w.t.Errorf("replay --check failed:\n%s", tail(check.Output()))
		return
	}
	w.t.Log("replay --check:", strings.TrimSpace(check.Stdout()))
}

func (w *world) summarizeTime(c *cloud, accounts []account) {
	var sandboxes, runs int
	var ran, excess, worst time.Duration
	for _, a := range accounts {
		if a.cloud == c && a.booked != nil && len(a.truth.Runs) > 0 {
			sandboxes, runs, ran, excess = sandboxes+1, runs+len(a.truth.Runs), ran+a.truth.RunningTime(), excess+a.excess()
			worst = max(worst, a.excess().Abs()/time.Duration(len(a.truth.Runs)))
		}
	}
	if sandboxes == 0 {
		w.t.Errorf("no sandbox ran on %s", c.name)
	}
	w.t.Logf("%s: %d sandboxes, %d runs, %.1f s of running; the ledger is off by %+.3f s in all, and at worst by %.3f s a run",
		c.name, sandboxes, runs, ran.Seconds(), excess.Seconds(), worst.Seconds())
}
