package commands

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/sandmeter/sandmeter/internal/events"
)

func TestExcerptIsTextWithinTheLimit(t *testing.T) {
	const limit = events.MaxInlineOutput
	for name, c := range map[string]struct {
		middle string
		cut    bool
	}{
		"short":                         {"é\r\x00", false},
		"exactly the limit":             {strings.Repeat("é", limit/2-4), false},
		"one byte over":                 {strings.Repeat("x", limit-7), true},
		"characters across the cuts":    {strings.Repeat("語", limit), true},
		"bytes that grow when repaired": {strings.Repeat("a\xff", limit/3), true},
		"short bytes that grow":         {strings.Repeat("a\xff", limit/4), true},
	} {
		whole := "HEAD" + c.middle + "TAIL"
		for _, chunk := range []int{1, 1000, 40_000, len(whole)} {
			e := excerpt{limit: limit}
			for part := range slices.Chunk([]byte(whole), chunk) {
				e.add(part)
			}
			text, cut := e.text()
			if cut != c.cut || !cut && text != whole || len(text) > limit || !utf8.ValidString(text) || e.size != int64(len(whole)) ||
				!strings.HasPrefix(text, "HEAD") || !strings.HasSuffix(text, "TAIL") {
				t.Errorf("%s in chunks of %d: %d bytes, cut=%t", name, chunk, len(text), cut)
			}
			if utf8.ValidString(whole) && strings.ContainsRune(text, utf8.RuneError) {
				t.Errorf("%s in chunks of %d: a character was cut in two", name, chunk)
			}
		}
	}
}

func TestOnlyBytesThatContinueAStreamAreTaken(t *testing.T) {
	e := excerpt{size: 3}
	for offset, want := range map[int64]string{-1: "", 0: "", 1: "c", 3: "abc", 4: ""} {
		if got := e.unseen(offset, []byte("abc")); !bytes.Equal(got, []byte(want)) {
			t.Errorf("at offset %d got %q, want %q", offset, got, want)
		}
	}
}

func TestNarrowedExcerptIsAsIfItHadBeenShortAllAlong(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 300 {
		whole := make([]byte, random.IntN(3000))
		for i := range whole {
			whole[i] = byte('a' + random.IntN(26))
		}
		limit, at := events.MinExcerptBytes+random.IntN(500), random.IntN(len(whole)+1)
		short, narrowed := excerpt{limit: limit}, excerpt{limit: limit + random.IntN(2000)}
		short.add(whole)
		narrowed.add(whole[:at])
		narrowed.narrow(limit)
		narrowed.add(whole[at:])
		want, cut := short.text()
		if got, _ := narrowed.text(); got != want || len(want) > limit || cut != (len(whole) > limit) || (!cut && want != string(whole)) {
			t.Fatalf("%d bytes, narrowed to %d after %d, gave %q, want %q", len(whole), limit, at, got, want)
		}
	}
}
