package events

import (
	"bytes"
	"encoding/json"
	"strings"
)

// exactNames blanks the field names that encoding/json might take for known ones, since it
// ignores case and known names are all in small letters. The keys of labels are data, and stay.
func exactNames(body []byte) []byte {
	out, copied := body, false
	depth, labelsAt, last := 0, -1, ""
	for i := 0; i < len(body); i++ {
		switch body[i] {
		case '{':
			if depth++; last == "labels" && labelsAt < 0 {
				labelsAt = depth
			}
		case '}':
			if depth--; depth < labelsAt {
				labelsAt = -1
			}
			last = ""
		case ',':
			last = ""
		case '"':
			start := i
			for i++; i < len(body) && body[i] != '"'; i++ {
				if body[i] == '\\' {
					i++
				}
			}
			if i >= len(body) || labelsAt >= 0 || !bytes.HasPrefix(bytes.TrimLeft(body[i+1:], " \t\r\n"), []byte(":")) {
				continue
			}
			last = string(body[start+1 : i])
			if strings.ContainsFunc(last, func(r rune) bool { return r < ' ' || r == '\\' }) && json.Unmarshal(body[start:i+1], &last) != nil {
				return body // which is not JSON, as the caller will find
			}
			if strings.ContainsFunc(last, func(r rune) bool { return 'A' <= r && r <= 'Z' || r > '~' }) {
				if !copied {
					out, copied = bytes.Clone(body), true
				}
				copy(out[start+1:i], strings.Repeat("-", i-start-1))
			}
		}
	}
	return out
}
