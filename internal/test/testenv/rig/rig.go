// Package rig sets up a whole deployment for a test: NATS, the stand-ins, and
// real consumer and settler processes. Its agent speaks plain NATS and shares
// no code with package client.
package rig

import (
	"context"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/e2b"
	"github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
	"github.com/sandmeter/sandmeter/internal/stack/standin/posthog"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// Flag is the default rollout flag.
const Flag = "miosa_cloud_sandbox_rollout_v1"

// Options change what New sets up. The zero value is one NATS server and stand-ins that run real processes.
type Options struct {
	// Env is given to every consumer, as NAME=value, over the rig's short timings.
	Env      []string
	NATS     []testenv.NATSOption
	StandIns standin.Options
	// NATSURL and JetStream, set together, use the caller's NATS instead.
	NATSURL   string
	JetStream jetstream.JetStream
	// DatabaseURL is made on first use if it is empty.
	DatabaseURL string
}

// Rig is one deployment, with no process running at first. The rollout flag is on.
type Rig struct {
	NATS    *testenv.NATSServer // nil with Options.NATSURL
	JS      jetstream.JetStream
	MIOSA   *miosa.Server
	E2B     *e2b.Server
	PostHog *posthog.Server

	t       testing.TB
	options Options
	db      *pgxpool.Pool
}

// New needs testenv.Main.
func New(t testing.TB, o Options) *Rig {
	t.Helper()
	r := &Rig{t: t, JS: o.JetStream}
	if o.NATSURL == "" {
		r.NATS = testenv.NATS(t, o.NATS...)
		o.NATSURL, r.JS = r.NATS.URL(), r.NATS.JetStream(t)
	}
	r.options = o
	r.MIOSA = opened(t, func() (*miosa.Server, error) { return miosa.New(o.StandIns) })
	r.E2B = opened(t, func() (*e2b.Server, error) { return e2b.New(o.StandIns) })
	r.PostHog = opened(t, posthog.New)
	r.PostHog.SetFlag(Flag, true)
	return r
}

func opened[T io.Closer](t testing.TB, open func() (T, error)) T {
	t.Helper()
	server, err := open()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := server.Close(); err != nil {
			t.Error(err)
		}
	})
	return server
}

// NATSURL is where the processes connect.
func (r *Rig) NATSURL() string { return r.options.NATSURL }

// Env is a consumer's settings. Of two values for one name, the later wins.
func (r *Rig) Env() []string {
	return slices.Concat(r.MIOSA.Env(), r.E2B.Env(), r.PostHog.Env(), []string{
		"NATS_URL=" + r.options.NATSURL, "METER_INTERVAL=1s", "ACK_WAIT=3s", "ACQUIRE_TIMEOUT=30s", "MIOSA_RATE_LIMIT=60000",
	}, r.options.Env)
}

// Service is a running consumer or settler.
type Service struct {
	*testenv.Process
	Addr string
	t    testing.TB
}

func (r *Rig) start(program string, env []string) *Service {
	r.t.Helper()
	return r.StartProgram(testenv.Build(r.t, program), env)
}

// StartProgram starts a consumer or a settler that is built already, such as an earlier release's.
func (r *Rig) StartProgram(binary string, env []string) *Service {
	r.t.Helper()
	addr := testenv.FreeAddr(r.t)
	return &Service{testenv.Start(r.t, binary, append(env, "HTTP_ADDR="+addr)), addr, r.t}
}

// StartConsumer does not wait for it to be ready.
func (r *Rig) StartConsumer(env ...string) *Service {
	r.t.Helper()
	return r.start("consumer", append(r.Env(), env...))
}

// Consumer starts one and waits until it is ready.
func (r *Rig) Consumer(env ...string) *Service {
	r.t.Helper()
	return r.StartConsumer(env...).WaitReady()
}

// StartSettler does not wait for it to be ready.
func (r *Rig) StartSettler(env ...string) *Service {
	r.t.Helper()
	return r.start("settler", append([]string{"NATS_URL=" + r.options.NATSURL, "DATABASE_URL=" + r.DatabaseURL()}, env...))
}

// Settler starts one and waits until it is ready.
func (r *Rig) Settler(env ...string) *Service {
	r.t.Helper()
	return r.StartSettler(env...).WaitReady()
}

// DatabaseURL is the ledger's database.
func (r *Rig) DatabaseURL() string {
	if r.options.DatabaseURL == "" {
		r.options.DatabaseURL = testenv.Database(r.t)
	}
	return r.options.DatabaseURL
}

// DB is a pool on the ledger's database.
func (r *Rig) DB() *pgxpool.Pool {
	r.t.Helper()
	if r.db == nil {
		db, err := pgxpool.New(context.Background(), r.DatabaseURL())
		if err != nil {
			r.t.Fatal(err)
		}
		r.t.Cleanup(db.Close)
		r.db = db
	}
	return r.db
}

// Get gives an endpoint's status and body, or 0 if it does not answer.
func (s *Service) Get(path string) (int, string) {
	client := http.Client{Timeout: 10 * time.Second, Transport: &http.Transport{DisableKeepAlives: true}}
	resp, err := client.Get("http://" + s.Addr + path)
	if err != nil {
		return 0, err.Error()
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(resp.Body)
	return resp.StatusCode, string(body)
}

// WaitReady waits for /readyz.
func (s *Service) WaitReady() *Service {
	s.t.Helper()
	testenv.Eventually(s.t, "the process to be ready", func() bool {
		select {
		case <-s.Done():
			s.t.Fatalf("the process ended:\n%s", s.Output())
		default:
		}
		status, _ := s.Get("/readyz")
		return status == http.StatusOK
	})
	return s
}

// Metric gives one series, named as /metrics writes it, or -1 if there is none.
func (s *Service) Metric(series string) float64 {
	_, body := s.Get("/metrics")
	for line := range strings.Lines(body) {
		if text, ok := strings.CutPrefix(line, series+" "); ok {
			if value, err := strconv.ParseFloat(strings.TrimSpace(text), 64); err == nil {
				return value
			}
		}
	}
	return -1
}
