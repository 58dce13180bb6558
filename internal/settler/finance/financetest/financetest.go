// Package financetest gives tests a real usage stream and ledger, and fills them.
package financetest

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/meter/metertest"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// Office is a stream and a ledger. No settler runs between them: the ledger is
// behind until the test calls Settle.
type Office struct {
	NATS *testenv.NATSServer
	JS   jetstream.JetStream
	// OwnerURL is for a settler.
	OwnerURL string
	// AnalystURL is a role that can only select from the views, in a time zone far from UTC.
	AnalystURL string
	// Ledger is connected as the analyst.
	Ledger *ledger.Ledger

	t      testing.TB
	writer *ledger.Ledger
	last   map[string]events.Reading
}

// New gives an empty stream and an empty, migrated ledger.
func New(t testing.TB) *Office {
	t.Helper()
	o := &Office{t: t, NATS: testenv.NATS(t), last: map[string]events.Reading{}}
	o.JS = o.NATS.JetStream(t)
	o.must(streams.Ensure(t.Context(), o.JS, 1, streams.Usage()))
	o.OwnerURL = testenv.Database(t)
	o.writer = o.open(o.OwnerURL)
	o.must(o.writer.Migrate(t.Context()))
	o.AnalystURL = o.addAnalyst(o.OwnerURL)
	o.Ledger = o.open(o.AnalystURL)
	return o
}

func (o *Office) must(err error) {
	o.t.Helper()
	if err != nil {
		o.t.Fatal(err)
	}
}

func (o *Office) open(url string) *ledger.Ledger {
	l, err := ledger.Open(context.Background(), url)
	o.must(err)
	o.t.Cleanup(l.Close)
	return l
}

func (o *Office) addAnalyst(owner string) string {
	conn, err := pgx.Connect(o.t.Context(), owner)
	o.must(err)
	defer func() { o.must(conn.Close(o.t.Context())) }()
	var views string
	o.must(conn.QueryRow(o.t.Context(), `SELECT string_agg('ledger.' || viewname, ', ') FROM pg_views WHERE schemaname = 'ledger'`).Scan(&views))
	role := "analyst_" + strings.ToLower(rand.Text())
	_, err = conn.Exec(o.t.Context(), fmt.Sprintf(`
		CREATE ROLE %[1]s LOGIN PASSWORD '%[1]s';
		ALTER ROLE %[1]s SET timezone = 'Pacific/Kiritimati';
		GRANT USAGE ON SCHEMA ledger TO %[1]s;
		GRANT SELECT ON %[2]s TO %[1]s`, role, views))
	o.must(err)
	analyst, err := url.Parse(owner)
	o.must(err)
	analyst.User = url.UserPassword(role, role)
	return analyst.String()
}

// Use is one entry's reading, on a sandbox of 2 vCPUs and 4 GiB at the published rates.
type Use struct {
	Provider, Sandbox, User, Session string
	// Org is the value of the label org.
	Org string
	// From and Booked are UTC, as 2006-01-02 15:04. Booked is the end of the reading unless set.
	From, Booked string
	// Time is negative in a correction that takes time back.
	Time time.Duration
	// Kind is compute, or idle without a session, unless set.
	Kind events.Kind
	// TrueUp is the amount of a true-up.
	TrueUp events.Micros
	// Reported, if set, is the provider's own figure.
	Reported events.Micros
}

// At reads a UTC time written as 2006-01-02 15:04.
func (o *Office) At(text string) time.Time {
	at, err := time.Parse("2006-01-02 15:04", text)
	o.must(err)
	return at
}

// Meter publishes readings, and gives what they charge.
func (o *Office) Meter(uses ...Use) (charged events.Micros) {
	o.t.Helper()
	for _, u := range uses {
		r := o.reading(u)
		booked := r.To
		if u.Booked != "" {
			booked = o.At(u.Booked)
		}
		body, err := events.Marshal(events.NewUsageEvent(r, booked))
		o.must(err)
		o.publish(events.UsageSubject(r.Provider, r.SandboxID), body, booked)
		charged += r.Entries[0].AmountMicros
	}
	return charged
}

func (o *Office) reading(u Use) events.Reading {
	from := o.At(u.From)
	rate, _ := metertest.Rates().At(u.Provider, from)
	perHour := rate.PerHour(2, 4096)
	e := events.Entry{Kind: events.KindCompute, SessionID: u.Session, RunningMS: u.Time.Milliseconds()}
	e.AmountMicros = meter.Accrued{}.Plus(perHour, e.RunningMS).Micros()
	switch {
	case u.TrueUp != 0:
		e.Kind, e.AmountMicros = events.KindTrueUp, u.TrueUp
	case u.Kind != "":
		e.Kind = u.Kind
	case u.Session == "":
		e.Kind = events.KindIdle
	}
	if u.Org != "" {
		e.Labels = events.Labels{"org": u.Org}
	}
	last := o.last[u.Sandbox]
	r := events.Reading{
		Provider: u.Provider, SandboxID: u.Sandbox, Seq: last.Seq + 1, UserID: u.User, State: events.StatePaused,
		From: from, To: from.Add(u.Time.Abs()), VCPUs: 2, MemoryMB: 4096, USDPerHour: perHour.String(), Entries: []events.Entry{e},
		TotalRunningMS: last.TotalRunningMS + e.RunningMS, TotalMicros: last.TotalMicros + e.AmountMicros,
	}
	if u.Reported != 0 {
		r.ReportedMicros = &u.Reported
	}
	o.last[u.Sandbox] = r
	return r
}

// Lose takes a reading and never publishes it.
func (o *Office) Lose(u Use) { o.reading(u) }

// Adjust publishes an adjustment that is booked at the given time.
func (o *Office) Adjust(a events.Adjustment, booked string) {
	o.t.Helper()
	body, err := events.Marshal(events.NewAdjustmentEvent(a, o.At(booked)))
	o.must(err)
	o.publish(events.AdjustmentSubject(a.ID), body, o.At(booked))
}

// Garble publishes a message that the ledger rejects.
func (o *Office) Garble(subject string) { o.publish(subject, []byte("not JSON"), time.Now()) }

func (o *Office) publish(subject string, body []byte, booked time.Time) {
	o.t.Helper()
	header := nats.Header{events.HeaderBookedAt: {booked.Format(time.RFC3339Nano)}}
	_, err := o.JS.PublishMsg(o.t.Context(), &nats.Msg{Subject: subject, Header: header, Data: body})
	o.must(err)
}

// Messages counts what the stream holds.
func (o *Office) Messages() int {
	stream, err := o.JS.Stream(o.t.Context(), events.StreamUsage)
	o.must(err)
	return int(stream.CachedInfo().State.Msgs)
}

// RecreateStream loses every event. The ledger does not know.
func (o *Office) RecreateStream() {
	o.NATS.DeleteStream(o.JS, events.StreamUsage)
	o.must(streams.Ensure(o.t.Context(), o.JS, 1, streams.Usage()))
}

// Settle brings the ledger up to the end of the stream.
func (o *Office) Settle() { o.SettleAsOf(afterTheTest()) }

// afterTheTest stands in for a running settler, which keeps settled_through fresh.
// With the present time, reports would call the ledger behind once a test had taken 20 s.
func afterTheTest() time.Time { return time.Now().Add(time.Hour) }

// SettleAsOf is Settle by a settler that has not run since the given time.
func (o *Office) SettleAsOf(through time.Time) {
	o.t.Helper()
	ctx := o.t.Context()
	status, err := o.writer.Status(ctx)
	o.must(err)
	tx, err := o.writer.Begin(ctx, status.Position)
	o.must(err)
	defer tx.Close(ctx)
	at, err := settle.ReadAfter(ctx, o.JS, status.Position, func(records []ledger.Record) error {
		_, err := tx.Add(ctx, records)
		return err
	})
	o.must(err)
	o.must(tx.Commit(ctx, at, through))
}
