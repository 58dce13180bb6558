package miosa_test

import (
	"context"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall/scripted"
	"github.com/sandmeter/sandmeter/internal/providers/miosa"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	miosastandin "github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
)

type switches = miosastandin.Switches

var spec = providers.Spec{Mark: mark, TTL: time.Minute}

func setupStandIn(t *testing.T, set switches) (context.Context, *miosa.Client, *miosastandin.Server) {
	t.Helper()
	cloud, err := miosastandin.New(standin.Options{Dir: t.TempDir()})
	must(t, err)
	t.Cleanup(func() { must(t, cloud.Close()) })
	cloud.Set(func(s *switches) { *s = set })
	client, err := miosa.New(miosa.Config{APIKey: cloud.Key(), BaseURL: cloud.URL(), Size: "quad"}, &http.Client{Transport: &http.Transport{}})
	must(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx, client, cloud
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestLifecycle(t *testing.T) {
	t.Parallel()
	const slow = 150 * time.Millisecond
	for name, set := range map[string]switches{
		"usual":   {},
		"slow":    {Switches: standin.Switches{BootDelay: slow, ResumeDelay: slow, PauseDelay: slow}, BootState: "creating"},
		"bare":    {Envelope: miosastandin.EnvelopeBare, ErrorShape: miosastandin.ErrorsFlat, SparseReplies: true, NotFoundAfterDestroy: true},
		"wrapped": {Envelope: miosastandin.EnvelopeWrapped, ErrorShape: miosastandin.ErrorsTyped, ServerMetadata: true, KeepDestroyedNames: true},
		"text":    {ErrorShape: miosastandin.ErrorsText, ResumeRace: true, NullRuntime: true},
		"message": {ErrorShape: miosastandin.ErrorsMessage, ReadinessByStatus: true},
		"HTML":    {ErrorShape: miosastandin.ErrorsHTML, NotFoundAfterDestroy: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, client, cloud := setupStandIn(t, set)
			created, err := client.Create(ctx, spec)
			must(t, err)
			id := created.ID
			ready, err := client.WaitReady(ctx, id)
			must(t, err)
			truth, _ := cloud.Sandbox(id)
			if ready.Mark != mark || ready.VCPUs != 4 || ready.FirstStarted.Sub(truth.Runs[0].From).Abs() > time.Second ||
				!ready.RunStarted.IsZero() || time.Now().Add(ready.TimeLeft).Before(truth.Deadline.Add(-time.Second)) {
				t.Errorf("got %+v for %+v", ready, truth)
			}

			must(t, client.Pause(ctx, id))
			must(t, client.Pause(ctx, id))
			if err := client.Renew(ctx, id, time.Hour); !errors.Is(err, providers.ErrNotRunning) {
				t.Errorf("renewing a paused sandbox gave %v", err)
			}
			for range 2 {
				must(t, providers.RetryErr(ctx, func(ctx context.Context) error { return client.Resume(ctx, id, 2*time.Hour) }))
			}
			_, err = client.WaitReady(ctx, id)
			must(t, err)
			if truth, _ = cloud.Sandbox(id); len(truth.Runs) != 2 || time.Until(truth.Deadline) < time.Hour {
				t.Errorf("after resuming: %+v", truth)
			}

			destroyed, err := client.Destroy(ctx, id)
			if err != nil || destroyed.State != providers.Gone || (destroyed.Runtime == nil) != set.NullRuntime {
				t.Errorf("destroy gave %+v, %v", destroyed, err)
			}
			if got, err := client.Get(ctx, id); err != nil || got.State != providers.Gone {
				t.Errorf("get gave %+v, %v", got, err)
			}
			_, err = client.Find(ctx, mark)
			scripted.Check(t, err, refusal(providers.ErrNotFound))
		})
	}
}

func TestOneTokenMakesOneSandbox(t *testing.T) {
	t.Parallel()
	forgetful := standin.Switches{IgnoreIdempotency: true}
	for name, set := range map[string]switches{
		"by key": {}, "reconciling": {Reconciling: true},
		"by name, 409": {Switches: forgetful}, "by name, 422": {Switches: forgetful, DuplicateName422: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, client, cloud := setupStandIn(t, set)
			cloud.SetFault(func(standin.Request) standin.Fault { return standin.Fault{LoseReply: true} })
			_, err := client.Create(ctx, spec)
			scripted.Check(t, err, scripted.Unclear)
			cloud.SetFault(nil)
			found, err := client.Find(ctx, mark)
			must(t, err)
			again, err := client.Create(ctx, spec)
			if err != nil || again.ID != found.ID || len(cloud.Sandboxes()) != 1 {
				t.Errorf("got %+v, %v, and %d sandboxes", again, err, len(cloud.Sandboxes()))
			}
		})
	}
}

func TestListUnderEachPagingForm(t *testing.T) {
	t.Parallel()
	for _, paging := range []miosastandin.Paging{miosastandin.PagingMeta, miosastandin.PagingPageSize, miosastandin.PagingArray, miosastandin.PagingSandboxes, miosastandin.PagingItems} {
		ctx, client, cloud := setupStandIn(t, switches{Switches: standin.Switches{PageSize: 2}, Paging: paging, ListDestroyed: true})
		var ids []string // newest first
		for _, user := range []string{mark.UserID, mark.UserID, mark.UserID, "other", mark.UserID, mark.UserID} {
			id, err := cloud.Seed(standin.Seed{UserID: user})
			must(t, err)
			ids = slices.Insert(ids, 0, id)
		}
		// The whole first page is destroyed rows.
		must(t, errors.Join(cloud.Kill(ids[0]), cloud.Kill(ids[1]), cloud.Break(ids[3]), cloud.Pause(ids[4])))
		for filter, want := range map[providers.Filter][]string{
			{}: ids[2:], {Deployment: "prod", UserID: mark.UserID}: ids[3:], {RunningOnly: true}: {ids[2], ids[5]},
		} {
			if got, err := scripted.ListIDs(ctx, client, filter); err != nil || !slices.Equal(got, want) {
				t.Errorf("form %d, %+v: got %v, %v; want %v", paging, filter, got, err, want)
			}
		}
	}
}

func TestRateLimitSaysHowLongToWait(t *testing.T) {
	t.Parallel()
	for _, inBody := range []bool{false, true} {
		ctx, client, cloud := setupStandIn(t, switches{RetryHintInBody: inBody})
		cloud.SetFault(func(standin.Request) standin.Fault { return standin.Fault{Status: 429, RetryAfter: 3 * time.Second} })
		_, err := client.Create(ctx, spec)
		scripted.Check(t, err, outcome{Kind: providers.ErrRateLimited, NoEffect: true, RetryAfter: 3 * time.Second})
	}
}

// Both are a 429 with Retry-After. Holding requests back at a cap would hold back the pauses that make room.
func TestRateLimitSlowsRequestsAndACapDoesNot(t *testing.T) {
	t.Parallel()
	ctx, _, cloud := setupStandIn(t, switches{})
	pacer := providers.NewPacer(&http.Transport{}, 600)
	client, err := miosa.New(miosa.Config{APIKey: cloud.Key(), BaseURL: cloud.URL(), Size: "quad"}, &http.Client{Transport: pacer})
	must(t, err)
	for _, code := range []string{"SANDBOX_LIMIT_REACHED", "RATE_LIMIT_EXCEEDED"} {
		cloud.SetFault(func(standin.Request) standin.Fault {
			return standin.Fault{Status: 429, Code: code, RetryAfter: time.Minute}
		})
		if _, err := client.Create(ctx, spec); err == nil || pacer.Throttled() != (code == "RATE_LIMIT_EXCEEDED") {
			t.Errorf("after %v, requests are held back: %t", err, pacer.Throttled())
		}
	}
}

func TestUsageUnderEachMode(t *testing.T) {
	t.Parallel()
	ctx, client, cloud := setupStandIn(t, switches{UsageRoundsDown: true, NoUsageAfterDestroy: true})
	id, err := cloud.Seed(standin.Seed{PriorCents: 500, PriorRuntime: time.Hour})
	must(t, err)
	usage, err := client.Usage(ctx, id)
	if err != nil || *usage.Cost != 500*events.Cent || *usage.Runtime < time.Hour {
		t.Errorf("got %+v, %v", usage, err)
	}
	must(t, cloud.Kill(id))
	_, err = client.Usage(ctx, id)
	scripted.Check(t, err, refusal(providers.ErrNotFound))

	id, err = cloud.Seed(standin.Seed{})
	must(t, err)
	for _, mode := range []miosastandin.UsageMode{miosastandin.UsageFails, miosastandin.UsageHangs} {
		cloud.Set(func(s *switches) { s.Usage = mode })
		brief, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
		if usage, err := client.Usage(brief, id); !errors.Is(err, providers.ErrUnavailable) || usage != (providers.Usage{}) {
			t.Errorf("mode %d gave %+v, %v", mode, usage, err)
		}
		cancel()
	}
}

func TestUploadWhereParentsAreNotMade(t *testing.T) {
	t.Parallel()
	ctx, client, cloud := setupStandIn(t, switches{NoParents: true})
	id, err := cloud.Seed(standin.Seed{})
	must(t, err)
	must(t, client.Upload(ctx, id, "a b/c/d", []byte("\x00\xff")))
	if got, err := os.ReadFile(filepath.Join(cloud.Home(id), "a b/c/d")); err != nil || string(got) != "\x00\xff" {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestTerminalUnderEachCredential(t *testing.T) {
	t.Parallel()
	for _, auth := range []miosastandin.TerminalAuth{miosastandin.TerminalAuthBearer, miosastandin.TerminalAuthQuery, miosastandin.TerminalAuthKey} {
		ctx, client, cloud := setupStandIn(t, switches{TerminalAuth: auth, BareTerminalURL: true})
		id, err := cloud.Seed(standin.Seed{})
		must(t, err)
		terminal, err := client.OpenTerminal(ctx, id, providers.TerminalSpec{Script: `read -r line; echo "got $line"; exit 4`})
		must(t, err)
		must(t, terminal.Input(ctx, []byte("it\n")))
		var output strings.Builder
		code, err := terminal.Stream(ctx, &output)
		must(t, errors.Join(err, terminal.Close(ctx)))
		if code != 4 || !strings.Contains(output.String(), "got it") || cloud.Terminals() != 0 {
			t.Errorf("form %d: got %d, %q, and %d terminals left", auth, code, output.String(), cloud.Terminals())
		}
	}
}

func TestOnlyAnUnforwardedStartIsRefused(t *testing.T) {
	t.Parallel()
	ctx, client, cloud := setupStandIn(t, switches{})
	id, err := cloud.Seed(standin.Seed{})
	must(t, err)
	for _, reply := range miosastandin.Replies() {
		cloud.SetFault(reply.ToEveryStart)
		if _, err := client.Exec(ctx, id, providers.Command{Script: "true"}); err == nil || providers.Refused(err) != reply.Unforwarded {
			t.Errorf("%s gives %v, and refused is %t", reply.Name, err, providers.Refused(err))
		}
	}
}
