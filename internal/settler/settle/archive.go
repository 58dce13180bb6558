package settle

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
)

// bookedAtAttribute is the CloudEvents extension that carries booked_at in an archive.
const bookedAtAttribute = "bookedat"

// Archive writes every settled event to w as JSON Lines, in order of booking, and counts them.
func Archive(ctx context.Context, l *ledger.Ledger, w io.Writer) (int, error) {
	if err := l.Ready(ctx); err != nil {
		return 0, err
	}
	out, count := bufio.NewWriterSize(w, 64<<10), 0
	err := l.EachEvent(ctx, func(body []byte, bookedAt time.Time) error {
		line, _, err := cutBookedAt(body)
		if err != nil {
			return fmt.Errorf("a stored event is damaged, which settler replay mends: %w", err)
		}
		count++
		_, err = fmt.Fprintf(out, "%s,%q:%q}\n", line[:len(line)-1], bookedAtAttribute, formatBookedAt(bookedAt))
		return err
	})
	if err == nil {
		err = out.Flush()
	}
	if err != nil {
		return 0, fmt.Errorf("write the archive: %w", err)
	}
	return count, nil
}

func formatBookedAt(t time.Time) string { return t.UTC().Format(time.RFC3339Nano) }

// cutBookedAt puts a JSON object on one line without its bookedat attribute,
// whose value it also returns. Every other member keeps its bytes and its place.
func cutBookedAt(object []byte) (rest []byte, value json.RawMessage, err error) {
	var compact bytes.Buffer
	if err := json.Compact(&compact, object); err != nil {
		return nil, nil, err
	}
	object = compact.Bytes()
	if !bytes.Contains(object, []byte(bookedAtAttribute)) {
		return object, nil, nil
	}
	dec := json.NewDecoder(bytes.NewReader(object))
	if _, err := dec.Token(); err != nil {
		return nil, nil, err
	}
	rest = append(make([]byte, 0, len(object)), '{')
	for dec.More() {
		start := dec.InputOffset()
		name, err := dec.Token()
		if err != nil {
			return nil, nil, err
		}
		var member json.RawMessage
		if err := dec.Decode(&member); err != nil {
			return nil, nil, err
		}
		if name == bookedAtAttribute {
			value = member
			continue
		}
		if len(rest) > 1 {
			rest = append(rest, ',')
		}
		rest = append(rest, bytes.TrimPrefix(object[start:dec.InputOffset()], []byte(","))...)
	}
	return append(rest, '}'), value, nil
}

// archived is one line of an archive.
type archived struct {
	line  int
	body  []byte
	event events.Billable
	// bookedAt is zero if the line has none; the event is then booked when it is imported.
	bookedAt time.Time
}

func parseArchived(text []byte) (a archived, err error) {
	if a.event, err = events.DecodeUsage(text); err != nil {
		return a, err
	}
	var raw json.RawMessage
	if a.body, raw, err = cutBookedAt(text); err != nil || raw == nil {
		return a, err
	}
	var value string
	if json.Unmarshal(raw, &value) != nil {
		value = string(raw)
	}
	a.bookedAt, err = parseBookedAt(bookedAtAttribute, value)
	a.bookedAt = a.bookedAt.Truncate(time.Microsecond)
	return a, err
}
