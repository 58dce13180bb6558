package ledger

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
)

// Record is one message of the usage stream, decoded.
type Record struct {
	Position
	Subject string
	Body    []byte
	// Event is set unless Problem is.
	Event events.Billable
	// Problem is why the message cannot be settled.
	Problem error
	// FirstBooked is set on an imported event: when it entered its first stream.
	FirstBooked time.Time
	// ImportBegins is set on an import's first event, and ImportEnds, to its ID, on its last.
	ImportBegins *Import
	ImportEnds   string

	// Inert marks a message that settles nothing by itself: a staged event, the commit of some, or an import's mark.
	Inert bool
	// Staged is set on an event that a commit has posted. It is where the stream holds
	// the event, while Position is the commit's.
	Staged Position
}

// Import is an import that has begun.
type Import struct {
	ID string
	// From and To span the periods and bookings of the events that it has to publish.
	From, To time.Time
}

// settles reports whether the record has an event for the ledger.
func (r *Record) settles() bool { return r.Problem == nil && !r.Inert }

// StoredAt is when the stream stored the message, as precisely as Postgres keeps it.
func (p Position) StoredAt() time.Time { return time.Unix(0, p.StoredNS).Truncate(time.Microsecond) }

// BookedAt is the booked_at that this copy of the event gives.
func (r *Record) BookedAt() time.Time {
	if r.FirstBooked.IsZero() {
		return r.StoredAt()
	}
	return r.FirstBooked.Truncate(time.Microsecond)
}

// sandboxKey is a sandbox, or the provider and name of another kind of [events.Key].
type sandboxKey struct{ name, provider string }

// eventKey is the primary key of settled_events.
type eventKey struct {
	sandboxKey
	seq int64
}

func keyOf(e events.Billable) eventKey {
	k := e.Key()
	return eventKey{sandboxKey{k.Name, k.Provider}, k.Seq}
}

func (k eventKey) String() string {
	switch k.provider {
	case "":
		return "adjustment " + k.name
	case events.KeyClose:
		return fmt.Sprintf("part %d of the close of %s", k.seq, k.name)
	case events.KeyAcceptance:
		return "acceptance " + k.name
	}
	return fmt.Sprintf("reading %d of %s", k.seq, events.Identity(k.provider, k.name))
}

// keyColumns is a list of keys in the shape that unnest takes.
type keyColumns struct {
	names, providers []string
	seqs             []int64
}

func (c *keyColumns) add(k eventKey) {
	c.names, c.providers, c.seqs = append(c.names, k.name), append(c.providers, k.provider), append(c.seqs, k.seq)
}

// entryRow is a row of entry_rows. Empty text is stored as null.
type entryRow struct {
	sumKey
	seq                          int64
	line                         int
	start, end, booked           time.Time
	runningMS, micros            int64
	usdPerHour                   string
	adjustmentID, origin, reason string
	author                       string
}

// sumKey is a row's identity in entry_sums. Its dates are days since 1970.
type sumKey struct {
	bookedMonth, day                   int32
	vcpus, memoryMB                    int32
	user, provider, sandbox, sessionID string
	kind                               events.Kind
	labels                             string
}

// appendEntries appends the entries that an event makes when booked at the given time.
func appendEntries(rows []entryRow, e events.Billable, booked time.Time) []entryRow {
	row := entryRow{booked: booked, line: 1}
	row.bookedMonth = dayOf(booked) - int32(booked.UTC().Day()-1)
	if a := e.Adjustment; a != nil {
		row.start, row.end = e.Period()
		row.day, row.kind, row.micros = dayOf(row.start), events.KindAdjustment, int64(a.AmountMicros)
		row.user, row.provider, row.sandbox, row.sessionID = a.UserID, a.Provider, a.SandboxID, a.SessionID
		row.labels, row.adjustmentID, row.reason = labelsJSON(a.Labels), a.ID, a.Reason
		row.origin, row.author = string(cmp.Or(a.Origin, events.OriginManual)), a.Author
		return append(rows, row)
	}
	r := e.Reading
	if r == nil {
		return rows
	}
	row.user, row.provider, row.sandbox, row.seq = r.UserID, r.Provider, r.SandboxID, r.Seq
	row.start, row.end, row.day = r.From, r.To, dayOf(r.From)
	row.vcpus, row.memoryMB, row.usdPerHour = int32(r.VCPUs), int32(r.MemoryMB), r.USDPerHour
	for i, line := range r.Entries {
		row.line, row.kind, row.sessionID, row.labels = i+1, line.Kind, line.SessionID, labelsJSON(line.Labels)
		row.runningMS, row.micros = line.RunningMS, int64(line.AmountMicros)
		rows = append(rows, row)
	}
	return rows
}

const secondsPerDay = 24 * 60 * 60

func dayOf(t time.Time) int32 { return int32(t.Unix() / secondsPerDay) }

// labelsJSON gives equal labels equal text. Unlike encoding/json it escapes
// nothing beyond ASCII, which a database in the SQL_ASCII encoding would refuse.
func labelsJSON(labels events.Labels) string {
	if len(labels) == 0 {
		return "{}"
	}
	keys := slices.AppendSeq(make([]string, 0, events.MaxLabels), maps.Keys(labels))
	slices.Sort(keys)
	out := make([]byte, 0, 256)
	for _, key := range keys {
		out = appendQuoted(append(out, ','), key)
		out = appendQuoted(append(out, ':'), labels[key])
	}
	out[0] = '{'
	return string(append(out, '}'))
}

func appendQuoted(out []byte, s string) []byte {
	out = append(out, '"')
	for _, c := range []byte(s) {
		if c < ' ' || c == '"' || c == '\\' {
			out = fmt.Appendf(out, `\u%04x`, c)
		} else {
			out = append(out, c)
		}
	}
	return append(out, '"')
}
