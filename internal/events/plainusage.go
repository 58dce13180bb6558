package events

// readPlain decodes a reading several times as fast as encoding/json, which would
// take half the settler's time. It knows only plain JSON: the known fields, each of
// its usual type, and no escapes. Anything else, right or wrong, gives false and is
// left to encoding/json. Where it gives true the two agree. body must be valid UTF-8.
func readPlain(body []byte, e *UsageEvent) bool {
	p := scanner{rest: body}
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

func (p *scanner) reading(r *Reading) {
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

func (p *scanner) entry() (e Entry) {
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
