package manifest

import (
	"bytes"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// disk is a model of a sandbox. Every write has contents of its own, which is a number.
type disk struct {
	files, base map[string]Entry
	seen        Seen
	// replaced has the contents that its user has overwritten or deleted since its last checkpoint.
	replaced []uint64
}

func newDisk() *disk { return &disk{files: map[string]Entry{}, base: map[string]Entry{}} }

func (d *disk) clone() *disk {
	return &disk{files: maps.Clone(d.files), base: maps.Clone(d.base), seen: d.seen, replaced: slices.Clone(d.replaced)}
}

func (d *disk) remove(top string) {
	for path, e := range d.files {
		if Within(path, top) {
			d.replaced = append(d.replaced, e.Hash)
			delete(d.files, path)
		}
	}
}

func (d *disk) write(path string, contents uint64) {
	for parent := range Parents(path) {
		if d.files[parent].Kind != Folder {
			d.replaced = append(d.replaced, d.files[parent].Hash)
			d.files[parent] = Entry{Path: parent, Kind: Folder}
		}
	}
	d.remove(path)
	d.files[path] = Entry{Path: path, Kind: File, Hash: contents}
}

// repositories describes the files of each .git folder, wherever it has been set aside.
func (d *disk) repositories() map[string]string {
	found := map[string]string{}
	for _, path := range slices.Sorted(maps.Keys(d.files)) {
		if top, rest, _ := strings.Cut(strings.TrimPrefix(path, "r/"), "/"); strings.HasPrefix(top, ".git") && d.files[path].Kind == File && rest != "" {
			found[top] += fmt.Sprint(rest, "=", d.files[path].Hash, " ")
		}
	}
	return found
}

type model struct {
	t *testing.T
	// latest has always been through Encode and Decode, against base.
	latest, base *Manifest
	// owed has the contents that were checkpointed, and that no checkpointed change has replaced.
	owed, given map[uint64]bool
	// repositories has every state in which a .git folder was checkpointed.
	repositories map[string]bool
	story        []string
}

func newModel(t *testing.T) *model {
	return &model{t: t, latest: &Manifest{}, base: &Manifest{}, owed: map[uint64]bool{}, given: map[uint64]bool{}, repositories: map[string]bool{}}
}

func (m *model) fatalf(format string, args ...any) {
	m.t.Helper()
	m.t.Fatalf("%s\nafter:\n%s", fmt.Sprintf(format, args...), strings.Join(m.story, "\n"))
}

func (m *model) store(next *Manifest) {
	if !slices.IsSortedFunc(next.Entries, Compare) {
		m.fatalf("checkpoint %d is out of order", next.Rev)
	}
	h, added := next.differenceFrom(m.base)
	stored, err := h.applyTo(m.base, added)
	if err != nil || !slices.EqualFunc(stored.Entries, next.Entries, func(a, b *Entry) bool { return *a == *b }) {
		m.fatalf("checkpoint %d does not survive being stored: %v", next.Rev, err)
	}
	if m.latest = stored; next.Rev%5 == 0 {
		m.base = stored
	}
}

func sortedEntries(files map[string]Entry, keep func(Entry) bool) (entries []*Entry) {
	for _, e := range files {
		if keep(e) {
			entries = append(entries, &e)
		}
	}
	slices.SortFunc(entries, Compare)
	return entries
}

func (m *model) checkpoint(d *disk) {
	now := maps.Clone(d.files)
	for path := range d.base {
		if _, present := now[path]; !present {
			now[path] = Entry{Path: path, Kind: Deleted}
		}
	}
	c := Changes{Seen: d.seen, Entries: sortedEntries(now, func(e Entry) bool { return e != d.base[e.Path] })}
	forks := m.latest.Forks(c)
	c.Whole = sortedEntries(d.files, func(e Entry) bool {
		return slices.ContainsFunc(forks, func(top string) bool { return Within(e.Path, top) })
	})
	if next := m.latest.Push(c); next != m.latest {
		m.store(next)
		d.seen = d.seen.With(next.Rev)
	}
	for _, contents := range d.replaced {
		delete(m.owed, contents)
		m.given[contents] = true
	}
	for _, e := range d.files {
		if e.Kind == File && !m.given[e.Hash] {
			m.owed[e.Hash] = true
		}
	}
	for _, state := range d.repositories() {
		m.repositories[state] = true
	}
	d.base, d.replaced = maps.Clone(d.files), nil
}

// restore gives the names of the versions that were set aside.
func (m *model) restore(d *disk, interrupted bool) (conflicts []string) {
	m.checkpoint(d)
	own := d.clone()
	m.store(m.latest.Resolve(d.seen))
	if again := m.latest.Resolve(nil); again != m.latest {
		m.fatalf("a resolved checkpoint still has conflicts")
	}
	if interrupted {
		return nil
	}
	for _, e := range m.latest.Pull(d.seen) {
		if delete(d.files, e.Path); e.Live() {
			d.files[e.Path] = Entry{Path: e.Path, Kind: e.Kind, Hash: e.Hash}
		}
		if e.SetAside {
			conflicts = append(conflicts, e.Path)
		}
	}
	d.base, d.seen = maps.Clone(d.files), SeenThrough(m.latest.Rev)
	for path := range d.files {
		for parent := range Parents(path) {
			if d.files[parent].Kind != Folder {
				m.fatalf("%s is in no folder; the sandbox had %v", path, own.files)
			}
		}
	}
	return conflicts
}

var somePaths = []string{"a", "b", "d", "d/x", "d/y", "d/e/z", "d.txt", "r/.git/HEAD", "r/.git/index", "r/.git/objects/1", "r/.git/objects/2", "r/src"}

func (m *model) edit(random *rand.Rand, name int, d *disk) {
	path := somePaths[random.IntN(len(somePaths))]
	if existing := slices.Sorted(maps.Keys(d.files)); random.IntN(4) == 0 && existing != nil {
		path = existing[random.IntN(len(existing))]
		m.story = append(m.story, fmt.Sprint(name, " deletes ", path))
		d.remove(path)
		return
	}
	m.story = append(m.story, fmt.Sprint(name, " writes ", path, " = ", len(m.story)+1))
	d.write(path, uint64(len(m.story)))
}

func TestNoCheckpointedVersionIsLostAndBothSidesConverge(t *testing.T) {
	t.Parallel()
	conflicts := 0
	for seed := range uint64(1500) {
		random, m := rand.New(rand.NewPCG(seed, 0)), newModel(t)
		m.story = []string{fmt.Sprint("seed ", seed)}
		disks := []*disk{newDisk(), newDisk(), newDisk()}[:2+seed%2]
		snapshots := []*disk{newDisk(), newDisk(), newDisk()}
		for range 5 + random.IntN(40) {
			i := random.IntN(len(disks))
			tell := func(what string) { m.story = append(m.story, fmt.Sprint(i, " ", what)) }
			switch n := random.IntN(24); {
			case n < 11:
				m.edit(random, i, disks[i])
			case n < 16:
				tell("is checkpointed")
				m.checkpoint(disks[i])
			case n < 19:
				tell("is restored")
				conflicts += len(m.restore(disks[i], false))
			case n < 20:
				tell("goes down in the middle of a restore")
				m.restore(disks[i], true)
			case n < 22:
				tell("is paused")
				snapshots[i] = disks[i].clone()
			case n < 23:
				tell("rolls back to its last pause")
				disks[i] = snapshots[i].clone()
			default:
				tell("is lost, and a new one takes its place")
				disks[i], snapshots[i] = newDisk(), newDisk()
			}
		}
		for _, d := range slices.Concat(disks, disks) {
			m.restore(d, false)
		}
		newcomer := newDisk()
		m.restore(newcomer, false)
		for i, d := range disks {
			if !maps.Equal(d.files, newcomer.files) {
				m.fatalf("sandbox %d has\n%v\nand a new one\n%v", i, d.files, newcomer.files)
			}
		}
		for _, e := range newcomer.files {
			delete(m.owed, e.Hash)
		}
		if len(m.owed) > 0 {
			m.fatalf("the versions %v are lost from %v", m.owed, newcomer.files)
		}
		for top, state := range newcomer.repositories() {
			if !m.repositories[state] {
				m.fatalf("%s is a mixture that no sandbox ever had: %s", top, state)
			}
		}
	}
	if conflicts < 100 {
		t.Errorf("only %d conflicts arose, which tests little", conflicts)
	}
}

func TestSandboxesUsedInTurnNeverConflictAndKeepNothingDeleted(t *testing.T) {
	t.Parallel()
	for seed := range uint64(300) {
		random, m := rand.New(rand.NewPCG(seed, 1)), newModel(t)
		disks, last := []*disk{newDisk(), newDisk(), newDisk()}, newDisk()
		for range 12 {
			i := random.IntN(len(disks))
			m.story = append(m.story, fmt.Sprint("seed ", seed, ": the user moves to ", i))
			if conflicts := m.restore(disks[i], false); conflicts != nil || !maps.Equal(disks[i].files, last.files) {
				m.fatalf("got %v with conflicts %v, want %v", disks[i].files, conflicts, last.files)
			}
			for range random.IntN(5) {
				m.edit(random, i, disks[i])
			}
			m.checkpoint(disks[i])
			last = disks[i].clone()
		}
	}
}

func TestConflictsKeepBothAndTheArrivingSandboxKeepsTheName(t *testing.T) {
	t.Parallel()
	for first := range 2 {
		m, disks := newModel(t), []*disk{newDisk(), newDisk()}
		for _, path := range []string{"notes", "gone", "same", "r/.git/HEAD", "r/.git/config"} {
			disks[0].write(path, 1)
		}
		m.checkpoint(disks[0])
		m.restore(disks[1], false)
		for i, d := range disks {
			d.write("notes", uint64(10+i))
			d.write("same", 7)
			d.write(fmt.Sprint("r/.git/objects/", i), 5)
		}
		disks[0].remove("gone")
		disks[1].write("gone", 20)
		// Whichever was checkpointed first makes no difference.
		m.checkpoint(disks[first])
		m.checkpoint(disks[1-first])
		conflicts := m.restore(disks[0], false)
		if len(conflicts) != 2 {
			t.Fatalf("conflicts are %v, want one for notes and one for .git", conflicts)
		}
		got := map[string]uint64{}
		for path, e := range disks[0].files {
			if e.Kind == File {
				got[path] = e.Hash
			}
		}
		want := map[string]uint64{
			"notes": 10, conflicts[0]: 11, "same": 7, "gone": 20, "r/.git/HEAD": 1, "r/.git/config": 1, "r/.git/objects/0": 5,
			conflicts[1] + "/HEAD": 1, conflicts[1] + "/config": 1, conflicts[1] + "/objects/1": 5,
		}
		if !maps.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	}
}

func TestStoredManifestRefusesWhatItCannotRead(t *testing.T) {
	t.Parallel()
	empty := &Manifest{}
	m := empty.Push(Changes{Entries: []*Entry{{Path: "caf\xe9", Kind: File, Pack: 3}}, Packs: map[PackID]Pack{3: {Object: "p"}}})
	stored, err := m.Encode(empty)
	if err != nil {
		t.Fatal(err)
	}
	if got, err := Decode(bytes.NewReader(stored), empty); err != nil || *got.Entries[0] != *m.Entries[0] || got.Packs[3].Object != "p" {
		t.Fatalf("got %+v, %v", got, err)
	}
	newer, flipped := bytes.Clone(stored), bytes.Clone(stored)
	newer[len(magic)]++
	flipped[len(flipped)-1]++
	for name, c := range map[string]struct {
		stored []byte
		base   *Manifest
	}{"a newer format": {newer, empty}, "a changed bit": {flipped, empty}, "half of it": {stored[:len(stored)/2], empty}, "another base": {stored, m}} {
		if _, err := Decode(bytes.NewReader(c.stored), c.base); err == nil {
			t.Errorf("%s was read", name)
		}
	}
}

func TestDeletionsAreForgottenOnlyOnceEverySandboxHasThem(t *testing.T) {
	t.Parallel()
	var gone []*Entry
	for i := range keptDeletions + 1 {
		gone = append(gone, &Entry{Path: fmt.Sprintf("%06d", i), Kind: Deleted})
	}
	m := (&Manifest{}).Push(Changes{Entries: gone})
	if m.Forget(0) != m || len(m.Forget(m.Rev).Entries) != 0 {
		t.Errorf("kept %d and %d of %d", len(m.Forget(0).Entries), len(m.Forget(m.Rev).Entries), len(gone))
	}
}
