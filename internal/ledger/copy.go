package ledger

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
)

// copyBuffer builds rows in COPY's binary format. pgx's CopyFrom would box each
// value and look up its codec, on the one goroutine that Postgres waits for.
type copyBuffer struct{ data []byte }

const (
	copyHeader  = "PGCOPY\n\xff\r\n\x00" + "\x00\x00\x00\x00" + "\x00\x00\x00\x00"
	copyTrailer = "\xff\xff"
	// postgresEpoch is the year 2000, in Unix microseconds.
	postgresEpoch = 946_684_800_000_000
	jsonbVersion  = 1
)

func (b *copyBuffer) row(columns uint16) {
	if len(b.data) == 0 {
		b.data = append(b.data, copyHeader...)
	}
	b.data = binary.BigEndian.AppendUint16(b.data, columns)
}

func (b *copyBuffer) length(n int) { b.data = binary.BigEndian.AppendUint32(b.data, uint32(n)) }
func (b *copyBuffer) null()        { b.length(-1) }

func (b *copyBuffer) integer(v int32) {
	b.length(4)
	b.data = binary.BigEndian.AppendUint32(b.data, uint32(v))
}

func (b *copyBuffer) bigint(v int64) {
	b.length(8)
	b.data = binary.BigEndian.AppendUint64(b.data, uint64(v))
}

func (b *copyBuffer) timestamp(t time.Time) { b.bigint(t.UnixMicro() - postgresEpoch) }

func (b *copyBuffer) text(s string) {
	b.length(len(s))
	b.data = append(b.data, s...)
}

func (b *copyBuffer) textOrNull(s string) {
	if s == "" {
		b.null()
		return
	}
	b.text(s)
}

func (b *copyBuffer) bytea(v []byte) {
	b.length(len(v))
	b.data = append(b.data, v...)
}

func (b *copyBuffer) jsonb(s string) {
	b.length(1 + len(s))
	b.data = append(append(b.data, jsonbVersion), s...)
}

// send copies the rows into target, a table with its columns, and empties the buffer.
func (b *copyBuffer) send(ctx context.Context, tx pgx.Tx, target string) error {
	if len(b.data) == 0 {
		return nil
	}
	data := append(b.data, copyTrailer...) //nolint:gocritic // the buffer takes the grown array back below
	b.data = data[:0]
	if _, err := tx.Conn().PgConn().CopyFrom(ctx, bytes.NewReader(data), "COPY "+target+" FROM STDIN (FORMAT binary)"); err != nil {
		return fmt.Errorf("write to the ledger: %w", err)
	}
	return nil
}

const eventColumns = `settled_events (seq, booked_at, name, provider, body)`

func (b *copyBuffer) event(key eventKey, booked time.Time, body []byte) {
	b.row(5)
	b.bigint(key.seq)
	b.timestamp(booked)
	b.text(key.name)
	b.text(key.provider)
	b.bytea(body)
}

const entryColumns = `entry_rows (seq, vcpus, memory_mb, line, period_start, period_end, booked_at, running_ms, amount_micros,
	provider, sandbox_id, kind, user_id, session_id, labels, usd_per_hour, adjustment_id, origin, reason)`

func (b *copyBuffer) entry(e *entry) {
	b.row(19)
	if e.adjustmentID == "" {
		b.bigint(e.seq)
		b.integer(e.vcpus)
		b.integer(e.memoryMB)
	} else {
		b.null()
		b.null()
		b.null()
	}
	b.integer(int32(e.line))
	b.timestamp(e.start)
	b.timestamp(e.end)
	b.timestamp(e.booked)
	b.bigint(e.runningMS)
	b.bigint(e.micros)
	b.textOrNull(e.provider)
	b.textOrNull(e.sandbox)
	b.text(string(e.kind))
	b.text(e.user)
	b.textOrNull(e.sessionID)
	b.jsonb(e.labels)
	b.textOrNull(e.usdPerHour)
	b.textOrNull(e.adjustmentID)
	b.textOrNull(e.origin)
	b.textOrNull(e.reason)
}
