package settle_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger/ledgertest"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m, testenv.CheckLeaks()) }

// rig is a usage stream and a database.
type rig struct {
	ledgertest.DB
	t    *testing.T
	nats *testenv.NATSServer
	js   jetstream.JetStream
	cfg  settle.Config
}

func setup(t *testing.T) *rig {
	t.Parallel()
	return newRig(t, testenv.NATS(t), testenv.Database(t))
}

func newRig(t *testing.T, srv *testenv.NATSServer, database string) *rig {
	r := &rig{DB: ledgertest.DB(database), t: t, nats: srv, js: srv.JetStream(t)}
	r.cfg = settle.Config{NATS: streams.Config{URL: srv.URL()}, DatabaseURL: database}
	check(t, streams.Ensure(t.Context(), r.js, 1, streams.Usage()))
	return r
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (r *rig) publish(bodies ...[]byte) {
	r.t.Helper()
	testenv.Eventually(r.t, "the usage stream", func() bool {
		_, err := r.js.Stream(r.t.Context(), events.StreamUsage)
		return err == nil
	})
	for _, body := range bodies {
		_, err := r.js.Publish(r.t.Context(), "sandbox.usage.e2b.x", body)
		check(r.t, err)
	}
}

// meter publishes a sandbox's readings from first to last.
func (r *rig) meter(sandbox string, first, last int64) {
	r.t.Helper()
	var bodies [][]byte
	for seq := first; seq <= last; seq++ {
		bodies = append(bodies, ledgertest.Body(ledgertest.Minute(sandbox, seq)))
	}
	r.publish(bodies...)
}

func (r *rig) connect() *settle.Conn {
	conn, err := settle.Connect(r.t.Context(), r.cfg, streams.RoleSettler, testenv.Logger(r.t))
	check(r.t, err)
	r.t.Cleanup(conn.Close)
	return conn
}

func (r *rig) await(sql string, want ...string) {
	r.t.Helper()
	testenv.Eventually(r.t, fmt.Sprintf("%s to give %q", sql, want), func() bool {
		got, err := r.Try(r.t.Context(), sql)
		return err == nil && slices.Equal(got, want)
	})
}

// awaitMinutes waits until each sandbox has so many readings, as "a|3", and holds the totals to that.
func (r *rig) awaitMinutes(want ...string) {
	r.t.Helper()
	r.await(`SELECT sandbox_id, count(*) FROM ledger.entries GROUP BY 1 ORDER BY 1`, want...)
	r.Want(r.t, `SELECT sandbox_id, trim_scale(amount_micros / 1815) FROM ledger.sandbox_totals ORDER BY 1`, want...)
	r.Want(r.t, `SELECT sandbox_id, trim_scale(amount_micros / 1815) FROM ledger.session_totals ORDER BY 1`, want...)
}

// running is a settler in this process.
type running struct {
	t    *testing.T
	addr string
	stop func()

	mu  sync.Mutex
	log bytes.Buffer
}

func (r *rig) start() *running {
	s := &running{t: r.t, addr: testenv.FreeAddr(r.t)}
	cfg := r.cfg
	cfg.HTTPAddr = s.addr
	log := slog.New(slog.NewMultiHandler(slog.NewTextHandler(s, nil), testenv.Logger(r.t).Handler()))
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error)
	go func() { ended <- settle.Run(ctx, cfg, log) }()
	s.stop = sync.OnceFunc(func() {
		cancel()
		if err := <-ended; err != nil {
			r.t.Errorf("the settler failed: %v", err)
		}
	})
	r.t.Cleanup(s.stop)
	return s
}

func (s *running) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.log.Write(p)
}

func (s *running) said(text string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return strings.Contains(s.log.String(), text)
}

func (s *running) awaitLog(text string) {
	s.t.Helper()
	testenv.Eventually(s.t, "a log line with "+text, func() bool { return s.said(text) })
}

func (s *running) awaitPage(path string, status int, texts ...string) {
	s.t.Helper()
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: testenv.Patience}
	testenv.Eventually(s.t, fmt.Sprintf("%s to answer %d with %q", path, status, texts), func() bool {
		resp, err := client.Get("http://" + s.addr + path)
		if err != nil {
			return false
		}
		defer resp.Body.Close()
		body, err := io.ReadAll(resp.Body)
		lacks := func(text string) bool { return !bytes.Contains(body, []byte(text)) }
		return err == nil && resp.StatusCode == status && !slices.ContainsFunc(texts, lacks)
	})
}
