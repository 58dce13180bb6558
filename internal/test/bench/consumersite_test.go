package bench_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest/guesttest"
	"github.com/sandmeter/sandmeter/internal/guest/wire"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

var bothProviders = []string{events.MIOSA, events.E2B}

// site is a deployment for a benchmark: NATS in its own process, stand-ins that
// run no processes, and a client. Its consumers have the default timings, and
// provider limits too high to matter.
type site struct {
	*rig.Rig
	*caller
	server      *testenv.Process
	addr, store string
	guests      playedGuests
}

// durability is whether NATS syncs every write. It always does while anything is measured.
type durability bool

const synced, unsynced durability = true, false

func newSite(b *testing.B, d durability) *site {
	s := &site{addr: testenv.FreeAddr(b), store: b.TempDir()}
	s.startNATS(b, d)
	nc, err := nats.Connect(s.addr, nats.MaxReconnects(-1), nats.ReconnectWait(20*time.Millisecond))
	must(b, err)
	b.Cleanup(nc.Close)
	js, err := jetstream.New(nc, jetstream.WithPublishAsyncErrHandler(func(_ jetstream.JetStream, _ *nats.Msg, err error) { b.Error(err) }))
	must(b, err)
	s.Rig = rig.New(b, rig.Options{
		NATSURL: "nats://" + s.addr, JetStream: js, StandIns: standin.Options{Exec: s.guests.exec},
		Env: []string{"METER_INTERVAL=60s", "ACK_WAIT=15s", "ACQUIRE_TIMEOUT=60s", "MIOSA_RATE_LIMIT=1000000", "E2B_RATE_LIMIT=1000000"},
	})
	s.caller = newCaller(b, js, events.StreamCommands, events.CommandPrefix, events.ResultPrefix)
	return s
}

func (s *site) startNATS(b *testing.B, d durability) {
	s.server = startPeer(b, "nats", s.addr, s.store, strconv.FormatBool(bool(d)))
}

// startSyncing ends the set-up of a site that began unsynced.
func (s *site) startSyncing(b *testing.B) {
	stopProcess(b, s.server)
	s.startNATS(b, synced)
	testenv.Eventually(b, "the client to reconnect", func() bool { return s.JS.Conn().FlushTimeout(time.Second) == nil })
}

func newUserSession() rig.Session { return rig.Session{UserID: "auth0|" + rand.Text(), ID: "run-1"} }

// open gives n new users a session and a running sandbox each.
func (s *site) open(b *testing.B, provider string, n int) []rig.Session {
	sessions := make([]rig.Session, n)
	runAll(b, n, func(ctx context.Context, i int) error {
		sessions[i] = newUserSession()
		return s.acquire(ctx, sessions[i], provider)
	})
	return sessions
}

func (s *site) acquire(ctx context.Context, session rig.Session, provider string) error {
	result, err := s.call(ctx, session.Acquire(provider))
	if err == nil && result.Sandbox.Provider != provider {
		return fmt.Errorf("asked for a sandbox at %s, and got %s", provider, result.Sandbox.Identity)
	}
	return err
}

// standIn is what the two providers' stand-ins share.
type standIn interface {
	Seed(standin.Seed) (string, error)
	Sandbox(id string) (standin.Sandbox, bool)
}

func (s *site) standIn(provider string) standIn {
	if provider == events.MIOSA {
		return s.MIOSA
	}
	return s.E2B
}

// requests counts those made to either provider so far.
func (s *site) requests() int { return s.MIOSA.Count() + s.E2B.Count() }

// writes counts the messages that any stream or bucket has stored so far.
func (s *site) writes(b *testing.B) (n int) {
	list := s.JS.ListStreams(b.Context())
	for info := range list.Info() {
		n += int(info.State.LastSeq)
	}
	must(b, list.Err())
	return n
}

// scan visits in order what a stream holds now, leaving out what it stored before since.
func (s *site) scan(b *testing.B, name string, since time.Time, visit func(msg jetstream.Msg, stored time.Time)) {
	stream, err := s.JS.Stream(b.Context(), name)
	must(b, err)
	state := stream.CachedInfo().State
	if state.Msgs == 0 || state.LastTime.Before(since) {
		return
	}
	reader, err := stream.OrderedConsumer(b.Context(), jetstream.OrderedConsumerConfig{
		DeliverPolicy: jetstream.DeliverByStartTimePolicy, OptStartTime: &since, InactiveThreshold: 5 * time.Second,
	})
	must(b, err)
	messages, err := reader.Messages()
	must(b, err)
	defer messages.Stop()
	for more := true; more; {
		msg, err := messages.Next(jetstream.NextMaxWait(testenv.Patience))
		must(b, err)
		meta, err := msg.Metadata()
		must(b, err)
		visit(msg, meta.Timestamp)
		more = meta.NumPending > 0 && meta.Sequence.Stream < state.LastSeq
	}
}

// playedGuests is the inside of every sandbox of a site.
type playedGuests struct {
	bySandbox sync.Map
	// started counts the commands that a sandbox has reported as started.
	started atomic.Int64
}

func (p *playedGuests) exec(ctx context.Context, c standin.Command) int {
	if playBulk(c) {
		return 0
	}
	inside, _ := p.bySandbox.LoadOrStore(c.Sandbox, &guesttest.Guest{})
	if c.Env[wire.Prefix+"OP"] == wire.OpStart {
		c.Stdout = &firstWrite{Writer: c.Stdout, count: &p.started}
	}
	code, err := inside.(*guesttest.Guest).Exec(ctx, providers.Command{Env: c.Env, Stdout: c.Stdout, Stderr: c.Stderr})
	if err != nil {
		return 1
	}
	return code
}

// firstWrite adds one to count when it is first written to.
type firstWrite struct {
	io.Writer
	count *atomic.Int64
	once  sync.Once
}

func (w *firstWrite) Write(p []byte) (int, error) {
	w.once.Do(func() { w.count.Add(1) })
	return w.Writer.Write(p)
}

// cpuTime is what a running process has used so far, in user and kernel mode. It needs Linux.
func cpuTime(b *testing.B, p *testenv.Process) time.Duration {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", p.PID()))
	must(b, err)
	_, afterName, _ := strings.Cut(string(stat), ") ")
	const userField, clockTick = 11, 10 * time.Millisecond
	var ticks int
	for _, field := range strings.Fields(afterName)[userField : userField+2] {
		n, err := strconv.Atoi(field)
		must(b, err)
		ticks += n
	}
	return time.Duration(ticks) * clockTick
}
