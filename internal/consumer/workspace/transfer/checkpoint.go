package transfer

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"

	"github.com/sandmeter/sandmeter/internal/consumer/workspace/manifest"
	"github.com/sandmeter/sandmeter/internal/consumer/workspace/objects"
)

// checkpoint is a head with its manifests.
type checkpoint struct {
	*manifest.Manifest
	head Head
	base *manifest.Manifest
	// deltaSize is set if this job wrote the delta.
	deltaSize int
}

// needs gives the names of its objects.
func (c *checkpoint) needs() map[string]bool {
	names := map[string]bool{c.head.Base: true, c.head.Delta: true}
	for _, pack := range c.Packs {
		names[pack.Object] = true
	}
	delete(names, "")
	return names
}

// latest gives the checkpoint that is the head now.
func (j *Job) latest(ctx context.Context) (*checkpoint, error) {
	for range maxRounds {
		head, err := j.Record.Head(ctx)
		if err != nil {
			return nil, err
		}
		if c, err := j.load(ctx, head); !j.overtaken(ctx, head, err) {
			return c, err
		}
	}
	return nil, errContended
}

// overtaken reports whether an object is missing because a later checkpoint has replaced head.
func (j *Job) overtaken(ctx context.Context, head Head, err error) bool {
	if !errors.Is(err, objects.ErrNotFound) {
		return false
	}
	now, err := j.Record.Head(ctx)
	return err == nil && now != head
}

func (j *Job) load(ctx context.Context, head Head) (*checkpoint, error) {
	if j.loaded != nil && j.loaded.head == head {
		return j.loaded, nil
	}
	decode := func(name string, base *manifest.Manifest) (m *manifest.Manifest, err error) {
		if name == "" {
			return base, nil
		}
		err = j.get(ctx, name, func(r io.Reader) (err error) {
			m, err = manifest.Decode(r, base)
			return err
		})
		return m, err
	}
	j.loaded = nil
	base, err := decode(head.Base, &manifest.Manifest{})
	if err != nil {
		return nil, err
	}
	m, err := decode(head.Delta, base)
	if err != nil {
		return nil, err
	}
	j.loaded = &checkpoint{Manifest: m, head: head, base: base}
	return j.loaded, nil
}

// commit writes the next manifest and swaps the head, and gives the bytes that this added to the store.
func (j *Job) commit(ctx context.Context, from *checkpoint, m *manifest.Manifest, stored Stored, asBase bool) (added int64, swapped bool, err error) {
	next := from
	if m != from.Manifest || asBase {
		if next, err = j.writeManifest(ctx, from, m, asBase || from.head.Base == ""); err != nil {
			return 0, false, err
		}
	}
	// A swap that fails may have happened, so from here on only a sweep may delete these.
	needs, offered := next.needs(), map[string]int64{}
	for name, size := range j.written {
		if needs[name] {
			offered[name], added = size, added+size
			delete(j.written, name)
		}
	}
	if swapped, err = j.Record.Swap(ctx, from.head, next.head, stored); err != nil {
		j.littered = true
		return 0, false, err
	}
	if !swapped {
		maps.Copy(j.written, offered)
		return 0, false, nil
	}
	for name := range from.needs() {
		if !needs[name] {
			j.obsolete = append(j.obsolete, name)
		}
	}
	j.loaded = next
	return added, true, nil
}

func (j *Job) writeManifest(ctx context.Context, from *checkpoint, m *manifest.Manifest, asBase bool) (*checkpoint, error) {
	next, against := &checkpoint{Manifest: m, base: from.base, head: Head{Rev: m.Rev, Base: from.head.Base}}, from.base
	next.head.Files, next.head.Bytes = m.Totals()
	name := j.objectName("manifest")
	if asBase {
		next.head.Base, next.base, against = name, m, &manifest.Manifest{}
	} else {
		next.head.Delta = name
	}
	encoded, err := m.Encode(against)
	if err != nil {
		return nil, err
	}
	if !asBase {
		next.deltaSize = len(encoded)
	}
	return next, j.put(ctx, name, bytes.NewReader(encoded), int64(len(encoded)))
}

func (j *Job) objectName(kind string) string {
	return fmt.Sprintf("%s-%s-%08x", j.Attempt, kind, rand.Uint32())
}

func (j *Job) put(ctx context.Context, name string, content io.Reader, size int64) error {
	j.mu.Lock()
	if j.written == nil {
		j.written = map[string]int64{}
	}
	j.written[name] = size
	j.mu.Unlock()
	ctx, watch := watchProgress(ctx, "the workspace store")
	defer watch.stop()
	return watch.explain(j.Store.Put(ctx, j.Lineage+"/"+name, watch.reader(content), size))
}

func (j *Job) get(ctx context.Context, name string, read func(io.Reader) error) error {
	ctx, watch := watchProgress(ctx, "the workspace store")
	defer watch.stop()
	content, err := j.Store.Get(ctx, j.Lineage+"/"+name)
	if err == nil {
		defer content.Close()
		err = read(watch.reader(content))
	}
	return watch.explain(err)
}
