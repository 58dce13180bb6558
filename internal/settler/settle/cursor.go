package settle

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// pullBytes is what NATS may send ahead of the reader.
const pullBytes = 2 << 20

// cursor reads the usage stream in order, and fails at the first fault.
type cursor struct {
	js       jetstream.JetStream
	consumer jetstream.Consumer
}

// openCursor starts at seq.
func openCursor(ctx context.Context, js jetstream.JetStream, stream jetstream.Stream, seq uint64) (*cursor, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	// Being in memory, the consumer survives neither its stream nor its server.
	// While it answers, the stream is therefore still the one that it began on.
	// It has to outlast the settling of the largest commit, during which it is not read.
	consumer, err := stream.CreateConsumer(ctx, jetstream.ConsumerConfig{
		Description: "Sandmeter settler", DeliverPolicy: jetstream.DeliverByStartSequencePolicy, OptStartSeq: seq,
		AckPolicy: jetstream.AckNonePolicy, MemoryStorage: true, Replicas: 1, InactiveThreshold: 10 * time.Minute,
	})
	return &cursor{js: js, consumer: consumer}, err
}

// close deletes the consumer. One that cannot be deleted expires.
func (c *cursor) close(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	_ = c.js.DeleteConsumer(ctx, events.StreamUsage, c.consumer.CachedInfo().Name)
}

// message is one message of the usage stream.
type message struct {
	jetstream.Msg
	at ledger.Position
	// pending counts the messages that were behind it.
	pending uint64
}

// each passes messages to fn while it wants more, and until ctx ends.
func (c *cursor) each(ctx context.Context, fn func(message) (more bool, err error)) error {
	messages, err := c.consumer.Messages(
		streams.PullBytes(c.consumer, max(pullBytes, 4*int(c.js.Conn().MaxPayload()))),
		jetstream.PullExpiry(10*time.Second), jetstream.PullHeartbeat(5*time.Second))
	if err != nil {
		return err
	}
	defer messages.Stop()
	defer context.AfterFunc(ctx, messages.Stop)()
	for n := uint64(1); ; n++ {
		msg, err := messages.Next()
		if err != nil {
			return err
		}
		meta, err := msg.Metadata()
		if err != nil {
			return err
		}
		if meta.Sequence.Consumer != n {
			return errors.New("a message was lost on its way from NATS")
		}
		at := ledger.Position{Seq: meta.Sequence.Stream, StoredNS: meta.Timestamp.UnixNano()}
		if more, err := fn(message{Msg: msg, at: at, pending: meta.NumPending}); err != nil || !more {
			return err
		}
	}
}

func (m message) decode() ledger.Record {
	r := ledger.Record{Position: m.at, Subject: m.Subject(), Body: m.Data()}
	if r.Inert = r.Subject == events.ImportSubject && len(r.Body) == 0; !r.Inert {
		r.Event, r.Problem = events.DecodeUsage(r.Body)
	}
	header := m.Headers()
	if booked := header.Get(events.HeaderBookedAt); booked != "" && r.Problem == nil {
		r.FirstBooked, r.Problem = parseBookedAt("header "+events.HeaderBookedAt, booked)
	}
	r.ImportBegins = parseImportBegins(header.Get(events.HeaderImportBegins))
	if id := header.Get(events.HeaderImportEnds); events.ValidID(id) {
		r.ImportEnds = id
	}
	return r
}

func formatImportBegins(i ledger.Import) string {
	return i.ID + " " + formatBookedAt(i.From) + " " + formatBookedAt(i.To)
}

// parseImportBegins gives nil for anything that formatImportBegins did not write.
func parseImportBegins(value string) *ledger.Import {
	fields := strings.Fields(value)
	if len(fields) != 3 || !events.ValidID(fields[0]) {
		return nil
	}
	from, fromErr := parseBookedAt("", fields[1])
	to, toErr := parseBookedAt("", fields[2])
	if fromErr != nil || toErr != nil {
		return nil
	}
	return &ledger.Import{ID: fields[0], From: from, To: to}
}

func parseBookedAt(name, value string) (time.Time, error) {
	t, err := time.Parse(time.RFC3339Nano, value)
	if err != nil || t.Unix() < 0 || t.UTC().Year() > 9999 {
		return time.Time{}, fmt.Errorf("%s must be an RFC 3339 time from 1970 on, got %.40q", name, value)
	}
	return t, nil
}
