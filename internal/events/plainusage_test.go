package events

import (
	"encoding/json"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
	"time"
	"unicode/utf8"
)

// writtenReadings are events as a consumer writes them, with every field in use.
func writtenReadings(t testing.TB) (bodies [][]byte) {
	from := time.Date(2026, 12, 25, 10, 0, 0, 123_000_000, time.UTC)
	for _, r := range []Reading{
		{Provider: E2B, SandboxID: "i1", Seq: 1, UserID: "u", State: StatePaused, From: from, To: from, USDPerHour: "0", Entries: []Entry{}},
		{
			Provider: MIOSA, SandboxID: "5f0c", Seq: 70, UserID: "auth0|<é>", State: StateRunning, From: from, To: from.Add(time.Minute),
			VCPUs: 2, MemoryMB: 512, USDPerHour: "0.1089", TotalRunningMS: 420_000, TotalMicros: MaxQuantity, ReportedMicros: new(Micros(10_000)),
			Entries: []Entry{
				{Kind: KindCompute, SessionID: "s1", RunningMS: 60_000, AmountMicros: 1815, Labels: Labels{"org": "acme", "": "日本"}},
				{Kind: KindCorrection, RunningMS: -5, AmountMicros: -1},
			},
		},
	} {
		body, err := Marshal(NewUsageEvent(r, r.To))
		if err != nil {
			t.Fatal(err)
		}
		bodies = append(bodies, body)
	}
	return bodies
}

// plainAgrees reports whether readPlain takes the body, and fails if encoding/json then reads it otherwise.
func plainAgrees(t *testing.T, body []byte) bool {
	var got, want UsageEvent
	if !utf8.Valid(body) || !readPlain(body, &got) {
		return false
	}
	if err := json.Unmarshal(body, &want); err != nil || !reflect.DeepEqual(got, want) {
		t.Fatalf("%s\nread as %+v\nwant    %+v, %v", body, got, want, err)
	}
	return true
}

func TestWrittenReadingsArePlain(t *testing.T) {
	for _, body := range writtenReadings(t) {
		if !plainAgrees(t, body) {
			t.Errorf("left to encoding/json: %s", body)
		}
	}
}

func TestPlainAgreesWithEncodingJSON(t *testing.T) {
	pieces := []string{
		"", " ", "\n", "\f", "\x00", ",", ":", `"`, `\`, "{", "}", "[", "]", "0", "-", "+", ".5", "e1", "9999999999999999999", "null", "A",
		`"seq":2,`, `"data":{"vcpus":1},`, `"entries":[{},{},{}],`, `"labels":{"org":"b"},`, `"reported_micros":null,`, `"Seq":3,`,
	}
	rng, bodies, taken := rand.New(rand.NewPCG(1, 0)), writtenReadings(t), 0
	const tries = 50_000
	for i := range tries {
		body := slices.Clone(bodies[i%len(bodies)])
		for range 1 + rng.IntN(2) {
			at := rng.IntN(len(body))
			body = slices.Replace(body, at, at+rng.IntN(2), []byte(pieces[rng.IntN(len(pieces))])...)
		}
		if plainAgrees(t, body) {
			taken++
		}
	}
	if taken < tries/100 {
		t.Errorf("only %d of %d edited events were compared", taken, tries)
	}
}

func FuzzPlainAgreesWithEncodingJSON(f *testing.F) {
	for _, body := range writtenReadings(f) {
		f.Add(body)
	}
	f.Fuzz(func(t *testing.T, body []byte) { plainAgrees(t, body) })
}
