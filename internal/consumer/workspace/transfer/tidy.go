package transfer

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"maps"
	"path"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/sandmeter/sandmeter/internal/consumer/workspace/manifest"
	"github.com/sandmeter/sandmeter/internal/consumer/workspace/objects"
)

const (
	// maxDelta is the size at which a delta is folded into a new base, since every checkpoint writes the delta again.
	maxDelta = 48 << 10
	// A pack is small if less than smallPack of it is needed. Those are merged once there are maxSmallPacks.
	smallPack, maxSmallPacks = 4 << 20, 16
	// mergeBytes bounds what is merged at a time, because that is held in memory.
	mergeBytes = 24 << 20
	// minWaste is the least that a pack is rewritten to free.
	minWaste = 256 << 10
)

// Compact keeps a checkpoint that this job has written cheap to store and to restore. It merges small packs and those that
// are mostly unneeded, drops deletions up to seenByAll, and folds a large delta into the base. No file or version changes.
func (j *Job) Compact(ctx context.Context, seenByAll uint32) error {
	for from := j.loaded; from != nil; from = j.loaded {
		next, err := j.mergePacks(ctx, from.Manifest)
		if err != nil {
			return err
		}
		merged := next != from.Manifest
		if next = next.Forget(seenByAll); next == from.Manifest && from.deltaSize <= maxDelta {
			return nil
		}
		// If another checkpoint came first, it is that one's turn to compact.
		if _, swapped, err := j.commit(ctx, from, next, Stored{}, !merged); !swapped {
			return err
		}
		if err := j.Discard(ctx); err != nil {
			return err
		}
	}
	return nil
}

// worthMerging picks packs to rewrite as one, or none.
func worthMerging(m *manifest.Manifest, order []manifest.PackID, files map[manifest.PackID][]*manifest.Entry) (picked []manifest.PackID) {
	var small, wasteful []manifest.PackID
	needed := map[manifest.PackID]int64{}
	for _, id := range order {
		var contents int64
		for _, e := range files[id] {
			contents += e.Size
			needed[id] += e.Size + int64(len(e.Path))
		}
		if waste := m.Packs[id].Bytes - contents; waste > contents && waste >= minWaste {
			wasteful = append(wasteful, id)
		} else if needed[id] < smallPack && len(files[id]) < 4096 {
			small = append(small, id)
		}
	}
	if len(small) >= maxSmallPacks {
		wasteful = append(wasteful, small...)
	}
	var total int64
	for _, id := range wasteful {
		if total+needed[id] <= mergeBytes {
			picked, total = append(picked, id), total+needed[id]
		}
	}
	return picked
}

// mergePacks stores one merged pack, or gives m itself if none is worth making.
func (j *Job) mergePacks(ctx context.Context, m *manifest.Manifest) (*manifest.Manifest, error) {
	order, files := byPack(m.Entries)
	picked := worthMerging(m, order, files)
	if picked == nil {
		return m, nil
	}
	if err := j.Record.Reserve(ctx, len(m.Entries), mergeBytes); err != nil {
		return nil, err
	}
	id, pack := newPackID(), manifest.Pack{Object: j.objectName("pack"), Codec: codecZstd}
	moved := map[*manifest.Entry]uint32{}
	var content bytes.Buffer
	err := compressed(pack.Codec, &content, func(w io.Writer) error {
		archive := tar.NewWriter(w)
		for _, old := range picked {
			if err := j.extract(ctx, m.Packs[old], files[old], archive); err != nil {
				return err
			}
			for _, e := range files[old] {
				moved[e] = pack.Members
				pack.Members, pack.Bytes = pack.Members+1, pack.Bytes+e.Size
			}
		}
		return archive.Close()
	})
	if err != nil {
		return nil, err
	}
	pack.Size, pack.SHA256 = int64(content.Len()), sha256.Sum256(content.Bytes())
	entries := slices.Clone(m.Entries)
	for i, e := range entries {
		if member, ok := moved[e]; ok {
			next := *e
			next.Pack, next.Member, next.Renamed = id, member, false
			entries[i] = &next
		}
	}
	return m.With(m.Rev, entries, map[manifest.PackID]manifest.Pack{id: pack}), j.put(ctx, pack.Object, &content, pack.Size)
}

// Discard deletes what the job wrote in vain, and what its checkpoints replaced. If it fails, or is never called, a sweep is owed.
func (j *Job) Discard(ctx context.Context) error {
	names := slices.AppendSeq(j.obsolete, maps.Keys(j.written))
	j.obsolete, j.written = nil, nil
	for i, name := range names {
		names[i] = j.Lineage + "/" + name
	}
	err := deleteAll(ctx, j.Store, names)
	j.littered = j.littered || err != nil
	return err
}

// Littered reports whether the job has left objects that only a sweep can remove.
func (j *Job) Littered() bool { return j.littered }

// Sweep deletes every object of the workspace that neither the head nor a live attempt can need.
func (j *Job) Sweep(ctx context.Context) error {
	// The list comes first. An attempt that wrote any of these has by then either swapped the head, or is still live, or never will.
	names, err := j.Store.List(ctx, j.Lineage)
	if err != nil {
		return err
	}
	head, live, err := j.Record.Attempts(ctx)
	if err != nil {
		return err
	}
	if err := j.Record.Reserve(ctx, head.Files, 0); err != nil {
		return err
	}
	latest, err := j.load(ctx, head)
	if err != nil {
		return err
	}
	needs := latest.needs()
	return deleteAll(ctx, j.Store, slices.DeleteFunc(names, func(name string) bool {
		attempt, _, _ := strings.Cut(path.Base(name), "-")
		return needs[path.Base(name)] || (attempt != j.Attempt && slices.Contains(live, attempt))
	}))
}

// Erase deletes all of a workspace's objects.
func Erase(ctx context.Context, store objects.Store, lineage string) error {
	if lineage == "" {
		return errors.New("erase a workspace: it has no lineage")
	}
	names, err := store.List(ctx, lineage)
	if err != nil {
		return err
	}
	return deleteAll(ctx, store, names)
}

func deleteAll(ctx context.Context, store objects.Store, names []string) error {
	workers, ctx := errgroup.WithContext(ctx)
	workers.SetLimit(4)
	for _, name := range names {
		workers.Go(func() error { return store.Delete(ctx, name) })
	}
	return workers.Wait()
}
