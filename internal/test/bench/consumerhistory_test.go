package bench_test

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

const (
	// A short interval fits many into the run. Ten are two whole rounds of reading MIOSA's costs.
	historyInterval  = 5 * time.Second
	historyIntervals = 10
	withoutHistory   = "The same with no history"
)

var shortInterval = "METER_INTERVAL=" + historyInterval.String()

// era is one of two sites that differ only in their history, and its samples.
type era struct {
	*site
	consumer *rig.Service
	sessions []rig.Session
	samples  map[string][]float64
}

func (e *era) note(name string, samples ...float64) {
	e.samples[name] = append(e.samples[name], samples...)
}

// BenchmarkHistory runs two sites side by side, one of them with many past users.
func BenchmarkHistory(b *testing.B) {
	users, running := scaled(50_000), scaled(250) // at each provider
	old := &era{site: newSite(b, unsynced), samples: map[string][]float64{}}
	addHistory(b, old.site, users)
	old.startSyncing(b)
	fresh := &era{site: newSite(b, synced), samples: map[string][]float64{}}
	eras := []*era{old, fresh}
	compare := func(work, name, unit string, t target) {
		record(b, comparison{work, withoutHistory, unit, old.samples[name], fresh.samples[name], t})
	}

	for range 3 {
		for _, e := range eras {
			e.restart(b)
		}
	}
	compare(fmt.Sprintf("The consumer's start-up, with %d past users", 2*users), "start", "ms", target{})
	compare("Its peak memory by then", "memory", "MB", target{})

	for _, provider := range bothProviders {
		for _, e := range eras {
			e.sessions = append(e.sessions, e.open(b, provider, running)...)
		}
	}
	watchPeriodicWork(b, eras)
	compare(fmt.Sprintf("Its CPU time an interval, with that history and %d sandboxes running", 2*running), "consumer", "ms", atMost(1.25))
	compare("NATS's CPU time an interval", "nats", "ms", atMost(1.25))
	compare("Provider requests an interval", "requests", "req", atMost(1.25))

	for round := range scaled(40) {
		for _, e := range eras {
			e.timeCommands(b, round)
		}
	}
	compare("usage, with that history", "usage", "ms", atMost(1.25))
	compare("exec true, with that history", "exec", "ms", atMost(1.25))
	compare("A new user's acquire and release, with that history", "session", "ms", atMost(1.25))
}

func (e *era) restart(b *testing.B) {
	if e.consumer != nil {
		stopProcess(b, e.consumer.Process)
	}
	began := time.Now()
	// Most sessions get no command, and must outlast the run on a slow machine too.
	e.consumer = e.Consumer(shortInterval, "SESSION_LEASE=1h")
	e.note("start", milliseconds(time.Since(began)))
	e.note("memory", peakMemoryMB(e.consumer.PID()))
}

// watchPeriodicWork notes each site's mean cost of an interval, over the same stretch of time.
func watchPeriodicWork(b *testing.B, eras []*era) {
	spent := func(e *era) map[string]float64 {
		return map[string]float64{
			"consumer": milliseconds(cpuTime(b, e.consumer.Process)), "nats": milliseconds(cpuTime(b, e.server)), "requests": float64(e.requests()),
			"miosa lists": float64(e.MIOSA.Count(standin.CallList)), "e2b lists": float64(e.E2B.Count(standin.CallList)),
		}
	}
	time.Sleep(historyInterval) // for what the acquires left to do
	before, from := map[*era]map[string]float64{}, time.Now()
	for _, e := range eras {
		before[e] = spent(e)
	}
	time.Sleep(historyIntervals * historyInterval)
	for _, e := range eras {
		for name, total := range spent(e) {
			e.note(name, (total-before[e][name])/historyIntervals)
		}
	}
	to := time.Now()
	for _, e := range eras {
		// One reading may fall just outside.
		longestWait(b, e.site, len(e.sessions), from, to, historyIntervals-1)
		for _, provider := range bothProviders {
			if lists := e.samples[provider+" lists"][0]; lists < 0.8 {
				b.Fatalf("%s got %g list calls an interval, so its sandboxes were not checked in each", provider, lists)
			}
		}
	}
}

func (e *era) timeCommands(b *testing.B, round int) {
	const each = 10
	session := e.sessions[round*37%len(e.sessions)]
	e.note("usage", timeEach(b, each, func(ctx context.Context) error { return e.usage(ctx, session) })...)
	e.note("exec", timeEach(b, each, func(ctx context.Context) error { return e.execTrue(ctx, session) })...)
	e.note("session", timeEach(b, each/2, func(ctx context.Context) error {
		next := newUserSession()
		if err := e.acquire(ctx, next, events.MIOSA); err != nil {
			return err
		}
		return e.do(ctx, next.Release())
	})...)
	e.drain(b)
}

// pastUser is all that a real session left behind once its sandbox had been paused.
type pastUser struct {
	provider, userID string
	commandIDs       []string
	sandbox          standin.Sandbox
	// messages are its record, its readings, and its commands' journal entries and results.
	messages []*nats.Msg
}

// addHistory gives each provider n copies of one real past user.
func addHistory(b *testing.B, s *site, n int) {
	brief := s.Consumer(shortInterval, "IDLE_PAUSE_AFTER=1s")
	var originals []pastUser
	for _, provider := range bothProviders {
		originals = append(originals, liveOneSession(b, s, provider))
	}
	stopProcess(b, brief.Process)
	for i := range n {
		for _, original := range originals {
			original.copyInto(b, s, i)
		}
	}
	select {
	case <-s.JS.PublishAsyncComplete():
	case <-time.After(testenv.Patience):
		b.Fatal("NATS did not take the history")
	}
	records, err := s.JS.Stream(b.Context(), streams.BucketStream(streams.BucketUsers))
	must(b, err)
	if got, want := int(records.CachedInfo().State.Msgs), len(originals)*(n+1); got != want {
		b.Fatalf("there are %d user records, want %d", got, want)
	}
}

func recordKey(userID string) string { return base64.RawURLEncoding.EncodeToString([]byte(userID)) }

func liveOneSession(b *testing.B, s *site, provider string) pastUser {
	session := newUserSession()
	acquired, released := s.OK(session.Acquire(provider)), s.OK(session.Release())
	users := streams.OpenBucket(s.JS, streams.BucketUsers)
	testenv.Eventually(b, "a record with a closed session and nothing left to do", func() bool {
		r, err := streams.Load[state.Record](b.Context(), users, recordKey(session.UserID))
		must(b, err)
		return r != nil && r.Idle && len(r.Sessions) == 1 && !r.Sessions[0].Open()
	})
	u := pastUser{provider: provider, userID: session.UserID, commandIDs: []string{acquired.ID, released.ID}}
	if u.sandbox, _ = s.standIn(provider).Sandbox(acquired.Sandbox.ID); u.sandbox.State != standin.StatePaused {
		b.Fatalf("the past user's sandbox is %s, want paused", u.sandbox.State)
	}
	keep := func(stream, subject string) {
		for _, msg := range s.Messages(stream, subject) {
			u.messages = append(u.messages, &nats.Msg{Subject: msg.Subject, Data: msg.Data})
		}
	}
	keep(streams.BucketStream(streams.BucketUsers), streams.BucketPrefix(streams.BucketUsers)+recordKey(u.userID))
	keep(events.StreamUsage, events.UsageSubject(provider, u.sandbox.ID))
	for _, id := range u.commandIDs {
		keep(streams.BucketStream(streams.BucketJournal), streams.BucketPrefix(streams.BucketJournal)+id)
		keep(events.StreamResults, events.ResultSubject(id))
	}
	return u
}

// copyInto makes the user again under other IDs, in NATS and at the provider.
func (u pastUser) copyInto(b *testing.B, s *site, i int) {
	session := newUserSession()
	metadata := maps.Clone(u.sandbox.Metadata)
	for key, value := range metadata {
		metadata[key] = strings.ReplaceAll(value, u.userID, session.UserID)
	}
	seed := standin.Seed{Metadata: metadata, Paused: true}
	if u.provider == events.MIOSA {
		seed.Name, seed.UserID = fmt.Sprint("past-", i), session.UserID
	}
	sandboxID, err := s.standIn(u.provider).Seed(seed)
	must(b, err)
	renames := []string{u.userID, session.UserID, recordKey(u.userID), recordKey(session.UserID), u.sandbox.ID, sandboxID}
	for _, id := range u.commandIDs {
		renames = append(renames, id, rand.Text())
	}
	for _, msg := range u.messages {
		subject, body := msg.Subject, string(msg.Data)
		for pair := range slices.Chunk(renames, 2) {
			subject, body = strings.ReplaceAll(subject, pair[0], pair[1]), strings.ReplaceAll(body, pair[0], pair[1])
		}
		_, err := s.JS.PublishAsync(subject, []byte(body), jetstream.WithStallWait(testenv.Patience))
		must(b, err)
	}
}
