package manifest

import (
	"fmt"
	"slices"
	"strings"
)

// Seen is the checkpoints whose entries a sandbox has had: all those up to its
// last restore, and its own since. The zero value is none.
type Seen []span

type span struct{ first, last uint32 }

// maxSpans bounds what two sandboxes that take turns can make of it. A sandbox
// that has forgotten one of its checkpoints at worst conflicts with itself.
const maxSpans = 64

// SeenThrough is every checkpoint up to rev.
func SeenThrough(rev uint32) Seen {
	if rev == 0 {
		return nil
	}
	return Seen{{first: 1, last: rev}}
}

// Has reports whether the sandbox has had the entries of a checkpoint.
func (s Seen) Has(rev uint32) bool {
	return slices.ContainsFunc(s, func(r span) bool { return r.first <= rev && rev <= r.last })
}

// Through is the latest checkpoint that the sandbox has had together with all before it.
func (s Seen) Through() uint32 {
	if len(s) == 0 || s[0].first != 1 {
		return 0
	}
	return s[0].last
}

// With adds a checkpoint that is later than all the others.
func (s Seen) With(rev uint32) Seen {
	next := slices.Clone(s)
	if n := len(next); n > 0 && next[n-1].last+1 == rev {
		next[n-1].last = rev
		return next
	}
	if len(next) >= maxSpans {
		next = slices.Delete(next, 1, 2)
	}
	return append(next, span{first: rev, last: rev})
}

// String gives text such as "1-7,9-9", or "none".
func (s Seen) String() string {
	if len(s) == 0 {
		return "none"
	}
	parts := make([]string, len(s))
	for i, r := range s {
		parts[i] = fmt.Sprintf("%d-%d", r.first, r.last)
	}
	return strings.Join(parts, ",")
}

// ParseSeen reads what [Seen.String] wrote. The text comes from a sandbox, so
// what is damaged, or speaks of a checkpoint after latest, counts as nothing seen.
func ParseSeen(text string, latest uint32) (s Seen) {
	var last uint32
	for part := range strings.SplitSeq(text, ",") {
		var r span
		_, err := fmt.Sscanf(part, "%d-%d", &r.first, &r.last)
		if err != nil || r.first <= last || r.last < r.first || r.last > latest || len(s) == maxSpans {
			return nil
		}
		s, last = append(s, r), r.last
	}
	return s
}
