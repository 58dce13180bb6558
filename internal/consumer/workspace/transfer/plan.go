package transfer

import (
	"bufio"
	"context"
	"encoding/base64"
	"io"
	"slices"

	"github.com/sandmeter/sandmeter/internal/consumer/workspace/manifest"
)

// The letters of a plan's records, which scripts/apply.sh reads.
const (
	// stepTouch names a path that the restore may change, and stepBase gives the record that the base has for one.
	stepTouch, stepBase = 'T', 'B'
	// stepOpen makes a read-only folder writable for the time being.
	stepOpen = 'W'
	// stepRemove removes what is not a folder, and stepRemoveFolder a folder if it is empty.
	stepRemove, stepRemoveFolder = 'R', 'D'
	// stepClear sets a folder aside if it is still there, since a file needs its name.
	stepClear = 'K'
	// stepConflict is a line for the report, about a version that the merge has set aside.
	stepConflict = 'C'
)

// plan is what the rest of a restore needs to know of the steps that come before unpacking.
type plan struct {
	// parents has the folders that are only written in, so that they get their modes and times back.
	parents []*manifest.Entry
	// needed is how much the disk's contents grow.
	needed int64
}

// writePlan holds what is wanted against the sandbox's listing.
func (j *Job) writePlan(ctx context.Context, w io.Writer, wanted []*manifest.Entry) (p plan, err error) {
	parents := map[string]bool{}
	for _, e := range wanted {
		for parent := range manifest.Parents(e.Path) {
			if parents[parent] {
				break
			}
			parents[parent] = true
		}
	}
	// A failed write is remembered by out, and reported by Flush.
	out := bufio.NewWriter(w)
	step := func(letter byte, prefix, text string) {
		_, _ = out.WriteString(string(letter) + prefix + text + "\x00")
	}
	var present []*manifest.Entry
	err = j.readRecords(ctx, "listing", maxRecords, func() { present = nil }, func(record []byte) error {
		e, err := j.parseRecord(record)
		if err == nil && (parents[e.Path] || manifest.Find(wanted, e.Path) != nil) {
			present = append(present, e)
			step(stepBase, "", string(record))
		}
		return err
	})
	if err != nil {
		return p, err
	}
	const block = 4096
	for _, e := range wanted {
		step(stepTouch, "./", e.Path)
		if delete(parents, e.Path); e.Live() {
			p.needed += e.Size + block
		}
		// A new sandbox is not told of conflicts that were reported before it existed.
		if e.SetAside && !j.seen.Has(e.Rev) && (j.seen != nil || e.Rev > j.Delivered) {
			step(stepConflict, "aside ", base64.StdEncoding.EncodeToString([]byte("./"+e.Path)))
		}
	}
	for parent := range parents {
		step(stepTouch, "./", parent)
	}
	// What is in a folder goes before the folder.
	for _, here := range slices.Backward(sorted(present)) {
		want := manifest.Find(wanted, here.Path)
		if here.Kind == manifest.Folder && here.Mode&0o200 == 0 {
			step(stepOpen, "./", here.Path)
		}
		if want == nil {
			if here.Kind == manifest.Folder {
				p.parents = append(p.parents, here)
			} else if slices.ContainsFunc(manifest.Under(wanted, here.Path), (*manifest.Entry).Live) {
				// It is this template's own, where another template has a folder.
				step(stepRemove, "./", here.Path)
			}
			continue
		}
		p.needed -= here.Size + block
		switch {
		case here.Kind != manifest.Folder:
			step(stepRemove, "./", here.Path)
		case want.Kind != manifest.Folder:
			if step(stepRemoveFolder, "./", here.Path); want.Live() {
				step(stepClear, "./", here.Path)
			}
		}
	}
	return p, out.Flush()
}
