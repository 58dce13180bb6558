package conformance_test

import (
	"errors"
	"io"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/cli/doctor/conformance"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/e2b"
	"github.com/sandmeter/sandmeter/internal/providers/miosa"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	e2bstandin "github.com/sandmeter/sandmeter/internal/stack/standin/e2b"
	miosastandin "github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
)

const unpaced = 1_000_000

// The checks on which a kind of switch bears. The usual settings get them all.
var (
	streaming = []string{"binary output", "split character", "line ends", "late output", "re-attach"}
	altering  = append([]string{"text stays text", "files", "cancel"}, streaming...)
	lightly   = []string{"line ends", "late output", "text stays text", "file errors"}
	terminals = []string{"terminal"}
)

type miosaSwitches = miosastandin.Switches

func TestMIOSA(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		switches miosaSwitches
		checks   []string
	}{
		"usual":             {},
		"stripped newlines": {miosaSwitches{StripNewlines: true}, altering},
		"text key":          {miosaSwitches{StreamKey: "text"}, streaming},
		"data key":          {miosaSwitches{StreamKey: "data"}, streaming},
		"output events":     {miosaSwitches{OutputEvents: true}, streaming},
		"small chunks":      {miosaSwitches{Switches: standin.Switches{ChunkBytes: 61}}, streaming},
		"single bytes":      {miosaSwitches{Switches: standin.Switches{ChunkBytes: 1, Keepalive: time.Millisecond}}, lightly},
		"ends timed out":    {miosaSwitches{StreamEnd: miosastandin.EndTimedOut}, streaming},
		"ends broken":       {miosaSwitches{StreamEnd: miosastandin.EndBroken}, streaming},
		"ends in an error":  {miosaSwitches{StreamEnd: miosastandin.EndErrorEvent}, streaming},
		"ends with nothing": {miosaSwitches{StreamEnd: miosastandin.EndNothing}, altering},
		"short timeouts":    {miosaSwitches{MaxExecTimeout: 300}, lightly},
		"cwd ignored":       {miosaSwitches{IgnoreCwd: true}, lightly},
		"one code for 404":  {miosaSwitches{MissingFileAsNotFound: true}, []string{"raw files"}},
		"bearer token":      {miosaSwitches{TerminalAuth: miosastandin.TerminalAuthBearer, Envelope: miosastandin.EnvelopeBare}, terminals},
		"bearer key":        {miosaSwitches{TerminalAuth: miosastandin.TerminalAuthKey, Envelope: miosastandin.EnvelopeWrapped}, terminals},
		"query token":       {miosaSwitches{TerminalAuth: miosastandin.TerminalAuthQuery, TerminalExpiryAsText: true}, terminals},
		"bare terminal URL": {miosaSwitches{BareTerminalURL: true}, terminals},
		"close ends it":     {miosaSwitches{CloseEndsTerminal: true}, []string{"terminal", "terminal close"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			runChecks(t, setupMIOSA(t, c.switches), c.checks)
		})
	}
}

func TestE2B(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		switches standin.Switches
		checks   []string
	}{
		"usual":        {},
		"small chunks": {standin.Switches{ChunkBytes: 61}, streaming},
		"single bytes": {standin.Switches{ChunkBytes: 1, Keepalive: time.Millisecond}, slices.Concat(lightly, terminals)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cloud, err := e2bstandin.New(standin.Options{Dir: t.TempDir()})
			must(t, err)
			closeLater(t, cloud)
			cloud.Set(func(s *e2bstandin.Switches) { s.Switches = c.switches })
			client, err := e2b.New(e2b.Config{
				APIKey: cloud.Key(), APIURL: cloud.URL(), SandboxURL: cloud.SandboxURL(), Template: "base", RateLimit: unpaced,
			}, httpClient(t))
			must(t, err)
			runChecks(t, newBox(t, client), c.checks)
		})
	}
}

// Some behaviours of a provider cannot be made up for, and the suite must say so.
func TestChecksFailOnAProviderThatFallsShort(t *testing.T) {
	t.Parallel()
	for name, switches := range map[string]miosaSwitches{"terminal": {NoTerminalExit: true}, "cancel": {OneExec: true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			box := setupMIOSA(t, switches)
			facts, err := box.Probe(t.Context())
			must(t, err)
			if err := find(t, name).Run(t.Context(), box, facts); !errors.Is(err, providers.ErrUnavailable) && !errors.Is(err, providers.ErrBusy) {
				t.Errorf("the check gave %v, want the provider's failure", err)
			}
		})
	}
}

func setupMIOSA(t *testing.T, switches miosaSwitches) guest.Box {
	cloud, err := miosastandin.New(standin.Options{Dir: t.TempDir()})
	must(t, err)
	closeLater(t, cloud)
	cloud.Set(func(s *miosaSwitches) { *s = switches })
	client, err := miosa.New(miosa.Config{
		APIKey: cloud.Key(), BaseURL: cloud.URL(), TemplateID: "miosa-sandbox", Size: "small", RateLimit: unpaced,
	}, httpClient(t))
	must(t, err)
	return newBox(t, client)
}

func newBox(t *testing.T, p providers.Provider) guest.Box {
	mark := providers.Mark{Deployment: "test", UserID: "u1", Token: "5f0c2f6e-8a53-4d0b-9a44-0d5f1c7be001"}
	sandbox, err := p.Create(t.Context(), providers.Spec{Mark: mark, TTL: time.Hour})
	must(t, err)
	_, err = p.WaitReady(t.Context(), sandbox.ID)
	must(t, err)
	// A short PATH spares each probe the slow tools of this machine.
	must(t, p.Upload(t.Context(), sandbox.ID, ".profile", []byte("PATH=/usr/bin:/bin; echo welcome\n")))
	return guest.Box{Provider: p, ID: sandbox.ID}
}

func runChecks(t *testing.T, box guest.Box, names []string) {
	facts, err := box.Probe(t.Context())
	must(t, err)
	checks := conformance.Checks()
	if names != nil {
		checks = nil
		for _, name := range names {
			checks = append(checks, find(t, name))
		}
	}
	for _, check := range checks {
		t.Run(check.Name, func(t *testing.T) {
			t.Parallel()
			// Without privileges, a stand-in for MIOSA has no root to offer.
			if err := check.Run(t.Context(), box, facts); err != nil && (facts.Root || check.Name != "run as" || !errors.Is(err, conformance.ErrNotOffered)) {
				t.Error(err)
			}
		})
	}
}

func find(t *testing.T, name string) conformance.Check {
	checks := conformance.Checks()
	i := slices.IndexFunc(checks, func(c conformance.Check) bool { return c.Name == name })
	if i < 0 {
		t.Fatalf("no check is named %q", name)
	}
	return checks[i]
}

func httpClient(t *testing.T) *http.Client {
	client := &http.Client{Transport: &http.Transport{}}
	t.Cleanup(client.CloseIdleConnections)
	return client
}

func closeLater(t *testing.T, c io.Closer) {
	t.Cleanup(func() { must(t, c.Close()) })
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
