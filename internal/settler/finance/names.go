package finance

import (
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/agnivade/levenshtein"
	"golang.org/x/text/cases"
	"golang.org/x/text/unicode/norm"
)

// Fold reduces a name to what a person remembers of it: no letter case, accents or spaces.
func Fold(name string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsSpace(r) || unicode.In(r, unicode.Mn, unicode.Cf) {
			return -1
		}
		return r
	}, cases.Fold().String(norm.NFKD.String(name)))
}

// closest gives the known name that a typed one is most likely a slip for, or "" if none is near.
func closest(typed string, known []string) (best string) {
	// Two changes allow for a pair of letters the wrong way round, but would turn one name of two letters into any other.
	folded := Fold(typed)
	allowed := min(2, len([]rune(folded))-1)
	for _, name := range known {
		if distance := levenshtein.ComputeDistance(folded, Fold(name)); distance <= allowed {
			best, allowed = name, distance-1
		}
	}
	return best
}

// listed quotes the first few names, in order.
func listed(names []string) string {
	const most = 5
	var quoted []string
	for _, name := range slices.Sorted(slices.Values(names))[:min(len(names), most)] {
		quoted = append(quoted, strconv.Quote(name))
	}
	if len(names) > most {
		quoted = append(quoted, "and "+strconv.Itoa(len(names)-most)+" more")
	}
	return strings.Join(quoted, ", ")
}
