package ledger

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"strings"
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
	// typicalEntryBytes sizes a buffer beforehand.
	typicalEntryBytes = 256
)

func (b *copyBuffer) row(columns uint16) {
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

// copyRows copies encoded rows into target, which is a table with its columns.
func copyRows(ctx context.Context, tx pgx.Tx, target string, rows io.Reader) error {
	framed := io.MultiReader(strings.NewReader(copyHeader), rows, strings.NewReader(copyTrailer))
	if _, err := tx.Conn().PgConn().CopyFrom(ctx, framed, "COPY "+target+" FROM STDIN (FORMAT binary)"); err != nil {
		return fmt.Errorf("write to the ledger: %w", err)
	}
	return nil
}

// eventReader encodes events as they are read, so that a batch's bodies are not in memory twice.
type eventReader struct {
	rest   []*booking
	buffer copyBuffer
}

func (r *eventReader) Read(p []byte) (int, error) {
	for ; len(r.rest) > 0 && len(r.buffer.data) < len(p); r.rest = r.rest[1:] {
		r.buffer.event(r.rest[0])
	}
	n := copy(p, r.buffer.data)
	r.buffer.data = append(r.buffer.data[:0], r.buffer.data[n:]...)
	if len(r.rest) == 0 && len(r.buffer.data) == 0 {
		return n, io.EOF
	}
	return n, nil
}

const eventColumns = `settled_events (seq, booked_at, name, provider, body)`

func (b *copyBuffer) event(e *booking) {
	b.row(5)
	b.bigint(e.key.seq)
	b.timestamp(e.at)
	b.text(e.key.name)
	b.text(e.key.provider)
	b.bytea(e.body)
}

const entryColumns = `entry_rows (seq, vcpus, memory_mb, line, period_start, period_end, booked_at, running_ms, amount_micros,
	provider, sandbox_id, kind, user_id, session_id, labels, usd_per_hour, adjustment_id, origin, reason, author)`

func (b *copyBuffer) entry(e *entry) {
	b.row(20)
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
	b.textOrNull(e.author)
}
