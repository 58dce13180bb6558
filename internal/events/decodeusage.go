package events

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/shopspring/decimal"
)

const (
	// MaxQuantity bounds a sandbox's totals. As money it is a trillion dollars, so anything beyond it is a fault.
	MaxQuantity = 1_000_000_000_000_000_000
	// MaxCharge bounds the money and the time in one event's entries, without their signs.
	// Reports add in 64 bits, which it takes over 900 such events to overflow.
	MaxCharge = MaxQuantity / 100
)

// Billable is a valid event of the usage stream. Exactly one of its pointers is set.
type Billable struct {
	Reading    *Reading
	Adjustment *Adjustment
	Close      *Close
	Acceptance *Acceptance
	// Time is the envelope's. It is set on every adjustment.
	Time time.Time
}

// DecodeUsage reads an event of the usage stream. Whatever it accepts, the
// ledger can store. It refuses no more than it must, since a refused event is a
// charge not made: readings that merely do not add up show in the ledger's gaps.
func DecodeUsage(body []byte) (Billable, error) {
	// encoding/json would replace the bad bytes, and so charge a user who does not exist.
	if !utf8.Valid(body) || hasLoneSurrogate(body) {
		return Billable{}, errors.New("the event is not valid UTF-8, or escapes half a character")
	}
	var event UsageEvent
	var err error
	if !readPlain(body, &event) {
		body = exactNames(body)
		event, err = readAnySpelling(body)
	}
	switch {
	case event.Type == TypeAdjustment:
		return decodeAdjustment(body)
	case event.Type == TypeClose:
		part, err := decodeData[Close](body)
		return Billable{Close: part}, err
	case event.Type == TypeAcceptance:
		acceptance, err := decodeData[Acceptance](body)
		return Billable{Acceptance: acceptance}, err
	case err != nil:
		return Billable{}, unreadable(err)
	}
	if err := event.validate(); err != nil {
		return Billable{}, err
	}
	r := new(event.Data)
	r.Provider = strings.ToLower(r.Provider)
	if err := r.validate(); err != nil {
		return Billable{}, err
	}
	return Billable{Reading: r, Time: event.Time}, nil
}

// readAnySpelling gives what it could read even with an error, so that the event's type is known.
func readAnySpelling(body []byte) (UsageEvent, error) {
	var event struct {
		Envelope
		Data struct {
			Reading
			USDPerHour price `json:"usd_per_hour"`
		} `json:"data"`
	}
	err := json.Unmarshal(body, &event)
	event.Data.Reading.USDPerHour = string(event.Data.USDPerHour)
	return UsageEvent{event.Envelope, event.Data.Reading}, err
}

// surrogates matches an escaped backslash, an escaped surrogate pair, or else half of one.
var surrogates = regexp.MustCompile(`\\\\|\\u(?i:d[89ab]..)\\u(?i:d[c-f]..)|\\u(?i:d[89a-f]..)`)

func hasLoneSurrogate(body []byte) bool {
	return bytes.Contains(body, []byte(`\u`)) &&
		slices.ContainsFunc(surrogates.FindAll(body, -1), func(match []byte) bool { return len(match) == len(`\ud800`) })
}

func decodeAdjustment(body []byte) (Billable, error) {
	var event struct {
		Envelope
		Data struct {
			Adjustment
			// An older event may have had anything under these names, and is still settled.
			Author     json.RawMessage `json:"author"`
			ThroughSeq json.RawMessage `json:"through_seq"`
		} `json:"data"`
	}
	if err := json.Unmarshal(body, &event); err != nil {
		return Billable{}, unreadable(err)
	}
	a := &event.Data.Adjustment
	if json.Unmarshal(event.Data.Author, &a.Author) != nil || !ValidUserID(a.Author) {
		a.Author = ""
	}
	_ = json.Unmarshal(event.Data.ThroughSeq, &a.ThroughSeq) // which otherwise stays 0
	a.ID, a.Origin, a.Provider = cmp.Or(a.ID, event.ID), cmp.Or(a.Origin, OriginManual), strings.ToLower(a.Provider)
	var p problems
	p.moment("time", event.Time)
	if err := cmp.Or(event.validate(), a.Validate(), p.plainErr()); err != nil {
		return Billable{}, err
	}
	return Billable{Adjustment: a, Time: event.Time}, nil
}

// Key is what the ledger takes one event under. An adjustment's has only its ID, as Name.
type Key struct {
	Provider, Name string
	Seq            int64
}

// The values of Key.Provider for what is neither a reading nor an adjustment. No provider can have them.
const (
	KeyClose      = "~close"
	KeyAcceptance = "~acceptance"
)

// Key gives the event's key.
func (b Billable) Key() Key {
	switch {
	case b.Adjustment != nil:
		return Key{Name: b.Adjustment.ID}
	case b.Close != nil:
		return b.Close.Key()
	case b.Acceptance != nil:
		return Key{Provider: KeyAcceptance, Name: b.Acceptance.ID}
	}
	return Key{Provider: b.Reading.Provider, Name: b.Reading.SandboxID, Seq: b.Reading.Seq}
}

// Period is the time that the event is for.
func (b Billable) Period() (from, to time.Time) {
	switch {
	case b.Reading != nil:
		return b.Reading.From, b.Reading.To
	case b.Close != nil:
		return b.Close.ClosedAt, b.Close.ClosedAt
	case b.Acceptance != nil:
		return b.Acceptance.AcceptedAt, b.Acceptance.AcceptedAt
	case b.Adjustment.From.IsZero():
		return b.Time, b.Time
	}
	return b.Adjustment.From, b.Adjustment.To
}

// Digest is equal for two events exactly when they say the same. Spelling, time
// zones, unknown fields and the envelope do not count.
func (b Billable) Digest() [sha256.Size]byte {
	canonical := Billable{}
	switch {
	case b.Reading != nil:
		r := *b.Reading
		r.From, r.To, r.Entries = r.From.UTC(), r.To.UTC(), append([]Entry{}, r.Entries...)
		if rate, err := decimal.NewFromString(r.USDPerHour); err == nil {
			r.USDPerHour = rate.String()
		}
		canonical.Reading = &r
	case b.Adjustment != nil:
		a := *b.Adjustment
		a.From, a.To, a.Origin = a.From.UTC(), a.To.UTC(), cmp.Or(a.Origin, OriginManual)
		canonical.Adjustment = &a
	case b.Close != nil:
		c := *b.Close
		c.ClosedAt = c.ClosedAt.UTC()
		canonical.Close = &c
	default:
		a := *b.Acceptance
		a.AcceptedAt = a.AcceptedAt.UTC()
		canonical.Acceptance = &a
	}
	encoded, _ := json.Marshal(canonical) // only a year beyond 9999 fails, and validation refuses that
	return sha256.Sum256(encoded)
}

// NATSSubject is where the event belongs in the usage stream.
func (b Billable) NATSSubject() string {
	switch {
	case b.Adjustment != nil:
		return AdjustmentSubject(b.Adjustment.ID)
	case b.Close != nil:
		return CloseSubject
	case b.Acceptance != nil:
		return AcceptanceSubject
	}
	return UsageSubject(b.Reading.Provider, strings.Map(func(r rune) rune {
		if isWordChar(r) || r == '-' {
			return r
		}
		return '_'
	}, b.Reading.SandboxID))
}

// price is a decimal written as a JSON string or number.
type price string

func (p *price) UnmarshalJSON(raw []byte) error {
	switch {
	case bytes.ContainsRune(raw, '\\'):
		return json.Unmarshal(raw, (*string)(p))
	case string(raw) != "null":
		*p = price(bytes.Trim(raw, `"`))
	}
	return nil
}

func unreadable(err error) error {
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		// The path names embedded Go types too, which alone start with a capital.
		path := slices.DeleteFunc(strings.Split(wrong.Field, "."), func(s string) bool { return s != strings.ToLower(s) })
		return fmt.Errorf("%s cannot be the JSON %.60s", cmp.Or(strings.Join(path, "."), "the event"), wrong.Value)
	}
	if wrong, ok := errors.AsType[*time.ParseError](err); ok {
		return fmt.Errorf("times must be in RFC 3339, got %.40q", wrong.Value)
	}
	return fmt.Errorf("the event cannot be read as JSON: %.200s", err.Error())
}

func (e *Envelope) validate() error {
	var p problems
	if e.Type != TypeUsage && e.Type != TypeAdjustment && e.Type != TypeClose && e.Type != TypeAcceptance {
		// It names only the types that others write. A replay compares these words with the stored ones.
		p.addf("type must be %s or %s, got %.40q", TypeUsage, TypeAdjustment, e.Type)
	}
	if e.SpecVersion != "1.0" {
		p.addf("specversion must be 1.0, got %.40q", e.SpecVersion)
	}
	if hasNUL(e.ID) || hasNUL(e.Source) || hasNUL(e.Subject) {
		p.addf("id, source and subject must not hold a NUL byte")
	}
	return p.plainErr()
}

func (r *Reading) validate() error {
	var p problems
	p.id("provider", r.Provider)
	p.name("sandbox_id", r.SandboxID, true)
	p.name("user_id", r.UserID, true)
	p.between("seq", &r.Seq, 1, math.MaxInt64)
	if r.State != StateRunning && r.State != StatePaused && r.State != StateDestroyed {
		p.addf("state must be running, paused or destroyed, got %.40q", r.State)
	}
	p.period(r.From, r.To)
	p.between("vcpus", new(int64(r.VCPUs)), 0, math.MaxInt32)
	p.between("memory_mb", new(int64(r.MemoryMB)), 0, math.MaxInt32)
	if r.USDPerHour != "" && !validPrice(r.USDPerHour) {
		p.addf("usd_per_hour must be a decimal such as 0.1089, got %.40q", r.USDPerHour)
	}
	var allMS, allMicros int64
	for _, e := range r.Entries {
		if e.Kind != KindCompute && e.Kind != KindIdle && e.Kind != KindCorrection && e.Kind != KindTrueUp {
			p.addf("kind must be compute, idle, correction or true_up, got %.40q", e.Kind)
		}
		p.name("session_id", e.SessionID, false)
		p.charge("running_ms", e.RunningMS, &allMS)
		p.charge("amount_micros", int64(e.AmountMicros), &allMicros)
		p.storableLabels(e.Labels)
	}
	p.quantity("total_running_ms", r.TotalRunningMS)
	p.quantity("total_micros", int64(r.TotalMicros))
	if r.ReportedMicros != nil {
		p.quantity("reported_micros", int64(*r.ReportedMicros))
	}
	return p.plainErr()
}

// validPrice accepts digits with an optional fraction and a short exponent, all of which Postgres reads.
func validPrice(s string) bool {
	digits := func(s string) bool { return s != "" && strings.Trim(s, "0123456789") == "" }
	if i := strings.IndexAny(s, "eE"); i >= 0 {
		exponent := s[i+1:]
		if strings.HasPrefix(exponent, "-") || strings.HasPrefix(exponent, "+") {
			exponent = exponent[1:]
		}
		if !digits(exponent) || len(exponent) > 2 {
			return false
		}
		s = s[:i]
	}
	whole, fraction, hasPoint := strings.Cut(s, ".")
	return len(s) <= 100 && digits(whole) && (!hasPoint || digits(fraction))
}

func hasNUL(s string) bool { return strings.IndexByte(s, 0) >= 0 }

// plainErr is for what is not a command, and so has no error code.
func (p *problems) plainErr() error {
	if len(*p) == 0 {
		return nil
	}
	return errors.New(strings.Join(*p, "; "))
}

// name checks text that the ledger indexes, which limits its length.
func (p *problems) name(field, value string, required bool) {
	if (required || value != "") && !ValidUserID(value) {
		p.addf("%s must be 1 to %d bytes of text without control characters such as NUL, got %.40q", field, MaxUserIDBytes, value)
	}
}

func (p *problems) quantity(field string, value int64) {
	p.between(field, &value, -MaxQuantity, MaxQuantity)
}

// charge adds a value's size to sum, unless that would take it past MaxCharge.
func (p *problems) charge(field string, value int64, sum *int64) {
	if room := MaxCharge - *sum; value < -room || value > room {
		p.addf("%s must be at most %d in one event, without signs; got %d more after %d", field, int64(MaxCharge), value, *sum)
		return
	}
	*sum += max(value, -value)
}

func (p *problems) moment(field string, t time.Time) {
	if year := t.UTC().Year(); year < 1970 || year > 9999 {
		p.addf("%s must be a time in the years 1970 to 9999", field)
	}
}

func (p *problems) period(from, to time.Time) {
	p.moment("from", from)
	p.moment("to", to)
	if to.Before(from) {
		p.addf("to must not be before from")
	}
}

func (p *problems) storableLabels(l Labels) {
	for key, value := range l {
		if hasNUL(key) || hasNUL(value) || !utf8.ValidString(key) || !utf8.ValidString(value) {
			// It names no key: map order would make the reason differ from one replay to the next.
			p.addf("labels must be UTF-8 text without a NUL byte")
			return
		}
	}
}
