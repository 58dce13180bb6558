package placement

import (
	"fmt"
	"slices"
	"strings"
)

// fallbacks gives, for each provider, those that it falls back to.
type fallbacks map[string][]string

// parseFallbacks reads "none", or pairs such as "miosa:e2b,e2b:miosa".
func parseFallbacks(text string, known []string) (fallbacks, error) {
	parsed := fallbacks{}
	if strings.EqualFold(strings.TrimSpace(text), "none") {
		return parsed, nil
	}
	for pair := range strings.SplitSeq(strings.ToLower(text), ",") {
		from, to, ok := strings.Cut(pair, ":")
		if !ok {
			return nil, fmt.Errorf("FALLBACKS must be none, or pairs of FROM:TO with commas between them; got %q", text)
		}
		from, to = strings.TrimSpace(from), strings.TrimSpace(to)
		for _, name := range []string{from, to} {
			if !slices.Contains(known, name) {
				return nil, fmt.Errorf("FALLBACKS names %q, and the providers are %s", name, strings.Join(known, ", "))
			}
		}
		if from == to {
			return nil, fmt.Errorf("FALLBACKS has %s fall back to itself", from)
		}
		parsed[from] = append(parsed[from], to)
	}
	return parsed, nil
}

// Order gives the providers to try, each once: first, its fallbacks, and then theirs. A fallback without a key is left out.
func (r Rules) Order(first string) []string {
	order := []string{first}
	for i := 0; i < len(order); i++ {
		for _, next := range r.fallbacks[order[i]] {
			if !slices.Contains(order, next) {
				order = append(order, next)
			}
		}
	}
	return slices.DeleteFunc(order, func(name string) bool { return name != first && !r.configured(name) })
}
