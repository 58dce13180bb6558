package commands

import (
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/sandmeter/sandmeter/internal/events"
)

// shortExcerpt is the size of the excerpts of a user who is out of memory, or out of room for results.
const shortExcerpt = 1 << 10

// excerpt is the head and the tail of one stream.
type excerpt struct {
	// limit is the most bytes that text gives.
	limit      int
	head, tail []byte
	size       int64
}

// half is the most that head and tail hold each.
func (e *excerpt) half() int { return (e.limit + 1) / 2 }

func (e *excerpt) memory() int64 { return int64(cap(e.head) + cap(e.tail)) }

// narrow lowers the limit, and frees what no longer fits.
func (e *excerpt) narrow(limit int) {
	if limit >= e.limit {
		return
	}
	// If a middle part is missing, the tail is full, and by itself fills the new one.
	short := excerpt{limit: limit}
	short.add(e.head)
	short.add(e.tail)
	short.size = e.size
	*e = short
}

// shorten cuts a result's excerpts down to shortExcerpt.
func shorten(r *events.ExecResult) {
	for text, size := range map[*string]int64{&r.Stdout: r.StdoutBytes, &r.Stderr: r.StderrBytes} {
		if len(*text) > shortExcerpt {
			*text, r.Truncated = joinEnds(*text, *text, size, shortExcerpt), true
		}
	}
}

// unseen gives the part of data that continues the stream, if any does.
func (e *excerpt) unseen(offset int64, data []byte) []byte {
	if offset > e.size || offset < 0 || offset+int64(len(data)) <= e.size {
		return nil
	}
	return data[e.size-offset:]
}

func (e *excerpt) add(data []byte) {
	e.size += int64(len(data))
	half := e.half()
	n := min(len(data), half-len(e.head))
	e.head, data = append(e.head, data[:n]...), data[max(n, len(data)-half):]
	if over := len(e.tail) + len(data) - half; over > 0 {
		e.tail = e.tail[:copy(e.tail, e.tail[over:])]
	}
	e.tail = append(e.tail, data...)
}

// text gives valid UTF-8 of at most limit bytes, and whether a middle part is left out.
func (e *excerpt) text() (string, bool) {
	valid := func(b []byte) string { return strings.ToValidUTF8(string(b), string(utf8.RuneError)) }
	if e.size <= int64(e.limit) {
		if whole := valid(slices.Concat(e.head, e.tail)); len(whole) <= e.limit {
			return whole, false
		}
	}
	tail := e.tail
	if len(tail) < e.half() {
		tail = slices.Concat(e.head[len(tail):], tail)
	}
	return joinEnds(valid(e.head), valid(tail), e.size, e.limit), true
}

// joinEnds gives the start of head and the end of tail in at most limit bytes, with a note between them.
func joinEnds(head, tail string, size int64, limit int) string {
	gap := fmt.Sprintf("\n[... the middle of %d bytes is left out ...]\n", size)
	return firstBytes(head, limit/2-len(gap)) + gap + lastBytes(tail, limit/2-utf8.UTFMax)
}

// firstBytes and lastBytes cut text to at most n bytes, between characters.
func firstBytes(s string, n int) string {
	for n < len(s) && n > 0 && !utf8.RuneStart(s[n]) {
		n--
	}
	return s[:min(n, len(s))]
}

func lastBytes(s string, n int) string {
	from := max(0, len(s)-n)
	for from < len(s) && !utf8.RuneStart(s[from]) {
		from++
	}
	return s[from:]
}
