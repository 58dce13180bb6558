package cloud

import (
	"cmp"
	"slices"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/loopback"
)

// ListKey names a list of sandboxes that is kept in order, so that a page of a
// common query is a slice of it, however many sandboxes there are.
type ListKey struct {
	// state is "" for the states that a list shows unasked.
	state standin.State
	// label and value are "" for the whole account.
	label, value string
}

// Position is where a sandbox of this order stands, or would stand, in a list.
func Position(list []*Record, order int64) int {
	i, _ := slices.BinarySearchFunc(list, order, func(sb *Record, order int64) int { return cmp.Compare(sb.Order, order) })
	return i
}

// SetLists puts a sandbox on these lists and no others. Its Order may change
// only while it is on none.
func (c *Cloud) SetLists(sb *Record, lists []ListKey) {
	for _, s := range sb.lists {
		if slices.Contains(lists, s) {
			continue
		}
		list := c.index[s]
		switch i := Position(list, sb.Order); {
		case len(list) == 1:
			delete(c.index, s)
		case i == 0: // the oldest tends to go first, and costs no copying
			c.index[s] = list[1:]
		default:
			c.index[s] = slices.Delete(list, i, i+1)
		}
	}
	for _, s := range lists {
		if list := c.index[s]; !slices.Contains(sb.lists, s) {
			c.index[s] = slices.Insert(list, Position(list, sb.Order), sb)
		}
	}
	sb.lists = lists
}

// ListsFor gives the lists of a state: the account's, and one for each label.
func ListsFor(state standin.State, labels map[string]string) []ListKey {
	lists := append(make([]ListKey, 0, len(labels)+1), ListKey{state: state})
	for label, value := range labels {
		if label != "" {
			lists = append(lists, ListKey{state, label, value})
		}
	}
	return lists
}

// Lookup gives the sandboxes in a state that have all the labels, oldest
// first. The result must not be changed, nor kept past the lock.
func (c *Cloud) Lookup(state standin.State, labels map[string]string) []*Record {
	wanted := ListsFor(state, labels)
	if len(wanted) <= 2 {
		return c.index[wanted[len(wanted)-1]]
	}
	shortest := slices.MinFunc(wanted, func(a, b ListKey) int { return len(c.index[a]) - len(c.index[b]) })
	return loopback.Keep(c.index[shortest], func(sb *Record) bool {
		return !slices.ContainsFunc(wanted, func(s ListKey) bool { return !slices.Contains(sb.lists, s) })
	})
}

// Window gives up to limit items from offset on, counted from the end if backwards.
func Window[T any](list []T, offset, limit int, backwards bool) []T {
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
