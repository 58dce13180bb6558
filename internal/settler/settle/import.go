package settle

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"log/slog"
	"math"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/streams"
)

const (
	// namedBadLines is how many bad lines an error names.
	namedBadLines = 20
	// importWindow is how many events may await their acknowledgement.
	importWindow = 256
	// headerRoom is what an imported message's headers take of NATS's size limit.
	headerRoom = 80
)

// Imported is what became of an archive's events.
type Imported struct {
	// Added counts those that were published, and Present those that the stream already had.
	Added, Present int
	// Rivals counts those whose key the stream had already given to another event.
	Rivals int
}

// Import publishes those events of an archive that the usage stream lacks,
// creating the stream if need be. It needs no database. It reads the archive
// twice, and publishes nothing if any line is bad. Interrupted, it can be run again.
func Import(ctx context.Context, cfg streams.Config, archive io.ReadSeeker, log *slog.Logger) (Imported, error) {
	js, err := dial(cfg, streams.RoleSettler, log)
	if err != nil {
		return Imported{}, err
	}
	defer js.Conn().Close()
	imp := importer{js: js, booked: map[fingerprint]int64{}, unmet: map[uint64]struct{}{}, seed: maphash.MakeSeed()}
	if err := imp.survey(ctx, archive); err != nil {
		return Imported{}, err
	}
	if err := ensureUsage(ctx, js, streams.NewKeeper(js, cfg.Replicas, streams.Usage())); err != nil {
		return Imported{}, err
	}
	if err := imp.findPresent(ctx); err != nil {
		return Imported{}, err
	}
	if _, err := archive.Seek(0, io.SeekStart); err != nil {
		return Imported{}, fmt.Errorf("go back to the archive's start: %w", err)
	}
	if err := imp.publish(ctx, archive); err != nil {
		return Imported{}, fmt.Errorf("%w; run the import again, and it adds only what is still missing", err)
	}
	return imp.Imported, nil
}

// fingerprint is as much of an event's digest as tells it from all others.
type fingerprint [16]byte

func fingerprintOf(e events.Billable) fingerprint {
	digest := e.Digest()
	return fingerprint(digest[:16])
}

// absent is the booking time of an event that the stream does not have.
const absent = math.MaxInt64

type importer struct {
	Imported
	js jetstream.JetStream
	// booked holds, for each of the archive's events, the Unix microsecond at which the stream books it.
	booked map[fingerprint]int64
	// unmet holds a hash of each of their keys, until the stream shows an event under it.
	unmet    map[uint64]struct{}
	seed     maphash.Seed
	inFlight []jetstream.PubAckFuture
}

func (imp *importer) keyOf(e events.Billable) uint64 { return maphash.Comparable(imp.seed, e.Key()) }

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

// survey checks every line, and notes each event.
func (imp *importer) survey(ctx context.Context, archive io.Reader) error {
	var faults []error
	bad, limit := 0, int(imp.js.Conn().MaxPayload())-headerRoom
	err := eachLine(ctx, archive, func(a archived, err error) error {
		switch {
		case err != nil:
		case len(a.body) > limit:
			err = fmt.Errorf("the event has %d bytes, and NATS takes %d; raise its max_payload", len(a.body), limit)
		case time.Until(a.bookedAt) > 24*time.Hour:
			err = fmt.Errorf("%s is in the future: %s", bookedAtAttribute, formatBookedAt(a.bookedAt))
		default:
			imp.booked[fingerprintOf(a.event)], imp.unmet[imp.keyOf(a.event)] = absent, struct{}{}
			return nil
		}
		if bad++; bad <= namedBadLines {
			faults = append(faults, fmt.Errorf("line %d: %w", a.line, err))
		}
		return nil
	})
	if err != nil || bad == 0 {
		return err
	}
	if bad > namedBadLines {
		faults = append(faults, fmt.Errorf("and %d more", bad-namedBadLines))
	}
	return fmt.Errorf("nothing was imported; an archive has one event on each line, so mend or remove these:\n%w", errors.Join(faults...))
}

// findPresent reads the whole stream, since NATS itself remembers repeats for only two minutes.
func (imp *importer) findPresent(ctx context.Context) error {
	f, err := openFeed(ctx, imp.js, ledger.Position{})
	if err != nil {
		return err
	}
	defer f.close(ctx)
	return f.each(ctx, f.state.LastSeq, func(batch []ledger.Record) error {
		for _, r := range batch {
			if r.Problem != nil || r.Inert {
				continue
			}
			id, key := fingerprintOf(r.Event), imp.keyOf(r.Event)
			if at, wanted := imp.booked[id]; wanted {
				imp.booked[id] = min(at, r.BookedAt().UnixMicro())
			} else if _, first := imp.unmet[key]; first {
				imp.Rivals++
			}
			delete(imp.unmet, key)
		}
		return nil
	})
}

func (imp *importer) publish(ctx context.Context, archive io.Reader) error {
	err := eachLine(ctx, archive, func(a archived, err error) error {
		if err != nil {
			return fmt.Errorf("line %d changed during the import: %w", a.line, err)
		}
		id, want := fingerprintOf(a.event), int64(absent-1)
		msg := &nats.Msg{Subject: a.event.NATSSubject(), Data: a.body, Header: nats.Header{}}
		if !a.bookedAt.IsZero() {
			want = a.bookedAt.UnixMicro()
			msg.Header.Set(events.HeaderBookedAt, formatBookedAt(a.bookedAt))
		}
		// A copy that the stream books later does not count: ours is what restores booked_at.
		if imp.booked[id] <= want {
			imp.Present++
			return nil
		}
		imp.booked[id] = want
		ack, err := imp.js.PublishMsgAsync(msg)
		if err != nil {
			return fmt.Errorf("publish line %d: %w", a.line, err)
		}
		imp.inFlight = append(imp.inFlight, ack)
		return imp.await(ctx, importWindow)
	})
	if err != nil {
		return err
	}
	return imp.await(ctx, 0)
}

// await waits until at most left publishes are unacknowledged.
func (imp *importer) await(ctx context.Context, left int) error {
	for ; len(imp.inFlight) > left; imp.inFlight = imp.inFlight[1:] {
		select {
		case <-imp.inFlight[0].Ok():
			imp.Added++
		case err := <-imp.inFlight[0].Err():
			return fmt.Errorf("publish to stream %s: %w", events.StreamUsage, err)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}
