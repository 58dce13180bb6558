package wire

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// log writes down what it is handed, however that is divided.
type log struct {
	text    bytes.Buffer
	last    Kind
	parts   int
	largest int
}

func (l *log) Data(kind Kind, data []byte) error {
	if kind != l.last {
		fmt.Fprintf(&l.text, "<%c>", kind)
	}
	l.last, l.parts, l.largest = kind, l.parts+1, max(l.largest, len(data))
	l.text.Write(data)
	return nil
}

func (l *log) Frame(kind Kind, fields []string) error {
	l.last = kind
	fmt.Fprintf(&l.text, "<%c%q>", kind, fields)
	return nil
}

func read(stream []byte, chunk int) (*log, error) {
	l := &log{}
	r := NewReader("n1", l)
	for part := range slices.Chunk(stream, chunk) {
		if _, err := r.Write(part); err != nil {
			return l, err
		}
	}
	return l, nil
}

func TestFirstByteTravelsWithTheRest(t *testing.T) {
	got, err := read([]byte("@n1:oaA==aQo=;"), 9)
	if err != nil || got.text.String() != "<o>hi\n" || got.parts != 1 {
		t.Errorf("got %q in %d parts, %v", &got.text, got.parts, err)
	}
}

func TestLargeFrameComesInBoundedParts(t *testing.T) {
	data := bytes.Repeat([]byte("0123456"), 200_000)
	got, err := read([]byte(DataFrame("n1", Stdout, data)), 1<<30)
	if err != nil || got.text.String() != "<o>"+string(data) || got.largest > MaxData {
		t.Errorf("got %d bytes, at most %d at once, %v", got.text.Len(), got.largest, err)
	}
}

func TestDamageIsAnError(t *testing.T) {
	for _, stream := range []string{
		"@n1:oaGk;", "@n1:oaGkh bad noise;", "@n1:oaGkhaGkh@n1:x,0;", "@n1:o=GkhaGkh;", "@n1:x0;", "@n1:;", "@n1:x,a@n1:h;",
		"@n1:x," + strings.Repeat("a", maxFields),
	} {
		if _, err := read([]byte(stream), 1<<20); !errors.Is(err, ErrDamaged) {
			t.Errorf("%.30q gave %v", stream, err)
		}
	}
}

// Any bytes survive noise, any chunking, and line ends added or removed anywhere.
func FuzzRoundTrip(f *testing.F) {
	f.Add([]byte("h\x00\xff;@n1:x;\r\n"), []byte("motd @n @other:x;"), uint64(1))
	f.Add([]byte("a"), []byte("@n1"), uint64(2))
	f.Fuzz(func(t *testing.T, data, noise []byte, seed uint64) {
		if len(data) == 0 || bytes.Contains(appendUnbroken(nil, noise), []byte("@n1:")) {
			return
		}
		random := rand.New(rand.NewPCG(seed, 0))
		sent := strings.Join([]string{"", DataFrame("n1", Stdout, data), DataFrame("n1", Stderr, data), Frame("n1", Ended, "a", ""), ""}, string(noise))
		var stream []byte
		for _, c := range appendUnbroken(nil, []byte(sent)) {
			stream = append(append(stream, c), []string{"", "", "", "\n", "\r\n"}[random.IntN(5)]...)
		}
		got, err := read(stream, 1+random.IntN(40))
		if want := fmt.Sprintf(`<o>%s<e>%s<x["a" ""]>`, data, data); err != nil || got.text.String() != want {
			t.Errorf("got %q, %v; want %q", &got.text, err, want)
		}
	})
}

// On any input, chunking changes at most how much is delivered before an error.
func FuzzChunking(f *testing.F) {
	f.Add([]byte("@n1:oaA==aQo=;@n1:s,2,2f;@n1:eaGkhaGkh=;"), uint8(2))
	f.Fuzz(func(t *testing.T, stream []byte, chunk uint8) {
		whole, wholeErr := read(stream, len(stream)+1)
		pieces, piecesErr := read(stream, int(chunk)+1)
		a, b := whole.text.String(), pieces.text.String()
		if !strings.HasPrefix(a, b) && !strings.HasPrefix(b, a) {
			t.Errorf("whole gave %q, %v; pieces gave %q, %v", a, wholeErr, b, piecesErr)
		}
	})
}
