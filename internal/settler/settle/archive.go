package settle

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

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

// archived is one line of an archive.
type archived struct {
	line  int
	body  []byte
	event events.Billable
	// bookedAt is zero if the line has none; the event is then booked when it is imported.
	bookedAt time.Time
	// announces is how many events the archive that begins here has, or 0, and ends says that one ends here.
	announces int
	ends      bool
}

func parseArchived(text []byte) (a archived, err error) {
	var cut attributes
	if a.body, cut, err = cutAttributes(text); err != nil {
		a.body = text // which the decoder refuses in the ledger's words
	}
	if a.event, err = events.DecodeUsage(a.body); err != nil {
		return a, err
	}
	if version, _ := strconv.Atoi(string(cut.version)); version > archiveVersion {
		return a, fmt.Errorf("the archive is of version %d, and this settler reads up to %d; use a newer one", version, archiveVersion)
	}
	a.announces, _ = strconv.Atoi(string(cut.count)) // anything else announces nothing
	if a.ends = cut.end != nil; cut.bookedAt == nil {
		return a, nil
	}
	var value string
	if json.Unmarshal(cut.bookedAt, &value) != nil {
		value = string(cut.bookedAt)
	}
	a.bookedAt, err = parseBookedAt(bookedAtAttribute, value)
	a.bookedAt = a.bookedAt.Truncate(time.Microsecond)
	return a, err
}

// eachLine parses the lines that are not blank. It reads UTF-8 with or without
// a byte-order mark, and the UTF-16 that a redirection in PowerShell writes.
func eachLine(ctx context.Context, archive io.Reader, fn func(archived, error) error) error {
	in := bufio.NewReaderSize(archive, 64<<10)
	if mark, _ := in.Peek(2); string(mark) == "\xff\xfe" || string(mark) == "\xfe\xff" {
		in = bufio.NewReader(transform.NewReader(in, unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewDecoder()))
	} else if string(mark) == "\x1f\x8b" {
		return errors.New("the archive is compressed; run gunzip -c FILE | settler import -")
	}
	lines := bufio.NewScanner(in)
	lines.Buffer(nil, 64<<20)
	lines.Split(splitLines)
	n := 1
	for ; lines.Scan(); n++ {
		// Files that were joined end to end have a mark on later lines too.
		text := bytes.TrimSpace(bytes.TrimPrefix(lines.Bytes(), []byte("\ufeff")))
		if len(text) == 0 {
			continue
		}
		a, err := parseArchived(text)
		a.line = n
		if err := errors.Join(ctx.Err(), fn(a, err)); err != nil {
			return err
		}
	}
	if err := lines.Err(); err != nil {
		return fmt.Errorf("read line %d of the archive: %w", n, err)
	}
	return nil
}

// splitLines ends a line at LF, CRLF or a lone CR.
func splitLines(data []byte, atEOF bool) (advance int, line []byte, err error) {
	advance, line, err = bufio.ScanLines(data, atEOF)
	if line == nil && len(data) > 0 {
		line = data[:len(data)-1] // a CR at the very end may yet be followed by LF
	}
	if i := bytes.IndexByte(line, '\r'); i >= 0 {
		return i + 1, data[:i], nil
	}
	if advance == 0 {
		return 0, nil, err
	}
	return advance, line, err
}
