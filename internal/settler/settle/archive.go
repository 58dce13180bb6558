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

// An archive has one event on each line and nothing else, so what it says of itself is in CloudEvents extensions.
const (
	// bookedAtAttribute is on every event.
	bookedAtAttribute = "bookedat"
	// versionAttribute and countAttribute are on the first event, and endAttribute on the last. Version 1 had none of them.
	versionAttribute = "archiveversion"
	countAttribute   = "archiveevents"
	endAttribute     = "archiveend"

	archiveVersion = 2
)

// Archive writes every settled event to w as JSON Lines, in order of booking, and counts them.
func Archive(ctx context.Context, l *ledger.Ledger, w io.Writer) (int, error) {
	if err := l.Ready(ctx); err != nil {
		return 0, err
	}
	out, count := bufio.NewWriterSize(w, 64<<10), 0
	err := l.EachEvent(ctx, func(body []byte, bookedAt time.Time, total int) error {
		line, _, err := cutAttributes(body)
		if err != nil {
			return fmt.Errorf("a stored event is damaged, which settler replay mends: %w", err)
		}
		line = line[:len(line)-1]
		if count++; count == 1 {
			line = fmt.Appendf(line, ",%q:%d,%q:%d", versionAttribute, archiveVersion, countAttribute, total)
		}
		if count == total {
			line = fmt.Appendf(line, ",%q:true", endAttribute)
		}
		_, err = fmt.Fprintf(out, "%s,%q:%q}\n", line, bookedAtAttribute, formatBookedAt(bookedAt))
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

// attributes are the values of an archive's own attributes on one line, or nil.
type attributes struct{ bookedAt, version, count, end json.RawMessage }

// cutAttributes puts a JSON object on one line without an archive's attributes. Every other member keeps its bytes and its place.
func cutAttributes(object []byte) (rest []byte, cut attributes, err error) {
	if bytes.ContainsAny(object, " \t\r\n") {
		var compact bytes.Buffer
		if err := json.Compact(&compact, object); err != nil {
			return nil, cut, err
		}
		object = compact.Bytes()
	}
	properties, err := events.SplitObject(object)
	rest = append(make([]byte, 0, len(object)), '{')
	for _, p := range properties {
		switch p.Name {
		case bookedAtAttribute:
			cut.bookedAt = p.Value
		case versionAttribute:
			cut.version = p.Value
		case countAttribute:
			cut.count = p.Value
		case endAttribute:
			cut.end = p.Value
		default:
			if len(rest) > 1 {
				rest = append(rest, ',')
			}
			rest = append(append(append(rest, p.QuotedName...), ':'), p.Value...)
		}
	}
	return append(rest, '}'), cut, err
}
