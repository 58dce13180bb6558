package events

import (
	"strings"
	"time"
)

// MaxReasonBytes limits an adjustment's reason.
const MaxReasonBytes = 4096

// AdjustmentOrigin is what posted an adjustment.
type AdjustmentOrigin string

// The origins. A later repricing nets out the adjustments of earlier ones, and leaves manual ones alone.
const (
	OriginManual  AdjustmentOrigin = "manual"
	OriginReprice AdjustmentOrigin = "reprice"
)

// Adjustment is a credit or charge posted by finance.
type Adjustment struct {
	// ID is the adjustment's key: the ledger takes one adjustment under each.
	ID     string `json:"id"`
	UserID string `json:"user_id"`
	// AmountMicros is negative for a credit.
	AmountMicros Micros `json:"amount_micros"`
	Reason       string `json:"reason"`
	// Origin is manual if empty.
	Origin    AdjustmentOrigin `json:"origin,omitempty"`
	Provider  string           `json:"provider,omitempty"`
	SandboxID string           `json:"sandbox_id,omitempty"`
	SessionID string           `json:"session_id,omitempty"`
	Labels    Labels           `json:"labels,omitempty"`
	// From and To are the period that it is for; it counts on From's UTC day.
	// Without them it is for the moment of its event.
	From time.Time `json:"from,omitzero"`
	To   time.Time `json:"to,omitzero"`
	// Author is who posted it. With one, ID may be any text that a user's ID may.
	Author string `json:"author,omitempty"`
	// ThroughSeq is the last reading of the sandbox that a repricing took into account.
	ThroughSeq int64 `json:"through_seq,omitempty"`
}

// AdjustmentEvent carries one adjustment.
type AdjustmentEvent struct {
	Envelope
	Data Adjustment `json:"data"`
}

// NewAdjustmentEvent wraps an adjustment that was made at the given time.
func NewAdjustmentEvent(a Adjustment, made time.Time) AdjustmentEvent {
	return AdjustmentEvent{Envelope: financeEnvelope(TypeAdjustment, a.ID, a.UserID, made), Data: a}
}

// Validate reports everything that would keep the adjustment out of the ledger.
func (a Adjustment) Validate() error {
	var p problems
	if a.Author == "" {
		// Free text came with authors, so a replay still rejects what was rejected before them.
		p.id("id", a.ID)
	} else {
		p.name("id", a.ID, true)
		p.name("author", a.Author, true)
	}
	p.name("user_id", a.UserID, true)
	p.between("amount_micros", new(int64(a.AmountMicros)), -MaxCharge, MaxCharge)
	if a.AmountMicros == 0 {
		// Settled, it would use its ID up and hide that the amount was left out or misspelt.
		p.addf("amount_micros is missing or zero")
	}
	p.text("reason", strings.TrimSpace(a.Reason), true, MaxReasonBytes)
	if a.Origin != "" && a.Origin != OriginManual && a.Origin != OriginReprice {
		p.addf("origin must be %s or %s, got %.40q", OriginManual, OriginReprice, a.Origin)
	}
	if a.Provider != "" {
		p.id("provider", a.Provider)
	}
	p.name("sandbox_id", a.SandboxID, false)
	p.name("session_id", a.SessionID, false)
	p.storableLabels(a.Labels)
	if !a.From.IsZero() || !a.To.IsZero() {
		p.period(a.From, a.To)
	}
	return p.plainErr()
}
