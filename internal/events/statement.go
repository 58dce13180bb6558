package events

import (
	"encoding/json"
	"fmt"
	"strings"
	"time"
)

// MonthLayout is how a close writes its month.
const MonthLayout = "2006-01"

// Close is one part of the closing of a month. Together the parts list the events
// that the statement took, so it depends on neither their order nor their booking.
// Every part says the same but for Part, Members and Opening.
type Close struct {
	// ID tells this close's parts from those of a rival for the same month.
	ID       string    `json:"id"`
	Month    string    `json:"month"`
	ClosedAt time.Time `json:"closed_at"`
	Author   string    `json:"author"`
	// Entries, AmountMicros and Digest are of the whole statement.
	Entries      int64  `json:"entries"`
	AmountMicros Micros `json:"amount_micros"`
	Digest       string `json:"digest"`
	// Part counts from 1 to Parts.
	Part    int64    `json:"part"`
	Parts   int64    `json:"parts"`
	Members []Member `json:"members,omitempty"`
	// Opening, in a ledger's first close, lists what had been booked in earlier months.
	Opening []Member `json:"opening,omitempty"`
}

// Member is an adjustment, or the readings of one sandbox from FirstSeq to LastSeq.
type Member struct {
	// Provider is empty for an adjustment.
	Provider string `json:"provider,omitempty"`
	// ID is the sandbox's or the adjustment's.
	ID       string `json:"id"`
	FirstSeq int64  `json:"first_seq,omitempty"`
	LastSeq  int64  `json:"last_seq,omitempty"`
}

// Acceptance records that somebody has dealt with some warnings.
type Acceptance struct {
	ID         string    `json:"id"`
	AcceptedAt time.Time `json:"accepted_at"`
	Author     string    `json:"author"`
	Reason     string    `json:"reason"`
	// Warnings are their IDs in the ledger. A warning that changes gets another ID.
	Warnings []string `json:"warnings"`
}

// Commit posts, all at once, the events that were staged under [HeaderBatch].
// Until it is in the stream they count for nothing.
type Commit struct {
	Batch string `json:"batch"`
	// FirstSeq is where the stream holds the first of them.
	FirstSeq uint64 `json:"first_seq"`
	Events   int    `json:"events"`
}

// CloseEvent carries one part of a close.
type CloseEvent struct {
	Envelope
	Data Close `json:"data"`
}

// AcceptanceEvent carries one acceptance.
type AcceptanceEvent struct {
	Envelope
	Data Acceptance `json:"data"`
}

// CommitEvent carries one commit.
type CommitEvent struct {
	Envelope
	Data Commit `json:"data"`
}

func financeEnvelope(eventType, id, subject string, made time.Time) Envelope {
	return Envelope{SpecVersion: "1.0", Type: eventType, Source: "sandmeter/finance", ID: id, Time: made.UTC(), Subject: subject}
}

// NewCloseEvent wraps one part of a close.
func NewCloseEvent(c Close) CloseEvent {
	return CloseEvent{Envelope: financeEnvelope(TypeClose, fmt.Sprintf("%s:%d", c.ID, c.Part), c.Month, c.ClosedAt), Data: c}
}

// NewAcceptanceEvent wraps an acceptance.
func NewAcceptanceEvent(a Acceptance) AcceptanceEvent {
	return AcceptanceEvent{Envelope: financeEnvelope(TypeAcceptance, a.ID, a.Author, a.AcceptedAt), Data: a}
}

// NewCommitEvent wraps a commit that was made at the given time.
func NewCommitEvent(c Commit, made time.Time) CommitEvent {
	return CommitEvent{Envelope: financeEnvelope(TypeCommit, c.Batch, c.Batch, made), Data: c}
}

// Key gives the part's key. The first part has its month's, so a month is closed once.
func (c *Close) Key() Key {
	if c.Part == 1 {
		return Key{Provider: KeyClose, Name: c.Month, Seq: 1}
	}
	return Key{Provider: KeyClose, Name: c.Month + " " + c.ID, Seq: c.Part}
}

// Validate reports everything that would keep the part out of the ledger.
func (c *Close) Validate() error {
	var p problems
	p.id("id", c.ID)
	if month, err := time.Parse(MonthLayout, c.Month); err != nil || month.Year() < 1970 || month.Year() > 9998 {
		p.addf("month must be such as 2026-11, got %.40q", c.Month)
	}
	p.moment("closed_at", c.ClosedAt)
	p.name("author", c.Author, true)
	p.name("digest", c.Digest, true)
	p.between("part", &c.Part, 1, c.Parts)
	for _, list := range [][]Member{c.Members, c.Opening} {
		for _, m := range list {
			if !m.valid() {
				p.addf("%.40q is neither an adjustment nor a range of a sandbox's readings", m.ID)
				return p.plainErr()
			}
		}
	}
	return p.plainErr()
}

func (m Member) valid() bool {
	if m.Provider == "" {
		return ValidUserID(m.ID) && m.FirstSeq == 0 && m.LastSeq == 0
	}
	return ValidID(m.Provider) && ValidUserID(m.ID) && m.FirstSeq >= 1 && m.FirstSeq <= m.LastSeq
}

// maxWarningIDBytes leaves room for a provider, a sandbox and a few numbers.
const maxWarningIDBytes = 1024

// Validate reports everything that would keep the acceptance out of the ledger.
func (a *Acceptance) Validate() error {
	var p problems
	p.id("id", a.ID)
	p.moment("accepted_at", a.AcceptedAt)
	p.name("author", a.Author, true)
	p.text("reason", strings.TrimSpace(a.Reason), true, MaxReasonBytes)
	for _, id := range a.Warnings {
		if len(p) == 0 {
			p.text("a warning's ID", id, true, maxWarningIDBytes)
		}
	}
	return p.plainErr()
}

// validated is a pointer to the data of an event.
type validated[T any] interface {
	*T
	Validate() error
}

// decodeData reads an event whose type is known to have data of type T.
func decodeData[T any, P validated[T]](body []byte) (*T, error) {
	var event struct {
		Envelope
		Data T `json:"data"`
	}
	if err := json.Unmarshal(body, &event); err != nil {
		return nil, unreadable(err)
	}
	if err := event.validate(); err != nil {
		return nil, err
	}
	if err := P(&event.Data).Validate(); err != nil {
		return nil, err
	}
	return &event.Data, nil
}

// DecodeCommit reads a message on [CommitSubject].
func DecodeCommit(body []byte) (Commit, error) {
	var event CommitEvent
	if err := json.Unmarshal(body, &event); err != nil {
		return Commit{}, unreadable(err)
	}
	if c := event.Data; event.Type != TypeCommit || c.Batch == "" || c.FirstSeq == 0 || c.Events < 1 {
		return Commit{}, fmt.Errorf("a commit must be of type %s, and have batch, first_seq and events", TypeCommit)
	}
	return event.Data, nil
}
