package events

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"strconv"
	"strings"
	"time"
)

// Property is one member of a JSON object. Its byte slices are parts of that object.
type Property struct {
	Name string
	// QuotedName is the name as it was written.
	QuotedName []byte
	Value      json.RawMessage
}

// SplitObject gives the members of one JSON object in order, repeated names too.
func SplitObject(body []byte) ([]Property, error) {
	p := scanner{rest: body}
	if !p.at('{') {
		return nil, errors.New("it does not start with {")
	}
	if !json.Valid(body) {
		return nil, cmp.Or(json.NewDecoder(bytes.NewReader(body)).Decode(new(json.RawMessage)), errors.New("something follows it"))
	}
	var fields []Property
	for more := p.opens('{', '}'); more; more = p.continues('}') {
		f := p.name()
		f.Value = p.value(nil)
		fields = append(fields, f)
	}
	return fields, nil
}

// exactNames blanks the field names that encoding/json might take for known ones, since it
// ignores case and known names are all in small letters. The keys of labels are data, and stay.
func exactNames(body []byte) []byte {
	if !json.Valid(body) {
		return body // as the caller will find
	}
	p := scanner{rest: bytes.Clone(body)}
	out := p.rest
	p.value(func(f Property) bool {
		if strings.ContainsFunc(f.Name, func(r rune) bool { return ('A' <= r && r <= 'Z') || r > '~' }) {
			copy(f.QuotedName[1:], strings.Repeat("-", len(f.QuotedName)-len(`""`)))
		}
		return f.Name != "labels"
	})
	return out
}

// scanner is a place in JSON text. Once it has given up nothing is left, so every loop ends.
type scanner struct {
	rest   []byte
	gaveUp bool
}

func (p *scanner) giveUp() { p.rest, p.gaveUp = nil, true }

func (p *scanner) skipSpace() {
	for len(p.rest) > 0 && (p.rest[0] == ' ' || p.rest[0] == '\n' || p.rest[0] == '\r' || p.rest[0] == '\t') {
		p.rest = p.rest[1:]
	}
}

func (p *scanner) accept(c byte) bool {
	if !p.at(c) {
		return false
	}
	p.rest = p.rest[1:]
	return true
}

func (p *scanner) expect(c byte) {
	if !p.accept(c) {
		p.giveUp()
	}
}

// opens and continues report whether an object or array has a next member.
func (p *scanner) opens(open, end byte) bool {
	p.expect(open)
	return !p.gaveUp && !p.accept(end)
}

func (p *scanner) continues(end byte) bool {
	if p.accept(',') {
		return true
	}
	p.expect(end)
	return false
}

func (p *scanner) null() (found bool) {
	p.skipSpace()
	p.rest, found = bytes.CutPrefix(p.rest, []byte("null"))
	return found
}

// quoted reads a string that has no escapes.
func (p *scanner) quoted() []byte {
	p.expect('"')
	for i, c := range p.rest {
		if c == '"' {
			text := p.rest[:i]
			p.rest = p.rest[i+1:]
			return text
		}
		if c < ' ' || c == '\\' {
			break
		}
	}
	p.giveUp()
	return nil
}

func (p *scanner) key() []byte {
	key := p.quoted()
	p.expect(':')
	return key
}

func (p *scanner) text() string { return string(p.quoted()) }

func (p *scanner) time() (t time.Time) {
	if t.UnmarshalText(p.quoted()) != nil {
		p.giveUp()
	}
	return t
}

func (p *scanner) integer() int64 {
	p.skipSpace()
	digits := bytes.TrimPrefix(p.rest, []byte("-"))
	after := bytes.TrimLeft(digits, "0123456789")
	n, err := strconv.ParseInt(string(p.rest[:len(p.rest)-len(after)]), 10, 64)
	if p.rest = after; err != nil || digits[0] == '0' && len(digits)-len(after) > 1 {
		p.giveUp()
	}
	return n
}

func (p *scanner) size() int {
	n := p.integer()
	if int64(int(n)) != n {
		p.giveUp()
	}
	return int(n)
}

func (p *scanner) at(c byte) bool {
	p.skipSpace()
	return len(p.rest) > 0 && p.rest[0] == c
}

// name reads a member's name and its colon. The text must be valid JSON.
func (p *scanner) name() Property {
	f := Property{QuotedName: p.value(nil)}
	p.expect(':')
	if f.Name = string(f.QuotedName[1 : len(f.QuotedName)-1]); strings.Contains(f.Name, `\`) {
		var unescaped string
		_ = json.Unmarshal(f.QuotedName, &unescaped) // it is a valid string
		f.Name = unescaped
	}
	return f
}

// value reads any value, of text that must be valid JSON. Unless visit is nil, it is
// given each name within the value, and says whether to visit those in that member too.
func (p *scanner) value(visit func(Property) bool) []byte {
	p.skipSpace()
	start := p.rest
	switch start[0] {
	case '{':
		for more := p.opens('{', '}'); more; more = p.continues('}') {
			inner := visit
			if visit == nil {
				p.value(nil) // the name, which nobody wants as a string
				p.expect(':')
			} else if !visit(p.name()) {
				inner = nil
			}
			p.value(inner)
		}
	case '[':
		for more := p.opens('[', ']'); more; more = p.continues(']') {
			p.value(visit)
		}
	case '"':
		end := 1
		for ; start[end] != '"'; end++ {
			if start[end] == '\\' {
				end++
			}
		}
		p.rest = start[end+1:]
	default:
		p.rest = bytes.TrimLeft(start, "+-.0123456789Eaeflnrstu")
	}
	return start[:len(start)-len(p.rest)]
}
