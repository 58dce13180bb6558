// Package manifest says what a checkpoint holds, and merges the changes of
// several sandboxes into it. It does no I/O.
//
// Checkpoints are numbered, and each entry carries the number of the one that
// wrote it. A sandbox remembers which numbers it has [Seen], so it can tell a
// version that its user knew and replaced from one that it has never had:
//   - [Manifest.Push] replaces only what the sandbox has seen. What it has not seen stays, as a rival.
//   - [Manifest.Resolve] picks among rivals for the sandbox that is to be brought up to date, and renames the rest.
//   - [Manifest.Pull] lists what that sandbox has not seen.
//
// Files are merged one by one, except that a .git folder is one unit: half of
// one repository and half of another would be neither.
package manifest

import (
	"cmp"
	"iter"
	"slices"
	"sort"
	"strings"
)

// Kind is what is at a path. The letters are those of find's %y.
type Kind byte

// The kinds.
const (
	File    Kind = 'f'
	Folder  Kind = 'd'
	Symlink Kind = 'l'
	FIFO    Kind = 'p'
	// Deleted tells the sandboxes that still have the path to remove it.
	Deleted Kind = '-'
)

// Entry is one version of one path. It is not changed once it is in a manifest.
type Entry struct {
	// Path is relative to home, and may hold any byte but NUL.
	Path   string
	Target string
	// ModTime is in nanoseconds since the Unix epoch.
	Size, ModTime int64
	// Hash is the XXH64 of a file's contents. It only ever compares one user's own versions.
	Hash uint64
	// Inode is the same for the names of a file with hard links, and otherwise zero.
	Inode uint64
	// Pack and Member say where a file's contents are.
	Pack   PackID
	Member uint32
	// Rev is the checkpoint that wrote the entry.
	Rev uint32
	// Branch tells rival versions of a unit apart. It is the checkpoint that began the rival, or zero.
	Branch uint32
	Mode   uint16
	Kind   Kind
	// SetAside marks a version that lost a conflict, and was given this name instead.
	SetAside bool
	// Renamed means that the pack has the file under another path.
	Renamed bool
}

// PackID is random, so that two sandboxes can make packs at once.
type PackID uint64

// Pack is one stored object: a compressed tar archive of regular files.
type Pack struct {
	Object string
	Codec  string
	Size   int64
	SHA256 [32]byte
	// Members and Bytes measure the files in it, needed or not.
	Members uint32
	Bytes   int64
}

// MaxNameBytes bounds the paths and link targets of a manifest's live entries, and those of its deletions, since all are held in memory.
const MaxNameBytes = 64 << 20

// Manifest is one checkpoint. The zero value is an empty workspace.
type Manifest struct {
	Rev uint32
	// Entries are in the order of [Compare].
	Entries []*Entry
	// Packs has those that the entries name.
	Packs map[PackID]Pack
}

// Totals counts everything but folders, and adds up the sizes of the files.
func (m *Manifest) Totals() (files int, bytes int64) {
	for _, e := range m.Entries {
		if e.Live() && e.Kind != Folder {
			files, bytes = files+1, bytes+e.Size
		}
	}
	return files, bytes
}

// With gives a manifest of other entries, whose packs are in m or in added.
func (m *Manifest) With(rev uint32, entries []*Entry, added map[PackID]Pack) *Manifest {
	next := &Manifest{Rev: rev, Entries: entries, Packs: map[PackID]Pack{}}
	var last PackID
	for _, e := range entries {
		if e.Kind != File || e.Pack == last {
			continue
		}
		last = e.Pack
		if pack, ok := added[last]; ok {
			next.Packs[last] = pack
		} else {
			next.Packs[last] = m.Packs[last]
		}
	}
	return next
}

// Live reports whether something is at the path.
func (e *Entry) Live() bool { return e.Kind != Deleted }

// sameContents ignores times and hard links: nobody's work is in those.
func (e *Entry) sameContents(other *Entry) bool {
	if e.Kind == Folder || other.Kind == Folder {
		return e.Kind == other.Kind
	}
	return e.Kind == other.Kind && e.Size == other.Size && e.Hash == other.Hash && e.Target == other.Target && e.Mode == other.Mode
}

func (e *Entry) identical(other *Entry) bool {
	return e.sameContents(other) && e.Mode == other.Mode && e.ModTime == other.ModTime && e.Inode == other.Inode
}

func (e *Entry) stamped(rev, branch uint32) *Entry {
	next := *e
	next.Rev, next.Branch = rev, branch
	return &next
}

// Compare orders entries by [ComparePaths], and rivals by their branch.
func Compare(a, b *Entry) int {
	return cmp.Or(ComparePaths(a.Path, b.Path), cmp.Compare(a.Branch, b.Branch))
}

// ComparePaths puts what is in a folder right after that folder.
func ComparePaths(a, b string) int {
	for i := range min(len(a), len(b)) {
		switch {
		case a[i] == b[i]:
		case a[i] == '/':
			return -1
		case b[i] == '/':
			return 1
		default:
			return cmp.Compare(a[i], b[i])
		}
	}
	return cmp.Compare(len(a), len(b))
}

// ValidPath reports whether a path names something inside home, in the one way that find would.
func ValidPath(path string) bool {
	for name := range strings.SplitSeq(path, "/") {
		if name == "" || name == "." || name == ".." {
			return false
		}
	}
	return !strings.Contains(path, "\x00")
}

// Within reports whether path is top, or below it.
func Within(path, top string) bool {
	return strings.HasPrefix(path, top) && (len(path) == len(top) || path[len(top)] == '/')
}

// Parents gives the folders above a path, nearest first.
func Parents(path string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for end := strings.LastIndexByte(path, '/'); end > 0 && yield(path[:end]); {
			end = strings.LastIndexByte(path[:end], '/')
		}
	}
}

// unitOf gives the path that conflicts as a whole with this one: the outermost .git around it, or else itself.
func unitOf(path string) (unit string, repository bool) {
	const git = ".git"
	if Within(path, git) {
		return git, true
	}
	if i := strings.Index(path, "/"+git+"/"); i >= 0 {
		return path[:i+1+len(git)], true
	}
	return path, strings.HasSuffix(path, "/"+git)
}

// units cuts sorted entries into their units.
func units(entries []*Entry) iter.Seq2[string, []*Entry] {
	return func(yield func(string, []*Entry) bool) {
		for rest := entries; len(rest) > 0; {
			unit, _ := unitOf(rest[0].Path)
			n := unitLength(rest, unit)
			if !yield(unit, rest[:n:n]) {
				return
			}
			rest = rest[n:]
		}
	}
}

// unitLength counts the leading entries that belong to a unit.
func unitLength(entries []*Entry, unit string) (n int) {
	_, repository := unitOf(unit)
	for n < len(entries) && (entries[n].Path == unit || repository && Within(entries[n].Path, unit)) {
		n++
	}
	return n
}

// before counts the sorted entries that come before a path.
func before(entries []*Entry, path string) int {
	return sort.Search(len(entries), func(i int) bool { return ComparePaths(entries[i].Path, path) >= 0 })
}

// Find gives the first of the sorted entries that is at a path, or nil.
func Find(entries []*Entry, path string) *Entry {
	if i := before(entries, path); i < len(entries) && entries[i].Path == path {
		return entries[i]
	}
	return nil
}

// Under gives the sorted entries at a path and below it.
func Under(entries []*Entry, top string) []*Entry {
	rest := entries[before(entries, top):]
	return rest[:sort.Search(len(rest), func(i int) bool { return !Within(rest[i].Path, top) })]
}

// version is one sandbox's state of a unit: the unit's entries of one branch.
type version []*Entry

// versionsOf splits the entries of one unit.
func versionsOf(entries []*Entry) (all []version) {
	for _, e := range entries {
		i := slices.IndexFunc(all, func(v version) bool { return v[0].Branch == e.Branch })
		if i < 0 {
			i, all = len(all), append(all, nil)
		}
		all[i] = append(all[i], e)
	}
	return all
}

func (v version) live() bool { return slices.ContainsFunc(v, (*Entry).Live) }

func (v version) seenBy(seen Seen) bool {
	return !slices.ContainsFunc(v, func(e *Entry) bool { return !seen.Has(e.Rev) })
}

func (v version) newest() (rev uint32) {
	for _, e := range v {
		rev = max(rev, e.Rev)
	}
	return rev
}
