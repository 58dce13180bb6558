package manifest

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"
)

// Resolve gives a checkpoint that can be put on a disk: one version of each
// path, in folders that exist. It gives m itself if that already holds.
//
// Among rivals, the version of the sandbox that has seen these checkpoints
// keeps the name, or else the newest. The others are set aside as
// NAME.conflict-N, unless they are deletions or have the same contents. A
// folder always keeps its name against a file.
func (m *Manifest) Resolve(seen Seen) *Manifest {
	r := &resolver{old: m.Entries, rev: m.Rev + 1, taken: map[string]bool{}}
	entries := make([]*Entry, 0, len(m.Entries))
	for unit, group := range units(m.Entries) {
		if !slices.ContainsFunc(group, func(e *Entry) bool { return e.Branch != group[0].Branch }) {
			entries = append(entries, group...)
			continue
		}
		entries = append(entries, r.choose(unit, versionsOf(group), seen)...)
	}
	r.mendFolders(entries)
	if !r.changed {
		return m
	}
	entries = append(entries, r.aside...)
	slices.SortFunc(entries, Compare)
	return m.With(r.rev, entries, nil)
}

type resolver struct {
	old     []*Entry
	rev     uint32
	changed bool
	// aside holds the renamed versions, and taken their names.
	aside []*Entry
	taken map[string]bool
}

// choose gives the entries that stay under the unit's name, in order.
func (r *resolver) choose(unit string, rivals []version, seen Seen) version {
	r.changed = true
	rank := func(v version) int {
		switch {
		case !v.live():
			return 0
		case v[0].Kind == Folder && v.seenBy(seen):
			return 4
		case v[0].Kind == Folder:
			return 3
		case v.seenBy(seen):
			return 2
		}
		return 1
	}
	slices.SortFunc(rivals, func(a, b version) int {
		return cmp.Or(cmp.Compare(rank(b), rank(a)), cmp.Compare(b.newest(), a.newest()))
	})
	// The losers' sandboxes have to receive all of the winner, and its own sandbox nothing.
	// The winner's newest checkpoint is one that only the winner's sandbox has seen.
	winner, rev := rivals[0], rivals[0].newest()
	var kept version
	for _, e := range winner {
		kept = append(kept, e.stamped(rev, 0))
	}
	for i, loser := range rivals[1:] {
		if loser.live() && !slices.ContainsFunc(rivals[:i+1], loser.sameContents) {
			r.setAside(unit, loser)
		}
		for _, e := range loser {
			if Find(winner, e.Path) == nil {
				kept = append(kept, &Entry{Path: e.Path, Kind: Deleted, Rev: rev})
			}
		}
	}
	slices.SortFunc(kept, Compare)
	return slices.CompactFunc(kept, func(a, b *Entry) bool { return a.Path == b.Path })
}

func (v version) sameContents(other version) bool {
	gone := func(e *Entry) bool { return !e.Live() }
	return slices.EqualFunc(slices.DeleteFunc(slices.Clone(v), gone), slices.DeleteFunc(slices.Clone(other), gone),
		func(a, b *Entry) bool { return a.Path == b.Path && a.sameContents(b) })
}

func (r *resolver) setAside(unit string, v version) {
	name := AsideName(unit, fmt.Sprint(v.newest()))
	for n := 2; r.taken[name] || len(Under(r.old, name)) > 0; n++ {
		name = AsideName(unit, fmt.Sprintf("%d-%d", v.newest(), n))
	}
	r.taken[name] = true
	for _, e := range v {
		if e.Live() {
			moved := e.stamped(r.rev, 0)
			moved.Path, moved.SetAside, moved.Renamed = name+e.Path[len(unit):], e.Path == unit, true
			r.aside = append(r.aside, moved)
		}
	}
}

// AsideName is where a version that lost a conflict goes. It shortens a name that would be too long for a disk.
func AsideName(path, label string) string {
	const maxName = 255
	suffix := ".conflict-" + label
	start := strings.LastIndexByte(path, '/') + 1
	end := min(len(path), start+maxName-len(suffix))
	for cut := 1; end < len(path) && cut < utf8.UTFMax && !utf8.RuneStart(path[end]); cut++ {
		end--
	}
	return path[:end] + suffix
}

// mendFolders brings back each folder that one side deleted, or replaced with a file, while the other wrote into it.
func (r *resolver) mendFolders(entries []*Entry) {
	// above holds the places of the entries that are above the current one and are not folders.
	var above []int
	for i, e := range entries {
		for len(above) > 0 && !Within(e.Path, entries[above[len(above)-1]].Path) {
			above = above[:len(above)-1]
		}
		if e.Live() {
			for _, at := range above {
				if entries[at].Live() {
					r.setAside(entries[at].Path, entries[at:at+1])
				}
				entries[at] = &Entry{Path: entries[at].Path, Kind: Folder, Mode: 0o755, ModTime: e.ModTime, Rev: r.rev, Branch: entries[at].Branch}
				r.changed = true
			}
			above = above[:0]
		}
		if e.Kind != Folder {
			above = append(above, i)
		}
	}
}
