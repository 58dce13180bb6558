package e2b_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/e2b"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall/scripted"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	e2bstandin "github.com/sandmeter/sandmeter/internal/stack/standin/e2b"
)

type switches = e2bstandin.Switches

var spec = providers.Spec{Mark: mark, TTL: time.Minute}

func setupStandIn(t *testing.T, set switches) (context.Context, *e2b.Client, *e2bstandin.Server) {
	t.Helper()
	cloud, err := e2bstandin.New(standin.Options{Dir: t.TempDir()})
	must(t, err)
	t.Cleanup(func() { must(t, cloud.Close()) })
	cloud.Set(func(s *switches) { *s = set })
	cfg := e2b.Config{APIKey: cloud.Key(), APIURL: cloud.URL(), SandboxURL: cloud.SandboxURL()}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx, newClient(t, cfg, &http.Client{Transport: &http.Transport{}}), cloud
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// near allows for times that travel in whole milliseconds.
func near(a, b time.Time) bool { return a.Sub(b).Abs() <= 2*time.Millisecond }

func TestLifecycleAndItsHistory(t *testing.T) {
	t.Parallel()
	ctx, client, cloud := setupStandIn(t, switches{Switches: standin.Switches{PageSize: 1}, NoEventsAsNotFound: true})
	created, err := client.Create(ctx, spec)
	must(t, err)
	id := created.ID
	must(t, client.Renew(ctx, id, time.Hour))
	ready, err := client.WaitReady(ctx, id)
	truth, _ := cloud.Sandbox(id)
	if err != nil || ready.Mark != mark || !near(ready.RunStarted, truth.Runs[0].From) ||
		!near(ready.Deadline, truth.Deadline) || time.Until(ready.Deadline) < time.Hour/2 {
		t.Errorf("got %+v, %v for %+v", ready, err, truth)
	}

	must(t, client.Pause(ctx, id))
	must(t, client.Pause(ctx, id))
	scripted.Check(t, client.Renew(ctx, id, time.Hour), refusal(providers.ErrNotFound))
	_, err = client.Exec(ctx, id, providers.Command{Script: "true"})
	scripted.Check(t, err, refusal(providers.ErrNotRunning))
	paused, err := client.Get(ctx, id)
	if truth, _ = cloud.Sandbox(id); err != nil || paused.RunStarted != ready.RunStarted || !near(paused.RunEnded, truth.Runs[0].To) {
		t.Errorf("got %+v, %v for %+v", paused, err, truth)
	}

	must(t, client.Resume(ctx, id, time.Minute))
	must(t, client.Resume(ctx, id, time.Minute))
	_, err = client.Destroy(ctx, id)
	must(t, err)
	_, err = client.Destroy(ctx, id)
	scripted.Check(t, err, refusal(providers.ErrNotFound))

	truth, _ = cloud.Sandbox(id)
	for _, of := range []string{id, ""} {
		runs, err := client.History(ctx, of, time.Time{})
		same := func(got providers.Run, want standin.Run) bool {
			return near(got.From, want.From) && near(got.To, want.To) && got.Mark == mark && got.SandboxID == id
		}
		if err != nil || len(runs) != 2 || !slices.EqualFunc(runs, truth.Runs, same) || runs[0].Killed || !runs[1].Killed {
			t.Errorf("history of %q is %+v, %v; want %+v", of, runs, err, truth.Runs)
		}
	}
	if runs, err := client.History(ctx, "inone", time.Time{}); err != nil || runs != nil {
		t.Errorf("got %+v, %v", runs, err)
	}
}

func TestLostCreateIsFound(t *testing.T) {
	t.Parallel()
	for _, ignored := range []bool{false, true} {
		ctx, client, cloud := setupStandIn(t, switches{Switches: standin.Switches{IgnoreIdempotency: ignored}})
		_, err := client.Find(ctx, mark) // leaves a connection to reuse, on which net/http would replay
		scripted.Check(t, err, refusal(providers.ErrNotFound))
		cloud.SetFault(func(standin.Request) standin.Fault { return standin.Fault{LoseReply: true} })
		_, err = client.Create(ctx, spec)
		scripted.Check(t, err, scripted.Unclear)
		cloud.SetFault(nil)
		found, err := client.Find(ctx, mark)
		must(t, err)
		if !ignored {
			if again, err := client.Create(ctx, spec); err != nil || again.ID != found.ID {
				t.Errorf("got %+v, %v", again, err)
			}
		}
		if made := cloud.Sandboxes(); len(made) != 1 || made[0].ID != found.ID {
			t.Errorf("made %+v, found %s", made, found.ID)
		}
	}
}

func TestFailedCreateIsNotReplayedForEver(t *testing.T) {
	t.Parallel()
	ctx, client, cloud := setupStandIn(t, switches{BootFails: true})
	_, err := client.Create(ctx, spec)
	scripted.Check(t, err, scripted.Unclear)
	cloud.Set(func(s *switches) { s.BootFails = false })
	first, err := client.Create(ctx, spec)
	must(t, err)

	// Another process meets the same failure, and then the same sandbox.
	other := newClient(t, e2b.Config{APIKey: cloud.Key(), APIURL: cloud.URL()}, &http.Client{Transport: &http.Transport{}})
	second, err := providers.Retry(ctx, func(ctx context.Context) (providers.Sandbox, error) { return other.Create(ctx, spec) })
	if err != nil || second.ID != first.ID {
		t.Errorf("got %+v, %v; want %s", second, err, first.ID)
	}
}

func TestListFiltersAcrossPages(t *testing.T) {
	t.Parallel()
	ctx, client, cloud := setupStandIn(t, switches{Switches: standin.Switches{PageSize: 2}})
	var ids []string // newest first
	for i, user := range []string{mark.UserID, mark.UserID, mark.UserID, "other", mark.UserID} {
		own := providers.Mark{Deployment: mark.Deployment, UserID: user, Token: fmt.Sprint("token-", i)}
		created, err := client.Create(ctx, providers.Spec{Mark: own, TTL: time.Hour})
		must(t, err)
		ids = slices.Insert(ids, 0, created.ID)
	}
	must(t, errors.Join(cloud.Kill(ids[0]), cloud.Pause(ids[4])))
	for filter, want := range map[providers.Filter][]string{
		{}: ids[1:], {Deployment: mark.Deployment, UserID: mark.UserID}: ids[2:], {RunningOnly: true}: ids[1:4],
	} {
		if got, err := scripted.ListIDs(ctx, client, filter); err != nil || !slices.Equal(got, want) {
			t.Errorf("%+v: got %v, %v; want %v", filter, got, err, want)
		}
	}
}

func TestRateLimitSaysHowLongToWait(t *testing.T) {
	t.Parallel()
	ctx, client, cloud := setupStandIn(t, switches{})
	cloud.SetFault(func(standin.Request) standin.Fault { return standin.Fault{Status: 429, RetryAfter: 3 * time.Second} })
	_, err := client.Create(ctx, spec)
	scripted.Check(t, err, outcome{Kind: providers.ErrRateLimited, NoEffect: true, RetryAfter: 3 * time.Second})
}

func TestAPauseThatLostToAResumeIsNotDone(t *testing.T) {
	t.Parallel()
	ctx, client, _ := setupStandIn(t, switches{PauseRace: true})
	created, err := client.Create(ctx, spec)
	must(t, err)
	scripted.Check(t, client.Pause(ctx, created.ID), refusal(providers.ErrBusy))
}

func TestScriptsStartWhateverFolderWasRemoved(t *testing.T) {
	t.Parallel()
	ctx, client, cloud := setupStandIn(t, switches{Workdir: "app"})
	created, err := client.Create(ctx, spec)
	must(t, err)
	must(t, os.RemoveAll(cloud.Home(created.ID)))
	if code, err := client.Exec(ctx, created.ID, providers.Command{Script: "exit 3"}); code != 3 {
		t.Errorf("got %d, %v", code, err)
	}
}

func TestOnlyAnUnforwardedStartIsRefused(t *testing.T) {
	t.Parallel()
	ctx, client, cloud := setupStandIn(t, switches{})
	created, err := client.Create(ctx, spec)
	must(t, err)
	for _, reply := range e2bstandin.Replies() {
		cloud.SetFault(reply.ToEveryStart)
		if _, err := client.Exec(ctx, created.ID, providers.Command{}); err == nil || providers.Refused(err) != reply.Unforwarded {
			t.Errorf("%s gives %v, and refused is %t", reply.Name, err, providers.Refused(err))
		}
	}
}
