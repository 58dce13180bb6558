package demo

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
	"github.com/sandmeter/sandmeter/internal/wait"
)

const (
	userID    = "demo-user"
	sessionID = "demo-session"
	margin    = "   "
)

// story holds what one scene leaves to the next.
type story struct {
	w       io.Writer
	miosa   *miosa.Server
	agent   *client.Client
	records *store.Records
	settler *settle.Conn

	session *client.Session
	crashed time.Time
	cost    client.Cost
	table   string
	// settled is how far the ledger had read the stream at the last look.
	settled uint64
}

func (t *story) say(format string, args ...any) {
	for line := range strings.Lines(fmt.Sprintf(format, args...) + "\n") {
		fmt.Fprint(t.w, margin, line)
	}
}

// transcript shows a command's output as it comes.
type transcript struct {
	*story
	rest []byte
}

func (t *transcript) Write(p []byte) (int, error) {
	t.rest = append(t.rest, p...)
	for {
		line, rest, whole := bytes.Cut(t.rest, []byte("\n"))
		if !whole {
			return len(p), nil
		}
		t.say("| %s", line)
		t.rest = rest
	}
}

func (t *story) exec(ctx context.Context, line, provider string) (*client.Result, error) {
	t.say("$ %s", line)
	result, err := t.session.Exec(ctx, client.Command{Line: line}, client.Output{Stdout: &transcript{story: t}})
	if err != nil {
		return nil, err
	}
	if code := result.Exec.ExitCode; code == nil || *code != 0 || result.Sandbox.Provider != provider {
		return nil, fmt.Errorf("the command should have succeeded on %s, but ended as %s on %s: %s", provider, result.Exec.Status, result.Sandbox.Provider, result.Exec.Stderr)
	}
	t.say("Ran on %s. The session has cost %s so far.", result.Sandbox.Identity, finance.Dollars(result.Cost.TotalMicros))
	return result, nil
}

func (t *story) workOnMIOSA(ctx context.Context) (err error) {
	if t.session, err = t.agent.Acquire(ctx, userID, client.SessionOptions{ID: sessionID}); err != nil {
		return err
	}
	result, err := t.exec(ctx, `for n in 1 2 3; do echo "step $n of 5"; sleep 1; done | tee work.txt`, client.MIOSA)
	if err != nil {
		return err
	}
	box, written := state.Ref{Provider: result.Sandbox.Provider, ID: result.Sandbox.ID}, time.Now()
	for poll := wait.Poll.Backoff(); poll.Wait(ctx); {
		rec, err := t.records.Read(ctx, userID)
		if err != nil {
			return err
		}
		if rec.CheckpointsOf(state.DefaultWorkspace).CopyIn(box).Saved.UTC().After(written) {
			t.say("Unasked, Sandmeter copies what changed out of the sandbox: every second here, every 30 by default.")
			return nil
		}
	}
	return fmt.Errorf("wait for a checkpoint: %w", ctx.Err())
}

func (t *story) breakMIOSA(context.Context) error {
	t.miosa.Set(func(s *miosa.Switches) { s.Usage = miosa.UsageFails })
	t.miosa.SetFault(func(r standin.Request) standin.Fault {
		if r.Call == standin.CallCreate {
			return standin.Fault{Status: http.StatusServiceUnavailable}
		}
		return standin.Fault{}
	})
	t.say("The sandbox crashes, new ones are refused, and MIOSA can no longer say what was used.")
	t.crashed = time.Now()
	return t.miosa.Break(t.session.Sandbox().ID)
}

func (t *story) workOnE2B(ctx context.Context) error {
	result, err := t.exec(ctx, `for n in 4 5; do echo "step $n of 5"; sleep 1; done >>work.txt; cat work.txt`, client.E2B)
	if err != nil {
		return err
	}
	restored := result.Sandbox.Restored
	if restored == nil || strings.Count(result.Exec.Stdout, "step") != 5 {
		return fmt.Errorf("the first steps should have been restored on E2B: %s", result.Sandbox.CheckpointError)
	}
	t.say("The result says that it fell back from %s, with the files as they were %.1f s before the crash.",
		result.Sandbox.FallbackFrom, max(t.crashed.Sub(restored.CheckpointAt), 0).Seconds())
	return nil
}

// finish destroys the sandboxes, so that no idle time is added while the ledger is read.
func (t *story) finish(ctx context.Context) (err error) {
	if _, err = t.agent.Terminate(ctx, userID); err != nil {
		return err
	}
	if t.cost, err = t.session.Usage(ctx); err != nil {
		return err
	}
	for _, share := range t.cost.BySandbox {
		t.say("%-5s  %-9s for %s", share.Provider, finance.Dollars(share.AmountMicros), finance.Duration(share.RunningMS))
	}
	t.say("%-5s  %s", "total", finance.Dollars(t.cost.TotalMicros))
	return nil
}

func (t *story) showLedger(ctx context.Context) error {
	// The last readings are on their way through the stream, and a correction may follow them.
	for ; ; time.Sleep(100 * time.Millisecond) {
		table, agrees, err := t.readLedger(ctx)
		if err != nil {
			return fmt.Errorf("wait for the ledger to hold both charges: %w", err)
		}
		if agrees {
			t.table = table
			t.say("%s", table)
			t.say("MIOSA's charge is there although MIOSA cannot report it: Sandmeter meters by its own clock.")
			return nil
		}
	}
}

// readLedger gives the session's rows as a table, and whether they are two charges that add up to its cost and time.
func (t *story) readLedger(ctx context.Context) (table string, agrees bool, err error) {
	if err := t.settler.CatchUp(ctx); err != nil {
		return "", false, err
	}
	bySandbox, err := ledger.ParseGrouping("sandbox")
	if err != nil {
		return "", false, err
	}
	const row = "%-8s  %-36s  %7s  %10s"
	rows := []string{fmt.Sprintf(row, "provider", "sandbox", "running", "amount")}
	var charges []client.Micros
	var total client.Micros
	var runningMS int64
	selection := ledger.Selection{Start: time.Now().Add(-time.Hour), End: time.Now().Add(time.Hour), Basis: ledger.BasisUsage, User: userID, Session: new(sessionID)}
	err = t.settler.Ledger.Read(ctx, func(snapshot *ledger.Snapshot) error {
		t.settled = snapshot.State.StreamSeq
		return snapshot.Subtotals(ctx, selection, bySandbox, func(s ledger.Subtotal) error {
			rows = append(rows, fmt.Sprintf(row, *s.Keys[0], *s.Keys[1], finance.Duration(s.RunningMS), "$"+s.Amount.USD()))
			charges, total, runningMS = append(charges, s.Amount), total+s.Amount, runningMS+s.RunningMS
			return nil
		})
	})
	if err != nil {
		return "", false, err
	}
	cost, err := t.session.Usage(ctx)
	for _, share := range cost.BySandbox {
		runningMS -= share.RunningMS
	}
	rows = append(rows, fmt.Sprintf(row, "total", "", "", "$"+total.USD()))
	return strings.Join(rows, "\n"), len(charges) == 2 && slices.Min(charges) > 0 && total == cost.TotalMicros && runningMS == 0, err
}

func (t *story) replay(ctx context.Context) error {
	shown := t.settled
	replayed, err := t.settler.Replay(ctx, func(_, _ uint64) {})
	if err != nil {
		return err
	}
	table, _, err := t.readLedger(ctx)
	if err != nil {
		return err
	}
	t.say("%s", table)
	switch {
	case t.settled == shown && (replayed.Total > 0 || table != t.table):
		// Had more events come meanwhile, the replay would rightly have added them.
		return fmt.Errorf("the replay changed the ledger (differences: %d)", replayed.Total)
	case table != t.table:
		t.say("A late correction was booked after step 5, and before the replay.")
	}
	t.say("Replayed %d events. The totals are the same.", replayed.Messages)
	return nil
}
