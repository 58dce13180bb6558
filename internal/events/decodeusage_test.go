package events_test

import (
	"maps"
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/internal/events"
)

const (
	usageSample = `{"specversion":"1.0","type":"sandbox.usage.v1","source":"sandmeter/e2b","id":"iabc123:7",
 "time":"2026-12-25T10:01:00Z","subject":"u1",
 "data":{"provider":"e2b","sandbox_id":"iabc123","seq":7,"user_id":"u1","state":"running",
  "from":"2026-12-25T10:00:00Z","to":"2026-12-25T10:01:00Z","vcpus":2,"memory_mb":512,"usd_per_hour":"0.1089",
  "entries":[{"kind":"compute","session_id":"s1","running_ms":60000,"amount_micros":1815,"labels":{"org":"acme"}}],
  "total_running_ms":420000,"total_micros":12705,"reported_micros":null}}`
	adjustmentSample = `{"specversion":"1.0","type":"sandbox.adjustment.v1","source":"sandmeter/finance","id":"a1",
 "time":"2026-12-25T10:01:00Z","subject":"u1","data":{"id":"a1","user_id":"u1","amount_micros":-1500000,"reason":"Outage"}}`
)

func editedEvent(t *testing.T, sample, old, with string) []byte {
	t.Helper()
	if !strings.Contains(sample, old) {
		t.Fatalf("the sample has no %q", old)
	}
	return []byte(strings.Replace(sample, old, with, 1))
}

func TestDecodeUsageNamesWhatItRefuses(t *testing.T) {
	for _, c := range []struct{ sample, old, with, want string }{
		{usageSample, usageSample, ``, "cannot be read as JSON"},
		{usageSample, usageSample, `[1]`, "the event cannot be the JSON array"},
		{usageSample, `null}}`, `null}} {}`, "cannot be read as JSON"},
		{usageSample, `usage.v1`, `usage.v2`, "type must be"},
		{usageSample, `"1.0"`, `"0.3"`, "specversion"},
		{usageSample, `"user_id":"u1"`, "\"user_id\":\"u\xff\"", "UTF-8"},
		{usageSample, `"user_id":"u1"`, `"user_id":"u\u0000"`, "user_id"},
		{usageSample, `"user_id":"u1"`, `"user_id":"u\uD83D"`, "half a character"},
		{usageSample, `"user_id":"u1"`, `"user_id":""`, "user_id"},
		{usageSample, `"acme"`, `"a\u0000"`, "labels"},
		{usageSample, `"s1"`, `"` + strings.Repeat("s", 3000) + `"`, "session_id"},
		{usageSample, `"seq":7`, `"seq":0`, "seq must be 1 or more"},
		{usageSample, `"seq":7`, `"seq":"7"`, "data.seq cannot be the JSON string"},
		{usageSample, `1815`, `9223372036854775808`, "data.entries.amount_micros"},
		{usageSample, `1815`, `-9223372036854775808`, "amount_micros must be"},
		{usageSample, `"entries":[`, `"entries":[{"kind":"idle","amount_micros":-10000000000000000},`, "amount_micros must be at most"},
		{usageSample, `"entries":[`, `"entries":[{"kind":"idle","running_ms":10000000000000000},`, "running_ms must be at most"},
		{usageSample, `"seq":7`, `"seq":7,"A\x":1`, "cannot be read as JSON"},
		{usageSample, `1815`, `18.15`, "amount_micros"},
		{usageSample, `"vcpus":2`, `"vcpus":2147483648`, "vcpus"},
		{usageSample, `"0.1089"`, `"NaN"`, "usd_per_hour"},
		{usageSample, `"0.1089"`, `1e999999`, "usd_per_hour"},
		{usageSample, `"compute"`, `"adjustment"`, "kind must be"},
		{usageSample, `"running"`, `"asleep"`, "state must be"},
		{usageSample, `"from":"2026-12-25T10:00:00Z",`, ``, "from must be"},
		{usageSample, `T10:00:00Z`, `T11:00:00Z`, "to must not be before from"},
		{usageSample, `T10:00:00Z`, ` 10:00`, "RFC 3339"},
		{adjustmentSample, `"amount_micros":-1500000`, `"amount_usd":"-1.50"`, "amount_micros is missing"},
		{adjustmentSample, `"Outage"`, `" "`, "reason is required"},
		{adjustmentSample, `"Outage"`, `"x","origin":"whim"`, "origin must be"},
		{adjustmentSample, `"Outage"`, `"x","from":"2026-11-01T00:00:00Z"`, "to must be"},
		{adjustmentSample, `{"id":"a1"`, `{"id":"a.1"`, "id must be"},
		{adjustmentSample, `"time":"2026-12-25T10:01:00Z",`, ``, "time must be"},
	} {
		if _, err := events.DecodeUsage(editedEvent(t, c.sample, c.old, c.with)); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("with %.40q: got %v, want an error with %q", c.with, err, c.want)
		}
	}
}

func TestDigestGoesByMeaning(t *testing.T) {
	for _, c := range []struct {
		sample, old, with string
		same              bool
	}{
		{usageSample, `"seq":7,"user_id":"u1"`, `"user_id" : "\u00751", "seq":7, "later":[1]`, true},
		{usageSample, `T10:00:00Z`, `T12:00:00.000+02:00`, true},
		{usageSample, `"seq":7`, `"seq":7,"later":"\ud83d\uDE00 \\ud800"`, true},
		{usageSample, `"0.1089"`, `0.108900`, true},
		{usageSample, `"provider":"e2b"`, `"provider":"E2B"`, true},
		{usageSample, `,"reported_micros":null`, ``, true},
		{usageSample, `"time":"2026-12-25T10:01:00Z"`, `"time":"2026-12-25T10:09:00Z"`, true},
		{usageSample, `"user_id":"u1"`, `"user_id":"u1","User_ID" : "other","\u0055ser_id":"other","uſer_id":"other"`, true},
		{usageSample, `"user_id":"u1"`, `"\u0075ser_id":"u1"`, true},
		{usageSample, `"subject":"u1"`, `"subject":"u1","Type":"invoice","ID":5`, true},
		{usageSample, `"acme"}`, `"acme"},"Amount_Micros":1`, true},
		{adjustmentSample, `"Outage"`, `"Outage","REASON":"Other"`, true},
		{usageSample, `1815`, `1816`, false},
		{usageSample, `"acme"`, `"Acme"`, false},
		{usageSample, `null`, `0`, false},
		{usageSample, `"running"`, `"paused"`, false},
		{adjustmentSample, `"Outage"`, `"Outage","origin":"manual","labels":{}`, true},
		{adjustmentSample, `"Outage"`, `"Outage","origin":"reprice"`, false},
	} {
		original, err := events.DecodeUsage([]byte(c.sample))
		if err != nil {
			t.Fatal(err)
		}
		other, err := events.DecodeUsage(editedEvent(t, c.sample, c.old, c.with))
		if err != nil || (other.Digest() == original.Digest()) != c.same {
			t.Errorf("with %q: want same=%t; error %v", c.with, c.same, err)
		}
	}
}

func TestLabelKeysKeepTheirCase(t *testing.T) {
	event, err := events.DecodeUsage(editedEvent(t, usageSample, `{"org":"acme"}`, `{"Org":"a\"}","Équipe":"b"},"later":1`))
	if want := (events.Labels{"Org": `a"}`, "Équipe": "b"}); err != nil || !maps.Equal(event.Reading.Entries[0].Labels, want) {
		t.Fatalf("got %+v, %v; want the labels %v", event.Reading, err, want)
	}
}

// Whatever is accepted means the same when it is written again, and has a subject of four tokens.
func FuzzDecodeUsage(f *testing.F) {
	f.Add([]byte(usageSample))
	f.Add([]byte(adjustmentSample))
	f.Fuzz(func(t *testing.T, body []byte) {
		event, err := events.DecodeUsage(body)
		if err != nil {
			return
		}
		if event.Reading != nil {
			r := *event.Reading
			r.From, r.To = r.From.UTC(), r.To.UTC()
			body, err = events.Marshal(events.NewUsageEvent(r, r.To))
		} else {
			a := *event.Adjustment
			a.From, a.To = a.From.UTC(), a.To.UTC()
			body, err = events.Marshal(events.NewAdjustmentEvent(a, event.Time))
		}
		if err != nil {
			t.Fatal(err)
		}
		if again, err := events.DecodeUsage(body); err != nil || again.Digest() != event.Digest() {
			t.Fatalf("written again as %s it differs; error %v", body, err)
		}
		if subject := event.NATSSubject(); strings.Count(subject, ".") != 3 || strings.ContainsAny(subject, " *>") {
			t.Fatalf("subject %q", subject)
		}
	})
}
