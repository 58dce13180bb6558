package miosa

import (
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
)

// plainEvents is the format's rules, applied to a whole text with no limits or buffers.
func plainEvents(text string) (events [][2]string) {
	var name string
	var data []string
	for _, line := range append(strings.Split(text, "\n"), "") {
		line = strings.TrimSuffix(line, "\r")
		field, value, _ := strings.Cut(line, ":")
		switch value = strings.TrimPrefix(value, " "); {
		case line == "":
			if data != nil {
				events = append(events, [2]string{name, strings.Join(data, "\n")})
			}
			name, data = "", nil
		case field == "event":
			name = value
		case field == "data":
			data = append(data, value)
		}
	}
	return events
}

func FuzzSSEReader(f *testing.F) {
	f.Add("event: stdout\ndata: {\"line\":\"hi\"}\n\n: running\n\nevent: exit\r\ndata:{}\r\n\r\n")
	f.Add("event: lost\n\ndata\ndata: a\ndata:  b")
	f.Add("data: " + strings.Repeat("x", sseBuffer-7) + "\r\n\r\n")
	f.Add(strings.Repeat("data: 0123456789\n", 800))
	f.Fuzz(func(t *testing.T, text string) {
		const limit = 3 * sseBuffer
		reader := newSSEReader(iotest.HalfReader(strings.NewReader(text)))
		reader.limit = limit
		var got [][2]string
		event, err := reader.next()
		for ; err == nil; event, err = reader.next() {
			if len(event.data) > limit {
				t.Fatalf("an event of %d bytes", len(event.data))
			}
			got = append(got, [2]string{event.name, string(event.data)})
		}
		want := plainEvents(text)
		if errors.Is(err, errEventTooLong) && len(text) > limit {
			want = want[:min(len(got), len(want))]
		} else if !errors.Is(err, io.EOF) {
			t.Fatal(err)
		}
		if !slices.Equal(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	})
}
