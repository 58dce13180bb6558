package bench_test

import (
	"context"
	"encoding/json"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/sandmeter/sandmeter/internal/events"
)

// createPlain is the table that anybody would make for the entries.
const createPlain = `
	CREATE TABLE copied (
		provider text, sandbox_id text, seq bigint, line integer, kind text, user_id text, session_id text, labels jsonb,
		period_start timestamptz, period_end timestamptz, booked_at timestamptz, running_ms bigint, amount_micros bigint,
		vcpus integer, memory_mb integer, usd_per_hour text, PRIMARY KEY (provider, sandbox_id, seq, line));
	CREATE INDEX ON copied (user_id, booked_at);
	CREATE INDEX ON copied (session_id)`

// copyRate is rows a second for one COPY of the load's entries, made beforehand, into a new table.
func copyRate(b *testing.B, db benchLedger, u usageLoad) float64 {
	rows := make([][]any, u.events())
	for i := range rows {
		r := u.reading(i)
		e := r.Entries[0]
		rows[i] = []any{
			r.Provider, r.SandboxID, r.Seq, 1, string(e.Kind), r.UserID, e.SessionID, `{"org":"acme"}`,
			r.From, r.To, r.To, e.RunningMS, int64(e.AmountMicros), r.VCPUs, r.MemoryMB, r.USDPerHour,
		}
	}
	db.exec(b, createPlain)
	defer db.rest(b)
	defer db.exec(b, `DROP TABLE copied`)
	began := time.Now()
	_, err := db.CopyFrom(b.Context(), pgx.Identifier{"copied"}, []string{
		"provider", "sandbox_id", "seq", "line", "kind", "user_id", "session_id", "labels",
		"period_start", "period_end", "booked_at", "running_ms", "amount_micros", "vcpus", "memory_mb", "usd_per_hour",
	}, pgx.CopyFromRows(rows))
	must(b, err)
	return perSecond(len(rows), began)
}

const perEventWorkers = 8

// perEventRate is events a second for the usual consumer on the stream's first n
// events: each gets a transaction that stores it once and updates one total, then an ack.
func perEventRate(b *testing.B, db benchLedger, js jetstream.JetStream, n int) float64 {
	db.exec(b, `CREATE TABLE each_entry (LIKE ledger.entry_rows INCLUDING ALL);
		CREATE TABLE each_total (provider text, sandbox_id text, running_ms bigint, amount_micros bigint, PRIMARY KEY (provider, sandbox_id))`)
	defer db.rest(b)
	defer db.exec(b, `DROP TABLE each_entry, each_total`)
	consumer, err := js.CreateConsumer(b.Context(), events.StreamUsage, jetstream.ConsumerConfig{AckWait: time.Hour, MemoryStorage: true})
	must(b, err)
	began := time.Now()
	messages, err := consumer.Messages(jetstream.StopAfter(n))
	must(b, err)
	defer messages.Stop()
	workers, ctx := errgroup.WithContext(b.Context())
	workers.SetLimit(perEventWorkers)
	for range n {
		msg, err := messages.Next(jetstream.NextMaxWait(time.Minute))
		must(b, err)
		workers.Go(func() error { return settleOne(ctx, db, msg) })
	}
	must(b, workers.Wait())
	return perSecond(n, began)
}

func settleOne(ctx context.Context, db benchLedger, msg jetstream.Msg) error {
	var event events.UsageEvent
	if err := json.Unmarshal(msg.Data(), &event); err != nil {
		return err
	}
	r, e := event.Data, event.Data.Entries[0]
	err := pgx.BeginFunc(ctx, db, func(tx pgx.Tx) error {
		added, err := tx.Exec(ctx, `
			INSERT INTO each_entry (provider, sandbox_id, seq, line, kind, user_id, session_id, labels,
				period_start, period_end, booked_at, running_ms, amount_micros, vcpus, memory_mb, usd_per_hour)
			VALUES ($1, $2, $3, 1, $4, $5, $6, $7, $8, $9, $9, $10, $11, $12, $13, $14) ON CONFLICT DO NOTHING`,
			r.Provider, r.SandboxID, r.Seq, e.Kind, r.UserID, e.SessionID, e.Labels, r.From, r.To, e.RunningMS, e.AmountMicros, r.VCPUs, r.MemoryMB, r.USDPerHour)
		if err != nil || added.RowsAffected() == 0 {
			return err
		}
		_, err = tx.Exec(ctx, `
			INSERT INTO each_total AS t VALUES ($1, $2, $3, $4) ON CONFLICT (provider, sandbox_id)
			DO UPDATE SET running_ms = t.running_ms + $3, amount_micros = t.amount_micros + $4`,
			r.Provider, r.SandboxID, e.RunningMS, e.AmountMicros)
		return err
	})
	if err != nil {
		return err
	}
	return msg.Ack()
}
