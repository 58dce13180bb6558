package manifest

import (
	"bytes"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/klauspost/compress/zstd"
)

// A stored manifest is magic, a byte that holds the format, and then a zstd stream of
// gob values: one header, and the added entries in batches. Field names are part of the format.
const (
	magic  = "sandmeter manifest "
	format = 1
	batch  = 1024
)

// header says how a manifest differs from its base. One that stands alone has an empty base.
type header struct {
	Rev uint32
	// Dropped counts entries of the base, by turns: so many are kept, so many dropped, and so on.
	Dropped []uint32
	Added   int
	// Packs has those that the base lacks.
	Packs map[PackID]Pack
}

// Encode gives the difference between m and base, so that its size follows what changed.
func (m *Manifest) Encode(base *Manifest) ([]byte, error) {
	h, added := m.differenceFrom(base)
	out := bytes.NewBuffer(append([]byte(magic), format))
	compressor, err := zstd.NewWriter(out, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(1<<17))
	if err != nil {
		return nil, err
	}
	values := gob.NewEncoder(compressor)
	err = values.Encode(h)
	for entries := range slices.Chunk(added, batch) {
		if err == nil {
			err = values.Encode(entries)
		}
	}
	if err := errors.Join(err, compressor.Close()); err != nil {
		return nil, fmt.Errorf("encode a manifest: %w", err)
	}
	return out.Bytes(), nil
}

func (m *Manifest) differenceFrom(base *Manifest) (h header, added []*Entry) {
	h = header{Rev: m.Rev, Dropped: []uint32{0}, Packs: map[PackID]Pack{}}
	rest := m.Entries
	for _, old := range base.Entries {
		for len(rest) > 0 && rest[0] != old && Compare(rest[0], old) < 0 {
			added, rest = append(added, rest[0]), rest[1:]
		}
		kept := len(rest) > 0 && *rest[0] == *old
		if kept {
			rest = rest[1:]
		}
		if countingKept := len(h.Dropped)%2 == 1; kept != countingKept {
			h.Dropped = append(h.Dropped, 0)
		}
		h.Dropped[len(h.Dropped)-1]++
	}
	added = append(added, rest...)
	h.Added = len(added)
	for id, pack := range m.Packs {
		if _, known := base.Packs[id]; !known {
			h.Packs[id] = pack
		}
	}
	return h, added
}

// Decode reads what [Manifest.Encode] made of the same base.
func Decode(stored io.Reader, base *Manifest) (*Manifest, error) {
	start := make([]byte, len(magic)+1)
	if _, err := io.ReadFull(stored, start); err != nil {
		return nil, fmt.Errorf("read a manifest: %w", err)
	}
	if string(start[:len(magic)]) != magic {
		return nil, errors.New("the object is not a manifest")
	}
	if found := start[len(magic)]; found != format {
		return nil, fmt.Errorf("the manifest has format %d, and this program reads format %d; upgrade it", found, format)
	}
	decompressor, err := zstd.NewReader(stored, zstd.WithDecoderConcurrency(1))
	if err != nil {
		return nil, err
	}
	defer decompressor.Close()
	h, added, err := decodeValues(decompressor)
	if err != nil {
		return nil, fmt.Errorf("read a manifest: %w", err)
	}
	return h.applyTo(base, added)
}

func decodeValues(r io.Reader) (h header, added []*Entry, err error) {
	values := gob.NewDecoder(r)
	err = values.Decode(&h)
	for err == nil && len(added) < h.Added {
		var entries []*Entry
		err = values.Decode(&entries)
		added = append(added, entries...)
	}
	if err == nil {
		_, err = io.Copy(io.Discard, r) // the checksum is at the end
	}
	return h, added, err
}

func (h header) applyTo(base *Manifest, added []*Entry) (*Manifest, error) {
	entries, rest := make([]*Entry, 0, len(base.Entries)+len(added)), base.Entries
	for i, count := range h.Dropped {
		if int(count) > len(rest) {
			return nil, errors.New("the manifest belongs to another base")
		}
		if i%2 == 0 {
			for _, old := range rest[:count] {
				for len(added) > 0 && Compare(added[0], old) < 0 {
					entries, added = append(entries, added[0]), added[1:]
				}
				entries = append(entries, old)
			}
		}
		rest = rest[count:]
	}
	if len(rest) > 0 {
		return nil, errors.New("the manifest belongs to another base")
	}
	return base.With(h.Rev, append(entries, added...), h.Packs), nil
}
