package settle

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/streams"
)

const (
	// namedBadLines is how many bad lines an error names.
	namedBadLines = 20
	// importWindow is how many events may await their acknowledgement.
	importWindow = 1024
	// headerRoom is what an imported message's booking takes of NATS's size limit.
	headerRoom = 80
	// markRoom is the most that the headers which begin and end an import take.
	markRoom = 200
	// comparingRecords is how many of the stream's messages are read at a time.
	comparingRecords = 1_000
	// messageChunk is how many bytes of events are compressed together.
	messageChunk = 512 << 10
)

// ErrCutShort means that an archive lacks its end.
var ErrCutShort = errors.New("the archive was cut short")

// ErrOtherCloses means that an archive and the stream each have a close that the other lacks.
var ErrOtherCloses = errors.New("the archive and the stream were closed apart from each other")

// ImportStage is what an import is doing.
type ImportStage int

// The stages, in order.
const (
	// StageChecking counts the archive's events, of a total that is 0 if the archive does not give it.
	StageChecking ImportStage = iota
	// StageComparing counts the stream's messages.
	StageComparing
	// StagePublishing counts the events that NATS has stored.
	StagePublishing
)

// ImportOptions may be left zero.
type ImportOptions struct {
	// Partial imports an archive that was cut short. The import then stays unfinished until the whole archive is imported.
	Partial  bool
	Progress func(stage ImportStage, done, total uint64)
}

// Imported is what became of an archive's events.
type Imported struct {
	// Added counts those that were published, and Present those that the stream already had.
	Added, Present int
	// Rivals counts those whose key the stream had already given to another event.
	Rivals int
	// Missing counts those that the archive says it has, and lacks. Unfinished means that its end is among them.
	Missing    int
	Unfinished bool
	// Months are the past months that were changed.
	Months []MonthChange
	// Gaps are the first of GapCount that its readings show, among themselves and with the stream's.
	Gaps     []ImportedGap
	GapCount int
}

// Import publishes those events of an archive that the usage stream lacks, creating the
// stream if need be. It needs no database, and publishes nothing if any line is bad. Its
// first and last messages are marked, so that the ledger warns in between. Interrupted, it can be run again.
func Import(ctx context.Context, cfg streams.Config, archive io.Reader, opts ImportOptions, log *slog.Logger) (Imported, error) {
	js, err := dial(cfg, streams.RoleSettler, log)
	if err != nil {
		return Imported{}, err
	}
	defer js.Conn().Close()
	scratch := newScratch()
	defer scratch.close()
	imp := importer{
		js: js, opts: opts, plan: newImportPlan(scratch), messages: spill[importMessage]{scratch: scratch, limit: messageChunk},
		archiveCloses: closes{}, streamCloses: closes{},
	}
	if err := imp.readArchive(ctx, archive); err != nil || imp.events == 0 {
		return Imported{}, err
	}
	if err := ensureUsage(ctx, js, streams.NewKeeper(js, cfg.Replicas, streams.Usage())); err != nil {
		return Imported{}, err
	}
	if err := imp.readStream(ctx); err != nil {
		return Imported{}, err
	}
	if err := checkCloses(imp.archiveCloses, imp.streamCloses); err != nil {
		return Imported{}, err
	}
	if err := imp.plan.decide(); err != nil {
		return Imported{}, err
	}
	if err := imp.publish(ctx); err != nil {
		return Imported{}, fmt.Errorf("the import is unfinished: %w; run it again, and it adds only what is still missing", err)
	}
	return Imported{
		Added: imp.plan.count, Present: imp.events - imp.plan.count, Rivals: imp.plan.rivals,
		Missing: max(imp.announced-imp.events, 0), Unfinished: imp.cutShort(),
		Months: imp.plan.pastMonths(time.Now(), imp.streamCloses.lastNotIn(nil)), Gaps: imp.plan.gaps, GapCount: imp.plan.gapCount,
	}, nil
}

type importer struct {
	js       jetstream.JetStream
	opts     ImportOptions
	plan     *importPlan
	messages spill[importMessage]

	// events counts the archive's, and announced those that it says it has. Archives may have been joined, so each that begins must end.
	events, announced, begun, ended int
	// identity is the same each time that an archive is imported, and for one that was cut short as for the whole.
	identity [sha256.Size]byte

	// resumed means that the stream has the beginning of an import of this archive, and no end.
	resumed bool

	archiveCloses, streamCloses closes
}

// closes has the month of each close, by its ID.
type closes map[string]string

func (c closes) add(part *events.Close) {
	if part != nil {
		c[part.ID] = part.Month
	}
}

// lastNotIn gives the latest month of the closes that other lacks, or "".
func (c closes) lastNotIn(other closes) (last string) {
	for id, month := range c {
		if other[id] == "" {
			last = max(last, month)
		}
	}
	return last
}

// checkCloses refuses to join two histories. Each close took what those before it had left,
// so two that were made in ignorance of each other may both have taken the same entry.
func checkCloses(archive, stream closes) error {
	theirs, ours := archive.lastNotIn(stream), stream.lastNotIn(archive)
	if theirs == "" || ours == "" {
		return nil
	}
	return fmt.Errorf("%w: the archive has a close of %s that the stream lacks, and lacks the stream's close of %s, so an entry could be invoiced twice. "+
		"Nothing was imported; check NATS_URL, or import a newer archive that has both", ErrOtherCloses, theirs, ours)
}

// importMessage is an event that is ready to publish.
type importMessage struct {
	Subject string
	Body    []byte
	Booked  int64
}

func (imp *importer) id() string     { return fmt.Sprintf("%x", imp.identity[:16]) }
func (imp *importer) cutShort() bool { return imp.ended < imp.begun }

func (imp *importer) progress(stage ImportStage, done, total int) {
	if imp.opts.Progress != nil {
		imp.opts.Progress(stage, uint64(done), uint64(total))
	}
}

// readArchive checks every line, and sets each event aside.
func (imp *importer) readArchive(ctx context.Context, archive io.Reader) error {
	var faults []error
	bad, limit := 0, int(imp.js.Conn().MaxPayload())-headerRoom
	err := eachArchived(ctx, archive, func(a *archived) error {
		if size := len(a.message.Body); a.problem == nil && size > limit {
			a.problem = fmt.Errorf("the event has %d bytes, and NATS takes %d; raise its max_payload", size, limit)
		}
		if a.problem == nil {
			return imp.add(a)
		}
		if bad++; bad <= namedBadLines {
			faults = append(faults, fmt.Errorf("line %d: %w", a.line, a.problem))
		}
		return nil
	})
	if err != nil {
		return err
	}
	if bad > namedBadLines {
		faults = append(faults, fmt.Errorf("and %d more", bad-namedBadLines))
	}
	if bad > 0 {
		err = fmt.Errorf("nothing was imported; an archive has one event on each line, so mend or remove these:\n%w", errors.Join(faults...))
	}
	if imp.cutShort() && !imp.opts.Partial {
		return errors.Join(fmt.Errorf("%w: it has %d of its %d events, and not the last. Make or copy it again; to import what there is, add --partial",
			ErrCutShort, imp.events, imp.announced), err)
	}
	return err
}

func (imp *importer) add(a *archived) error {
	imp.events++
	f := a.fact
	f.Ordinal, f.Line = imp.events, a.line
	// What an archive has announced is known by its first line.
	if a.announces > 0 || imp.events > imp.announced {
		imp.identity = sha256.Sum256(append(imp.identity[:], f.Fingerprint...))
	}
	if a.announces > 0 {
		imp.identity = sha256.Sum256(strconv.AppendInt(imp.identity[:], int64(a.announces), 10))
		imp.announced, imp.begun = imp.announced+a.announces, imp.begun+1
	}
	if a.ends {
		imp.ended++
	}
	imp.archiveCloses.add(a.closing)
	imp.progress(StageChecking, imp.events, imp.announced)
	return errors.Join(imp.plan.add(f), imp.messages.add(a.message, len(a.message.Body)))
}

func factOf(e events.Billable, booked int64) fact {
	digest := e.Digest()
	f := fact{Key: e.Key(), Booked: booked, Fingerprint: string(digest[:16])}
	from, to := e.Period()
	f.From, f.To = from.UnixMicro(), to.UnixMicro()
	switch {
	case e.Reading != nil:
		f.Reading = ledger.Summarize(e.Reading)
		f.Entries, f.Amount = len(e.Reading.Entries), events.Micros(f.Reading.After.Micros-f.Reading.Before.Micros)
	case e.Adjustment != nil:
		f.Entries, f.Amount = 1, e.Adjustment.AmountMicros
	}
	return f
}

// readStream reads all of it, since NATS itself remembers repeats for only two minutes.
func (imp *importer) readStream(ctx context.Context) error {
	f, err := openFeed(ctx, imp.js, ledger.Position{}, comparingRecords)
	if err != nil {
		return err
	}
	defer f.close(ctx)
	id := imp.id()
	return f.each(ctx, f.state.LastSeq, func(batch []ledger.Record) error {
		imp.progress(StageComparing, int(min(f.taken, f.state.Msgs)), int(f.state.Msgs))
		for i := range batch {
			r := &batch[i]
			imp.resumed = (imp.resumed || (r.ImportBegins != nil && r.ImportBegins.ID == id)) && r.ImportEnds != id
			if r.Problem != nil || r.Inert {
				continue
			}
			imp.streamCloses.add(r.Event.Close)
			if err := imp.plan.add(factOf(r.Event, r.BookedAt().UnixMicro())); err != nil {
				return err
			}
		}
		return nil
	})
}

// publish sends what the plan wants. The last goes only once all before it are stored, since it says that they are.
func (imp *importer) publish(ctx context.Context) error {
	if imp.plan.count == 0 && imp.resumed && !imp.cutShort() {
		return imp.mark(ctx, nats.Header{events.HeaderImportEnds: {imp.id()}})
	}
	ordinal, sent, stored := 0, 0, 0
	window := streams.NewWindow(imp.js, importWindow, func(*jetstream.PubAck) {
		stored++
		imp.progress(StagePublishing, stored, imp.plan.count)
	})
	return imp.messages.each(func(messages []importMessage) error {
		for _, m := range messages {
			if ordinal++; imp.plan.wanted.Bit(ordinal) == 0 {
				continue
			}
			sent++
			if err := imp.send(ctx, window, m, sent == 1, sent == imp.plan.count); err != nil {
				return err
			}
		}
		return nil
	})
}

func (imp *importer) send(ctx context.Context, window *streams.Window, m importMessage, first, last bool) error {
	msg := &nats.Msg{Subject: m.Subject, Data: m.Body, Header: nats.Header{}}
	if m.Booked != unbooked {
		msg.Header.Set(events.HeaderBookedAt, formatBookedAt(time.UnixMicro(m.Booked)))
	}
	if !first && !last {
		return window.Publish(ctx, msg)
	}
	begins, ends := nats.Header{}, nats.Header{}
	if first {
		begins.Set(events.HeaderImportBegins, formatImportBegins(imp.span()))
	}
	if last && !imp.cutShort() {
		ends.Set(events.HeaderImportEnds, imp.id())
	}
	if err := window.Drain(ctx); err != nil {
		return err
	}
	// An event that nearly fills a message has no room for the marks, which then go by themselves.
	if len(m.Body)+headerRoom+markRoom <= int(imp.js.Conn().MaxPayload()) {
		maps.Copy(msg.Header, begins)
		maps.Copy(msg.Header, ends)
		begins, ends = nil, nil
	}
	err := imp.mark(ctx, begins)
	if err == nil {
		err = window.Publish(ctx, msg)
	}
	if err == nil {
		err = window.Drain(ctx)
	}
	if err != nil {
		return err
	}
	return imp.mark(ctx, ends)
}

// mark publishes a message that has only the given headers, if there are any.
func (imp *importer) mark(ctx context.Context, header nats.Header) error {
	if len(header) == 0 {
		return nil
	}
	_, err := imp.js.PublishMsg(ctx, &nats.Msg{Subject: events.ImportSubject, Header: header})
	return err
}

// span is the time that the import concerns. What an archive lost at its end may be of any time since.
func (imp *importer) span() ledger.Import {
	span := ledger.Import{ID: imp.id(), From: time.UnixMicro(imp.plan.from), To: time.UnixMicro(imp.plan.to)}
	if now := time.Now(); imp.cutShort() && now.After(span.To) {
		span.To = now
	}
	return span
}
