package bench_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"testing"

	"github.com/sandmeter/sandmeter/internal/consumer"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/e2b"
	"github.com/sandmeter/sandmeter/internal/providers/miosa"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

const (
	bareRoundTrip = "Bare JetStream: work queue, one KV create, result stream"
	// turn is how many calls one side makes before the other has its go.
	turn = 50
)

// BenchmarkCommands holds the consumer binary against the bare worker, on one NATS and through one client.
func BenchmarkCommands(b *testing.B) {
	s := newSite(b, synced)
	s.Consumer()
	startPeer(b, "bare", s.NATSURL())
	bare := newCaller(b, s.JS, bareQueue, bareCommandPrefix, bareResultPrefix)
	sessions := map[string][]rig.Session{}
	for _, provider := range bothProviders {
		sessions[provider] = s.open(b, provider, inFlight)
	}
	compareUsage(b, s, bare, sessions[events.MIOSA][0])
	for _, provider := range bothProviders {
		compareExec(b, s, bare, provider, sessions[provider][0])
	}
	for _, provider := range bothProviders {
		compareThroughput(b, s, bare, provider, sessions[provider])
	}
}

// turns is what one side's calls took, in milliseconds, and what they cost on average in each turn.
type turns struct{ took, requests, writes []float64 }

func (t *turns) take(b *testing.B, s *site, c *caller, call func(context.Context) error) {
	requests, writes := s.requests(), s.writes(b)
	t.took = append(t.took, timeEach(b, turn, call)...)
	c.drain(b)
	t.requests = append(t.requests, float64(s.requests()-requests)/turn)
	t.writes = append(t.writes, float64(s.writes(b)-writes)/turn)
}

func compareUsage(b *testing.B, s *site, bare *caller, session rig.Session) {
	var ours, theirs turns
	for range scaled(30) {
		ours.take(b, s, s.caller, func(ctx context.Context) error { return s.usage(ctx, session) })
		theirs.take(b, s, bare, func(ctx context.Context) error { return bare.do(ctx, session.Usage()) })
	}
	record(b, comparison{"A usage command's round trip", bareRoundTrip, "ms", ours.took, theirs.took, atMost(2.5)})
	record(b, comparison{"Messages stored for it", "Bare JetStream", "writes", ours.writes, theirs.writes, target{}})
}

func compareExec(b *testing.B, s *site, bare *caller, provider string, session rig.Session) {
	execDirectly := directExec(b, s, provider, session)
	var queued, direct, theirs turns
	for range scaled(20) {
		queued.take(b, s, s.caller, func(ctx context.Context) error { return s.execTrue(ctx, session) })
		direct.take(b, s, s.caller, execDirectly)
		theirs.take(b, s, bare, func(ctx context.Context) error { return bare.do(ctx, session.Exec("true")) })
	}
	work := fmt.Sprintf("What the queue adds to exec true on %s, over the client's own %s", provider, figure(median(direct.took), "ms"))
	record(b, comparison{work, bareRoundTrip, "ms", []float64{median(queued.took) - median(direct.took)}, theirs.took, atMost(5)})
	record(b, comparison{"Provider round trips for it", "The provider client, called directly", "req", queued.requests, direct.requests, atMost(1)})
	record(b, comparison{"Messages stored for it", "Bare JetStream", "writes", queued.writes, theirs.writes, target{}})
}

func compareThroughput(b *testing.B, s *site, bare *caller, provider string, sessions []rig.Session) {
	const rounds = 5
	n, started := scaled(1500), s.guests.started.Load()
	var ours, theirs []float64
	for range rounds {
		ours = append(ours, runAll(b, n, func(ctx context.Context, i int) error { return s.execTrue(ctx, sessions[i%inFlight]) }))
		s.drain(b)
		theirs = append(theirs, runAll(b, n, func(ctx context.Context, i int) error { return bare.do(ctx, sessions[i%inFlight].Exec("true")) }))
		bare.drain(b)
	}
	if ran := int(s.guests.started.Load() - started); ran != rounds*n {
		b.Fatalf("the sandboxes started %d commands for %d execs", ran, rounds*n)
	}
	work := fmt.Sprintf("Execs on %s, %d in flight", provider, inFlight)
	record(b, comparison{work, fmt.Sprintf("Bare JetStream, %d in flight", inFlight), "/s", ours, theirs, atLeast(0.3)})
}

// directExec gives a call that runs true in the session's sandbox through the consumer's client and transport, with no queue.
func directExec(b *testing.B, s *site, provider string, session rig.Session) func(context.Context) error {
	transport := consumer.NewTransport()
	b.Cleanup(transport.CloseIdleConnections)
	var client providers.Provider
	var err error
	if httpClient := (&http.Client{Transport: transport}); provider == events.MIOSA {
		client, err = miosa.New(miosa.Config{APIKey: s.MIOSA.Key(), BaseURL: s.MIOSA.URL()}, httpClient)
	} else {
		client, err = e2b.New(e2b.Config{APIKey: s.E2B.Key(), APIURL: s.E2B.URL(), SandboxURL: s.E2B.SandboxURL()}, httpClient)
	}
	must(b, err)
	box := guest.Box{Provider: client, ID: s.OK(session.Usage()).Sandbox.ID}
	facts, err := box.Probe(b.Context())
	must(b, err)
	return func(ctx context.Context) error {
		job := guest.Job{Ref: guest.Ref{ID: rand.Text(), Attempt: "1", Epoch: facts.Epoch}, Session: "direct", Command: "true"}
		end, err := box.Start(ctx, job, noOutput{})
		if err == nil && end.Status != events.StatusExited {
			return fmt.Errorf("true ended as %s", end.Status)
		}
		return err
	}
}

type noOutput struct{}

func (noOutput) Started(int, string)                             {}
func (noOutput) Output(events.OutputStream, int64, []byte) error { return nil }
