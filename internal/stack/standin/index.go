package standin

import (
	"cmp"
	"slices"
)

// shelf names a list of sandboxes that is kept in order, so that a page of a
// common query is a slice of it, however many sandboxes there are.
type shelf struct {
	// state is "" for the states that a list shows unasked.
	state State
	// label and value are "" for the whole account.
	label, value string
}

func position(list []*sandbox, order int64) int {
	i, _ := slices.BinarySearchFunc(list, order, func(sb *sandbox, order int64) int { return cmp.Compare(sb.Order, order) })
	return i
}

// shelve puts a sandbox on these shelves and no others. Its Order may change
// only while it is on none.
func (c *cloud) shelve(sb *sandbox, shelves []shelf) {
	for _, s := range sb.shelved {
		if slices.Contains(shelves, s) {
			continue
		}
		list := c.index[s]
		switch i := position(list, sb.Order); {
		case len(list) == 1:
			delete(c.index, s)
		case i == 0: // the oldest tends to go first, and costs no copying
			c.index[s] = list[1:]
		default:
			c.index[s] = slices.Delete(list, i, i+1)
		}
	}
	for _, s := range shelves {
		if list := c.index[s]; !slices.Contains(sb.shelved, s) {
			c.index[s] = slices.Insert(list, position(list, sb.Order), sb)
		}
	}
	sb.shelved = shelves
}

// shelvesFor gives the shelves of a state: the account's, and one for each label.
func shelvesFor(state State, labels map[string]string) []shelf {
	shelves := append(make([]shelf, 0, len(labels)+1), shelf{state: state})
	for label, value := range labels {
		if label != "" {
			shelves = append(shelves, shelf{state, label, value})
		}
	}
	return shelves
}

// lookup gives the sandboxes in a state that have all the labels, oldest
// first. The result must not be changed, nor kept past the lock.
func (c *cloud) lookup(state State, labels map[string]string) []*sandbox {
	wanted := shelvesFor(state, labels)
	if len(wanted) <= 2 {
		return c.index[wanted[len(wanted)-1]]
	}
	shortest := slices.MinFunc(wanted, func(a, b shelf) int { return len(c.index[a]) - len(c.index[b]) })
	return keep(c.index[shortest], func(sb *sandbox) bool {
		return !slices.ContainsFunc(wanted, func(s shelf) bool { return !slices.Contains(sb.shelved, s) })
	})
}

func keep[T any](list []T, wanted func(T) bool) []T {
	var kept []T
	for _, item := range list {
		if wanted(item) {
			kept = append(kept, item)
		}
	}
	return kept
}

// window gives up to limit items from offset on, counted from the end if backwards.
func window[T any](list []T, offset, limit int, backwards bool) []T {
	page := []T{}
	for i := offset; i < len(list) && len(page) < limit; i++ {
		if backwards {
			page = append(page, list[len(list)-1-i])
		} else {
			page = append(page, list[i])
		}
	}
	return page
}
