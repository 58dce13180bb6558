package miosa

import (
	"bufio"
	"bytes"
	"errors"
	"io"
)

const (
	// maxEvent is the longest line that MIOSA's own SDK accepts.
	maxEvent = 8 << 20
	// sseBuffer is all that a quiet stream holds, and thousands are open at once.
	sseBuffer = 2 << 10
)

var errEventTooLong = errors.New("event too long")

// sseReader reads server-sent events whose lines end in LF or CRLF.
type sseReader struct {
	lines *bufio.Reader
	limit int
}

type sseEvent struct {
	name string
	data []byte
}

func newSSEReader(r io.Reader) *sseReader {
	return &sseReader{lines: bufio.NewReaderSize(r, sseBuffer), limit: maxEvent}
}

// next gives the next event that has data, or io.EOF. A last event counts
// without its blank line: if it was cut, its JSON will not parse.
func (r *sseReader) next() (sseEvent, error) {
	var event sseEvent
	for {
		line, err := r.line()
		if err != nil && !errors.Is(err, io.EOF) {
			return sseEvent{}, err
		}
		field, value, _ := bytes.Cut(line, []byte(":"))
		value = bytes.TrimPrefix(value, []byte(" "))
		switch string(field) {
		case "event":
			event.name = string(value)
		case "data":
			if len(event.data)+len(value) > r.limit {
				return sseEvent{}, errEventTooLong
			}
			event.data = append(append(event.data, value...), '\n')
		}
		switch {
		case len(line) > 0 && err == nil:
		case event.data != nil:
			event.data = event.data[:len(event.data)-1]
			return event, nil
		case err != nil:
			return sseEvent{}, err
		default:
			event.name = ""
		}
	}
}

// line gives a line without its ending, valid until the next call.
func (r *sseReader) line() ([]byte, error) {
	var long []byte
	for {
		part, err := r.lines.ReadSlice('\n')
		if len(long)+len(part) > r.limit {
			return nil, errEventTooLong
		}
		if errors.Is(err, bufio.ErrBufferFull) {
			long = append(long, part...)
			continue
		}
		if long != nil {
			part = append(long, part...)
		}
		return bytes.TrimSuffix(bytes.TrimSuffix(part, []byte("\n")), []byte("\r")), err
	}
}
