package web

import (
	"context"
	"strings"

	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
)

// matches is what a search found: users of any month, and labels of the month shown.
type matches struct {
	Users  []string
	Labels []label
	// More means that there were too many to show.
	More bool
}

type label struct{ Key, Value string }

func loadSearch(ctx context.Context, snapshot *ledger.Snapshot, q query) (m matches, err error) {
	wanted := finance.Fold(q.Search)
	if wanted == "" {
		return m, nil
	}
	// A whole match is shown, however many others hold the same letters.
	shown := func(name string, found int) bool {
		folded := finance.Fold(name)
		part := folded != wanted && strings.Contains(folded, wanted)
		m.More = m.More || (part && found >= pageRows)
		return folded == wanted || (part && found < pageRows)
	}
	err = snapshot.EachUser(ctx, func(id string) {
		if shown(id, len(m.Users)) {
			m.Users = append(m.Users, id)
		}
	})
	if err != nil {
		return m, err
	}
	err = snapshot.EachLabel(ctx, q.Booked().selection(), func(key, value string) {
		if shown(value, len(m.Labels)) {
			m.Labels = append(m.Labels, label{Key: key, Value: value})
		}
	})
	return m, err
}
