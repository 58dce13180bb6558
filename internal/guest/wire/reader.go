package wire

import (
	"bytes"
	"encoding/base64"
	"errors"
	"strings"
	"sync"
)

// ErrDamaged means that a frame was not as a guest writes it.
var ErrDamaged = errors.New("damaged frame from the sandbox")

const (
	// MaxData is the most that one call of [Handler.Data] gets.
	MaxData = maxText / 4 * 3
	maxText = 256 << 10
	// minText keeps a frame's first byte, which the guest sends on its own,
	// together with those that follow.
	minText   = 8
	maxFields = 16 << 10
)

// Handler takes frames. An error from it stops the Reader.
type Handler interface {
	// Data gets the next part of a data frame, valid only during the call.
	Data(kind Kind, data []byte) error
	Frame(kind Kind, fields []string) error
}

// Reader decodes the frames that are written to it. Between writes it holds
// only a few bytes, so thousands can be open at once.
type Reader struct {
	opening string
	handler Handler
	// matched counts the bytes of opening seen; at its length, a frame is open.
	matched int
	kind    Kind
	held    []byte
	heard   bool
	err     error
}

// scratch is borrowed for one write, and so for as long as the handler takes.
type scratch struct{ text, data []byte }

// smallText is the size of the scratch for a short write. Thousands of those may be waiting for a slow handler.
const smallText = 4 << 10

var smallScratches, largeScratches = scratchPool(smallText), scratchPool(maxText)

func scratchPool(size int) *sync.Pool {
	return &sync.Pool{New: func() any { return &scratch{text: make([]byte, size), data: make([]byte, size/4*3)} }}
}

// NewReader reads the frames that bear nonce, which must not contain "@".
func NewReader(nonce string, handler Handler) *Reader {
	return &Reader{opening: "@" + nonce + ":", handler: handler}
}

// Heard reports whether any part of a frame has come since it was last called.
func (r *Reader) Heard() bool {
	heard := r.heard
	r.heard = false
	return heard
}

// Write decodes p. After an error it takes nothing more.
func (r *Reader) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0 && r.err == nil; {
		if r.kind == 0 {
			r.open(rest[0])
			rest = rest[1:]
			continue
		}
		r.heard = true
		var body []byte
		var closed bool
		body, rest, closed = bytes.Cut(rest, []byte{';'})
		if r.kind == Stdout || r.kind == Stderr {
			r.err = r.data(body, closed)
		} else {
			r.err = r.fields(body, closed)
		}
		if closed {
			r.kind, r.matched, r.held = 0, 0, r.held[:0]
		}
	}
	if r.err != nil {
		return 0, r.err
	}
	return len(p), nil
}

func (r *Reader) open(c byte) {
	switch {
	case c == '\n' || c == '\r':
	case r.matched == len(r.opening) && (c < 'a' || c > 'z'):
		r.err = ErrDamaged
	case r.matched == len(r.opening):
		r.kind = Kind(c)
	case c == r.opening[r.matched]:
		r.matched++
	case c == '@':
		r.matched = 1
	default:
		r.matched = 0
	}
}

func (r *Reader) fields(body []byte, closed bool) error {
	for _, c := range body {
		switch {
		case c == '\n' || c == '\r':
		case c <= ' ' || c > '~' || c == '@' || len(r.held) == maxFields:
			return ErrDamaged
		default:
			r.held = append(r.held, c)
		}
	}
	if !closed {
		return nil
	}
	fields := strings.Split(string(r.held), ",")
	if fields[0] != "" {
		return ErrDamaged
	}
	return r.handler.Frame(r.kind, fields[1:])
}

func (r *Reader) data(body []byte, closed bool) error {
	scratches := largeScratches
	if len(r.held)+len(body) <= smallText {
		scratches = smallScratches
	}
	s := scratches.Get().(*scratch)
	defer scratches.Put(s)
	for {
		text := s.text[:0]
		text = append(text, r.held...)
		take := min(len(body), len(s.text)-len(text))
		text, body = appendUnbroken(text, body[:take]), body[take:]
		last := closed && len(body) == 0
		whole := len(text) &^ 3
		if last && whole != len(text) {
			return ErrDamaged
		}
		if !last && whole < minText {
			whole = 0
		}
		r.held = append(r.held[:0], text[whole:]...)
		n, err := decode(s.data, text[:whole])
		if err == nil && n > 0 {
			err = r.handler.Data(r.kind, s.data[:n])
		}
		if err != nil || len(body) == 0 {
			return err
		}
	}
}

// appendUnbroken appends text without its line ends.
func appendUnbroken(to, text []byte) []byte {
	for line := range bytes.SplitSeq(text, []byte{'\n'}) {
		for part := range bytes.SplitSeq(line, []byte{'\r'}) {
			to = append(to, part...)
		}
	}
	return to
}

// decode takes whole groups of base64, any of which may be padded.
func decode(to, text []byte) (int, error) {
	total := 0
	for len(text) > 0 {
		end := len(text)
		if pad := bytes.IndexByte(text, '='); pad >= 0 {
			end = pad&^3 + 4
		}
		n, err := base64.StdEncoding.Decode(to[total:], text[:end])
		if err != nil {
			return 0, ErrDamaged
		}
		total, text = total+n, text[end:]
	}
	return total, nil
}
