package manifest

import "slices"

// Changes is what a sandbox has to add to a checkpoint. Its lists are in the order of [Compare].
type Changes struct {
	Seen Seen
	// Entries is what differs from the sandbox's base, with a Deleted entry for what has gone.
	Entries []*Entry
	// Whole has everything in the units that [Manifest.Forks] names, changed or not.
	Whole []*Entry
	Packs map[PackID]Pack
}

// Forks names the .git folders that both this sandbox and another have changed.
// The manifest no longer has all of this sandbox's side, so it must send each whole.
func (m *Manifest) Forks(c Changes) (paths []string) {
	for unit, changed := range units(c.Entries) {
		if _, repository := unitOf(unit); repository {
			if old := Under(m.Entries, unit); len(old) > 0 && ownVersion(versionsOf(old), c.Seen) < 0 && !onlyTouchesFolders(old, changed) {
				paths = append(paths, unit)
			}
		}
	}
	return paths
}

// Push gives the next checkpoint, or m itself if the changes make no difference.
func (m *Manifest) Push(c Changes) *Manifest {
	rev, rest := m.Rev+1, m.Entries
	entries := make([]*Entry, 0, len(rest)+len(c.Entries))
	differs := false
	for unit, changed := range units(m.withContentsDeleted(c)) {
		skip := before(rest, unit)
		end := skip + unitLength(rest[skip:], unit)
		old := rest[skip:end:end]
		var merged []*Entry
		if _, repository := unitOf(unit); repository {
			merged = pushRepository(old, changed, Under(c.Whole, unit), c.Seen, rev)
		} else {
			merged = pushFile(old, changed[0], c.Seen, rev)
		}
		differs = differs || !slices.Equal(old, merged)
		entries, rest = append(append(entries, rest[:skip]...), merged...), rest[end:]
	}
	if !differs {
		return m
	}
	return m.With(rev, append(entries, rest...), c.Packs)
}

// withContentsDeleted adds a deletion for whatever was in a folder that has gone. A sandbox
// does not report that of a file which was ignored or unreadable at the time.
func (m *Manifest) withContentsDeleted(c Changes) []*Entry {
	var more []*Entry
	covered := ""
	for _, changed := range c.Entries {
		if changed.Kind == Folder || covered != "" && Within(changed.Path, covered) {
			continue
		}
		covered = changed.Path
		for _, e := range Under(m.Entries, covered) {
			if e.Live() && c.Seen.Has(e.Rev) && Find(c.Entries, e.Path) == nil {
				more = append(more, &Entry{Path: e.Path, Kind: Deleted})
			}
		}
	}
	if more == nil {
		return c.Entries
	}
	all := slices.Concat(c.Entries, more)
	slices.SortFunc(all, Compare)
	return slices.CompactFunc(all, func(a, b *Entry) bool { return a.Path == b.Path })
}

// pushFile gives the versions of one path after a change to it.
func pushFile(old []*Entry, changed *Entry, seen Seen, rev uint32) []*Entry {
	var rivals []*Entry
	for _, e := range old {
		if seen.Has(e.Rev) && e.identical(changed) {
			return old
		}
		if e.Live() && !seen.Has(e.Rev) {
			rivals = append(rivals, e)
		}
	}
	switch {
	case rivals == nil:
		return []*Entry{changed.stamped(rev, 0)}
	case !changed.Live():
		return rivals // an edit beats a deletion
	}
	return append(rivals, changed.stamped(rev, rev))
}

// pushRepository changes the sandbox's own version of a .git folder, or begins a rival if it has none.
func pushRepository(old, changed, whole []*Entry, seen Seen, rev uint32) []*Entry {
	all := versionsOf(old)
	switch own := ownVersion(all, seen); {
	case len(all) == 0:
		return overlay(nil, changed, rev, 0)
	case own >= 0:
		all[own] = overlay(all[own], changed, rev, all[own][0].Branch)
	case onlyTouchesFolders(old, changed):
		return old
	default:
		all = append(all, overlay(overlay(nil, whole, rev, rev), changed, rev, rev))
	}
	merged := slices.Concat(all...)
	slices.SortFunc(merged, Compare)
	return merged
}

func overlay(v version, changed []*Entry, rev, branch uint32) (next version) {
	for _, c := range changed {
		skip := before(v, c.Path)
		next, v = append(next, v[:skip]...), v[skip:]
		if len(v) > 0 && v[0].Path == c.Path {
			if v[0].identical(c) {
				continue
			}
			v = v[1:]
		}
		next = append(next, c.stamped(rev, branch))
	}
	return append(next, v...)
}

// ownVersion finds the version that a sandbox's files descend from, or gives -1.
func ownVersion(all []version, seen Seen) int {
	return slices.IndexFunc(all, func(v version) bool { return v.seenBy(seen) })
}

// onlyTouchesFolders is true after a git command that took a lock and wrote nothing, which is no reason for a conflict.
func onlyTouchesFolders(old, changed []*Entry) bool {
	return !slices.ContainsFunc(changed, func(c *Entry) bool {
		was := Find(old, c.Path)
		return c.Kind != Folder || was == nil || was.Kind != Folder
	})
}

// keptDeletions is how many deletions a manifest holds before it drops any, and maxDeletions how many it holds at most.
const keptDeletions, maxDeletions = 10_000, 250_000

// Forget drops old deletions, once there are many: those up to seenByAll, which
// every sandbox has carried out. If that is not enough it drops them all, and a
// sandbox that has been away keeps the files. It gives m itself if it drops none.
func (m *Manifest) Forget(seenByAll uint32) *Manifest {
	var old, recent, oldBytes, recentBytes int
	for _, e := range m.Entries {
		switch {
		case e.Live():
		case e.Rev <= seenByAll:
			old, oldBytes = old+1, oldBytes+len(e.Path)
		default:
			recent, recentBytes = recent+1, recentBytes+len(e.Path)
		}
	}
	if recent > maxDeletions || recentBytes > MaxNameBytes {
		seenByAll = m.Rev
	} else if old <= keptDeletions && oldBytes+recentBytes <= MaxNameBytes {
		return m
	}
	kept := slices.DeleteFunc(slices.Clone(m.Entries), func(e *Entry) bool { return !e.Live() && e.Rev <= seenByAll && e.Branch == 0 })
	return m.With(m.Rev, kept, nil)
}
