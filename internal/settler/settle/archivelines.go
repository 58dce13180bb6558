package settle

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"runtime"
	"strconv"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/sandmeter/sandmeter/internal/events"
)

const (
	// Lines are parsed in batches of about batchText bytes, at most maxParsers at once.
	batchText  = 128 << 10
	maxParsers = 8
	// typicalLine is the least that a line counts for.
	typicalLine = 512
)

// archived is one line of an archive. It has text until it is parsed, and then either problem or the rest.
type archived struct {
	line    int
	text    []byte
	problem error

	message importMessage
	fact    fact
	// closing is set if the event is a part of a close.
	closing *events.Close
	// announces is how many events the archive that begins here has, or 0, and ends says that one ends here.
	announces int
	ends      bool
}

func (a *archived) parse() error {
	body, cut, err := cutAttributes(a.text)
	if err != nil {
		body = a.text // which the decoder refuses in the ledger's words
	}
	if version, _ := strconv.Atoi(string(cut.version)); version > archiveVersion {
		return fmt.Errorf("the archive is of version %d, and this settler reads up to %d; use a newer one", version, archiveVersion)
	}
	event, err := events.DecodeUsage(body)
	if err != nil {
		return err
	}
	booked, err := readBooking(cut.bookedAt)
	a.message, a.fact = importMessage{Subject: event.NATSSubject(), Body: body, Booked: booked}, factOf(event, booked)
	a.announces, _ = strconv.Atoi(string(cut.count)) // anything else announces nothing
	a.ends, a.closing = cut.end != nil, event.Close
	return err
}

// readBooking gives Unix microseconds. A line without the attribute is unbooked, and is booked when it is imported.
func readBooking(attribute json.RawMessage) (int64, error) {
	if attribute == nil {
		return unbooked, nil
	}
	var value string
	if json.Unmarshal(attribute, &value) != nil {
		value = string(attribute)
	}
	at, err := parseBookedAt(bookedAtAttribute, value)
	if err == nil && time.Until(at) > 24*time.Hour {
		err = fmt.Errorf("%s is in the future: %s", bookedAtAttribute, formatBookedAt(at))
	}
	return at.UnixMicro(), err
}

// eachArchived parses an archive's lines on several cores, and passes them to fn in order.
func eachArchived(ctx context.Context, archive io.Reader, fn func(*archived) error) error {
	var parsing []chan []archived
	defer func() {
		for _, parsed := range parsing {
			<-parsed
		}
	}()
	passOn := func(leave int) error {
		for len(parsing) > leave {
			batch := <-parsing[0]
			parsing = parsing[1:]
			for i := range batch {
				if err := fn(&batch[i]); err != nil {
					return err
				}
			}
		}
		return ctx.Err()
	}
	err := eachBatchOfLines(archive, func(batch []archived) error {
		parsed := make(chan []archived, 1)
		parsing = append(parsing, parsed)
		go func() {
			for i := range batch {
				batch[i].problem = batch[i].parse()
			}
			parsed <- batch
		}()
		return passOn(min(2*runtime.GOMAXPROCS(0), maxParsers))
	})
	if err != nil {
		return err
	}
	return passOn(0)
}

// eachBatchOfLines gives the lines that are not blank. It reads UTF-8 with or without
// a byte-order mark, and the UTF-16 that a redirection in PowerShell writes.
func eachBatchOfLines(archive io.Reader, fn func([]archived) error) error {
	in := bufio.NewReaderSize(archive, 64<<10)
	if mark, _ := in.Peek(2); string(mark) == "\xff\xfe" || string(mark) == "\xfe\xff" {
		in = bufio.NewReader(transform.NewReader(in, unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewDecoder()))
	} else if string(mark) == "\x1f\x8b" {
		return errors.New("the archive is compressed; run gunzip -c FILE | settler import -")
	}
	lines := bufio.NewScanner(in)
	lines.Buffer(nil, 64<<20)
	lines.Split(splitLines)
	var batch []archived
	n, size := 1, 0
	for ; lines.Scan(); n++ {
		// Files that were joined end to end have a mark on later lines too.
		text := bytes.TrimSpace(bytes.TrimPrefix(lines.Bytes(), []byte("\ufeff")))
		if len(text) == 0 {
			continue
		}
		batch, size = append(batch, archived{line: n, text: bytes.Clone(text)}), size+max(len(text), typicalLine)
		if size < batchText {
			continue
		}
		if err := fn(batch); err != nil {
			return err
		}
		batch, size = make([]archived, 0, len(batch)), 0
	}
	if err := lines.Err(); err != nil {
		return fmt.Errorf("read line %d of the archive: %w", n, err)
	}
	return fn(batch)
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
