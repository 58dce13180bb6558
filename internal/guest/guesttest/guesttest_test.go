package guesttest_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/guest/guesttest"
	"github.com/sandmeter/sandmeter/internal/providers"
)

type played struct {
	providers.Provider
	guest guesttest.Guest
}

func (*played) Traits() providers.Traits { return providers.Traits{} }

func (p *played) Exec(ctx context.Context, _ string, c providers.Command) (int, error) {
	return p.guest.Exec(ctx, c)
}

type discard struct{}

func (discard) Started(int, string)                             {}
func (discard) Output(events.OutputStream, int64, []byte) error { return nil }

func TestBoxUnderstandsThePlayedGuest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		box, ctx := guest.Box{Provider: &played{}}, t.Context()
		facts, err := box.Probe(ctx)
		if err != nil {
			t.Fatal(err)
		}
		ref := func(id string) guest.Ref { return guest.Ref{ID: id, Attempt: "1", Epoch: facts.Epoch} }
		expect := func(id, command string, want events.Status, wantErr error) {
			end, err := box.Start(ctx, guest.Job{Ref: ref(id), Session: "s", Command: command, Timeout: time.Hour}, discard{})
			if end.Status != want || !errors.Is(err, wantErr) {
				t.Errorf("%s ended as %q, %v; want %q, %v", id, end.Status, err, want, wantErr)
			}
		}
		expect("quick", "true", events.StatusExited, nil)
		expect("slow", "sleep 1d", events.StatusTimedOut, nil)
		go expect("killed", "sleep 1d", events.StatusCancelled, nil)
		go expect("released", "sleep 1d", events.StatusBudgetExceeded, nil)
		time.Sleep(time.Minute)
		if status, err := box.Kill(ctx, ref("killed"), events.StatusCancelled); status != events.CancelCancelled {
			t.Errorf("kill gave %q, %v", status, err)
		}
		if err := box.KillSession(ctx, "s", events.StatusBudgetExceeded); err != nil {
			t.Error(err)
		}
		expect("late", "true", "", guest.ErrNotStarted)
		synctest.Wait()
	})
}
