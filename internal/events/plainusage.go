package events

import (
	"bytes"
	"strconv"
	"time"
)

// readPlain decodes a reading several times as fast as encoding/json, which would
// take half the settler's time. It knows only plain JSON: the known fields, each of
// its usual type, and no escapes. Anything else, right or wrong, gives false and is
// left to encoding/json. Where it gives true the two agree. body must be valid UTF-8.
func readPlain(body []byte, e *UsageEvent) bool {
	p := plain{rest: body}
	for more := p.opens('{', '}'); more; more = p.continues('}') {
		switch string(p.key()) {
		case "specversion":
			e.SpecVersion = p.text()
		case "type":
			e.Type = p.text()
		case "source":
			e.Source = p.text()
		case "id":
			e.ID = p.text()
		case "time":
			e.Time = p.time()
		case "subject":
			e.Subject = p.text()
		case "data":
			p.reading(&e.Data)
		default:
			p.giveUp()
		}
	}
	p.skipSpace()
	return !p.gaveUp && len(p.rest) == 0 && e.Type == TypeUsage
}

func (p *plain) reading(r *Reading) {
	for more := p.opens('{', '}'); more; more = p.continues('}') {
		switch string(p.key()) {
		case "provider":
			r.Provider = p.text()
		case "sandbox_id":
			r.SandboxID = p.text()
		case "seq":
			r.Seq = p.integer()
		case "user_id":
			r.UserID = p.text()
		case "state":
			r.State = State(p.text())
		case "from":
			r.From = p.time()
		case "to":
			r.To = p.time()
		case "vcpus":
			r.VCPUs = p.size()
		case "memory_mb":
			r.MemoryMB = p.size()
		case "usd_per_hour":
			r.USDPerHour = p.text()
		case "entries":
			// encoding/json would lay a second list over the first.
			if r.Entries != nil {
				p.giveUp()
			}
			r.Entries = []Entry{}
			for more := p.opens('[', ']'); more; more = p.continues(']') {
				r.Entries = append(r.Entries, p.entry())
			}
		case "total_running_ms":
			r.TotalRunningMS = p.integer()
		case "total_micros":
			r.TotalMicros = Micros(p.integer())
		case "reported_micros":
			if r.ReportedMicros = nil; !p.null() {
				r.ReportedMicros = new(Micros(p.integer()))
			}
		default:
			p.giveUp()
		}
	}
}

func (p *plain) entry() (e Entry) {
	for more := p.opens('{', '}'); more; more = p.continues('}') {
		switch string(p.key()) {
		case "kind":
			e.Kind = Kind(p.text())
		case "session_id":
			e.SessionID = p.text()
		case "running_ms":
			e.RunningMS = p.integer()
		case "amount_micros":
			e.AmountMicros = Micros(p.integer())
		case "labels":
			if e.Labels == nil {
				e.Labels = Labels{}
			}
			for more := p.opens('{', '}'); more; more = p.continues('}') {
				key := string(p.key())
				e.Labels[key] = p.text()
			}
		default:
			p.giveUp()
		}
	}
	return e
}

// plain is a place in JSON text. Once it has given up nothing is left, so every loop ends.
type plain struct {
	rest   []byte
	gaveUp bool
}

func (p *plain) giveUp() { p.rest, p.gaveUp = nil, true }

func (p *plain) skipSpace() {
	for len(p.rest) > 0 && (p.rest[0] == ' ' || p.rest[0] == '\n' || p.rest[0] == '\r' || p.rest[0] == '\t') {
		p.rest = p.rest[1:]
	}
}

func (p *plain) accept(c byte) bool {
	if p.skipSpace(); len(p.rest) == 0 || p.rest[0] != c {
		return false
	}
	p.rest = p.rest[1:]
	return true
}

func (p *plain) expect(c byte) {
	if !p.accept(c) {
		p.giveUp()
	}
}

// opens and continues report whether an object or array has a next member.
func (p *plain) opens(open, end byte) bool {
	p.expect(open)
	return !p.gaveUp && !p.accept(end)
}

func (p *plain) continues(end byte) bool {
	if p.accept(',') {
		return true
	}
	p.expect(end)
	return false
}

func (p *plain) null() (found bool) {
	p.skipSpace()
	p.rest, found = bytes.CutPrefix(p.rest, []byte("null"))
	return found
}

func (p *plain) quoted() []byte {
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

func (p *plain) key() []byte {
	key := p.quoted()
	p.expect(':')
	return key
}

func (p *plain) text() string { return string(p.quoted()) }

func (p *plain) time() (t time.Time) {
	if t.UnmarshalText(p.quoted()) != nil {
		p.giveUp()
	}
	return t
}

func (p *plain) integer() int64 {
	p.skipSpace()
	digits := bytes.TrimPrefix(p.rest, []byte("-"))
	after := bytes.TrimLeft(digits, "0123456789")
	n, err := strconv.ParseInt(string(p.rest[:len(p.rest)-len(after)]), 10, 64)
	if p.rest = after; err != nil || digits[0] == '0' && len(digits)-len(after) > 1 {
		p.giveUp()
	}
	return n
}

func (p *plain) size() int {
	n := p.integer()
	if int64(int(n)) != n {
		p.giveUp()
	}
	return int(n)
}
