package finance

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
)

// maxPartBytes keeps each part of a close, and each acceptance, well inside a NATS message.
const maxPartBytes = 256 << 10

// Closing is what closing a month would do.
type Closing struct {
	Month Period
	// Closed is set if the month has been closed already. Nothing else then is.
	Closed *ledger.Statement
	ledger.Contents
	// First means that this is the ledger's first close, which also fixes the opening.
	First         bool
	OpeningAmount events.Micros
	// Obstacles say why the month cannot be closed now.
	Obstacles []string

	opening []events.Member
	// after is how far the stream was read.
	after uint64
}

// PlanClose works out a month's close. Without a stream, the plan is good only for showing.
func PlanClose(ctx context.Context, snapshot *ledger.Snapshot, stream *Stream, month Period) (*Closing, error) {
	c := &Closing{Month: month}
	closed, err := c.readCloses(ctx, snapshot, stream)
	if err != nil || c.Closed != nil {
		return c, err
	}
	if len(closed) > 0 && month.Start.Before(closed[0].Month) {
		return nil, fmt.Errorf("%s came before the first close, of %s, so it is in the opening and cannot be closed", month, MonthOf(closed[0].Month))
	}
	if err := c.findObstacles(ctx, snapshot, stream, closed); err != nil {
		return nil, err
	}
	if c.Contents, err = snapshot.Contents(ctx, month.Start); err != nil {
		return nil, err
	}
	if c.First = len(closed) == 0; c.First {
		c.opening, c.OpeningAmount, err = snapshot.Opening(ctx, month.Start)
	}
	return c, err
}

// readCloses lists the closed months, with those that the ledger has yet to settle, and sets Closed if the month is one.
func (c *Closing) readCloses(ctx context.Context, snapshot *ledger.Snapshot, stream *Stream) ([]ledger.Statement, error) {
	closed, err := snapshot.Statements(ctx)
	if err == nil && stream != nil {
		var reader *financeReader
		if reader, err = stream.unsettled(ctx, snapshot.State); err != nil {
			return nil, err
		}
		// What the ledger has yet to settle is not in the plan, and so can overtake it.
		c.after = reader.after
		err = reader.read(ctx, func(e events.Billable) error {
			if part := e.Close; part != nil && part.Part == 1 {
				closed = append(closed, statementOf(part))
			}
			return nil
		})
	}
	if i := slices.IndexFunc(closed, func(s ledger.Statement) bool { return s.Month.Equal(c.Month.Start) }); i >= 0 {
		c.Closed = &closed[i]
	}
	return closed, err
}

func statementOf(part *events.Close) ledger.Statement {
	month, _ := time.Parse(MonthLayout, part.Month) // decoding has checked it
	return ledger.Statement{Month: month, ClosedAt: part.ClosedAt, ClosedBy: part.Author, Entries: part.Entries, Amount: part.AmountMicros, Digest: part.Digest}
}

func (c *Closing) findObstacles(ctx context.Context, snapshot *ledger.Snapshot, stream *Stream, closed []ledger.Statement) error {
	now := time.Now()
	var backlog *Backlog
	if stream != nil {
		found, err := stream.Backlog(ctx, snapshot.State)
		if err != nil {
			return err
		}
		now, backlog = stream.now(), &found
	}
	if now.Before(c.Month.End) {
		c.Obstacles = append(c.Obstacles, fmt.Sprintf("%s has not ended in UTC.", c.Month))
	}
	if len(closed) > 0 {
		if next := MonthOf(closed[len(closed)-1].Month.AddDate(0, 1, 0)); next != c.Month {
			c.Obstacles = append(c.Obstacles, fmt.Sprintf("Months are closed in order, and the next is %s (%s).", next, next.Start.Format(MonthLayout)))
		}
	}
	warnings, err := Warnings(ctx, snapshot, ledger.Selection{Start: c.Month.Start, End: c.Month.End, Statement: true}, backlog, now)
	c.Obstacles = append(c.Obstacles, warnings...)
	return err
}

// Summary ends a sentence with what the statement holds, or is one about a month that was already closed.
func (c *Closing) Summary() string {
	if s := c.Closed; s != nil {
		return fmt.Sprintf("%s was closed by %s on %s, with %s and %s in all.", c.Month, printable(s.ClosedBy), DayOf(s.ClosedAt),
			count(s.Entries, "entry", "entries"), Dollars(s.Amount))
	}
	summary := fmt.Sprintf("%s and %s in all.", count(c.Entries, "entry", "entries"), Dollars(c.Amount))
	if c.First {
		summary += fmt.Sprintf("\nAs the first close, it also fixes the opening: %s booked in earlier months, which no statement takes.", Dollars(c.OpeningAmount))
	}
	return summary
}

// Apply closes the month. It fails with [ErrOvertaken] if a month has been closed
// since the plan was made, or an adjustment posted that the statement should take.
func (c *Closing) Apply(ctx context.Context, stream *Stream, author string) error {
	if len(c.Obstacles) > 0 {
		return fmt.Errorf("%s was not closed:\n%s", c.Month, strings.Join(c.Obstacles, "\n"))
	}
	header := events.Close{
		ID: rand.Text(), Month: c.Month.Start.Format(MonthLayout), ClosedAt: stream.now().UTC().Truncate(time.Microsecond), Author: author,
		Entries: c.Entries, AmountMicros: c.Amount, Digest: c.Digest,
	}
	parts := splitClose(header, c.Members, c.opening, stream.partBytes())
	return stream.post(ctx, posting{
		after: c.after, count: len(parts),
		each: func(send func(*nats.Msg) error) (err error) {
			for i := 0; i < len(parts) && err == nil; i++ {
				if err = parts[i].Validate(); err == nil {
					err = sendEvent(send, events.CloseSubject, events.NewCloseEvent(parts[i]))
				}
			}
			return err
		},
		overtakenBy: func(e events.Billable) bool {
			a := e.Adjustment
			return e.Close != nil || (a != nil && !a.From.IsZero() && a.From.Before(c.Month.End))
		},
	})
}

func (s *Stream) partBytes() int { return min(maxPartBytes, int(s.js.Conn().MaxPayload())/2) }

// splitClose makes at least one part.
func splitClose(header events.Close, members, opening []events.Member, limit int) []events.Close {
	size := func(m events.Member) int {
		return escapedBytes(m.ID) + len(m.Provider) + len(`{"provider":"","id":"","first_seq":,"last_seq":},`) + 2*len("9223372036854775807")
	}
	parts := []events.Close{header}
	for i, chunk := range chunkBySize(members, size, limit) {
		if i > 0 {
			parts = append(parts, header)
		}
		parts[i].Members = chunk
	}
	for _, chunk := range chunkBySize(opening, size, limit) {
		parts = append(parts, header)
		parts[len(parts)-1].Opening = chunk
	}
	for i := range parts {
		parts[i].Part, parts[i].Parts = int64(i+1), int64(len(parts))
	}
	return parts
}

// escapedBytes is the most that text without control characters takes in JSON.
func escapedBytes(text string) int { return 2 * len(text) }

// chunkBySize cuts a list into runs whose sizes add up to at most limit, or that have one item.
func chunkBySize[T any](list []T, size func(T) int, limit int) (chunks [][]T) {
	first, used := 0, 0
	for i, item := range list {
		if used += size(item); used > limit && i > first {
			chunks, first, used = append(chunks, list[first:i]), i, size(item)
		}
	}
	if first < len(list) {
		chunks = append(chunks, list[first:])
	}
	return chunks
}

// Close closes a month once the ledger has caught up, and gives the plan that it
// carried out. If the plan's Closed is set, somebody had done so before.
func Close(ctx context.Context, l *ledger.Ledger, stream *Stream, month Period, author string) (*Closing, error) {
	for {
		if _, err := stream.Await(ctx, l); err != nil {
			return nil, err
		}
		var c *Closing
		err := l.Read(ctx, func(snapshot *ledger.Snapshot) (err error) {
			c, err = PlanClose(ctx, snapshot, stream, month)
			return err
		})
		if err == nil && c.Closed == nil {
			err = c.Apply(ctx, stream, author)
		}
		if !errors.Is(err, ErrOvertaken) {
			return c, err
		}
	}
}
