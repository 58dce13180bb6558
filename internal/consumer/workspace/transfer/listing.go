package transfer

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/cespare/xxhash/v2"

	"github.com/sandmeter/sandmeter/internal/consumer/workspace/manifest"
)

const (
	// maxRecords bounds a listing: every path of the largest workspace changed, and as many folders.
	maxRecords = 4 * MaxFiles
	// bytesPerRecord is how long records may be on average, and maxRecord how long one may be.
	bytesPerRecord, maxRecord = 512, 64 << 10
	// maxListing has room for the most names, each as it was and as it is, with the rest of their records.
	maxListing = 4 * manifest.MaxNameBytes
)

var errDamaged = errors.New("the sandbox sent a damaged listing")

// readRecords downloads a staged file of at most count NUL-ended records. begin is called before each try.
func (j *Job) readRecords(ctx context.Context, name string, count int64, begin func(), visit func(record []byte) error) error {
	return j.download(ctx, name, func(_ context.Context, r io.Reader) error {
		plain, err := decompress(j.codec, r)
		if err != nil {
			return err
		}
		defer plain.Close()
		begin()
		records := bufio.NewReaderSize(plain, maxRecord)
		for room := min(count*bytesPerRecord+16*maxRecord, maxListing); room >= 0 && count >= 0; count-- {
			record, err := records.ReadSlice(0)
			if errors.Is(err, io.EOF) && len(record) == 0 {
				return nil
			}
			if err != nil {
				return fmt.Errorf("read the sandbox's listing: %w", err)
			}
			if err := visit(record[:len(record)-1]); err != nil {
				return err
			}
			room -= int64(len(record))
		}
		return fmt.Errorf("%w: it has too many paths, or too long ones", ErrTooLarge)
	})
}

// parseRecord reads a record of a listing, which scripts/base.sh describes.
func (j *Job) parseRecord(record []byte) (*manifest.Entry, error) {
	var fields [7][]byte
	for i := range fields {
		fields[i], record, _ = bytes.Cut(record, []byte(" "))
	}
	inode, kind, links := fields[1], fields[2], fields[6]
	name, target, _ := bytes.Cut(record, []byte("//"))
	path, inHome := homePath(string(name))
	size, sizeErr := strconv.ParseInt(string(fields[3]), 10, 48)
	mode, modeErr := strconv.ParseUint(string(fields[4]), 8, 12)
	if !inHome || sizeErr != nil || size < 0 || modeErr != nil || len(kind) != 1 || !bytes.ContainsAny(kind, "fdlp") {
		return nil, errDamaged
	}
	e := &manifest.Entry{Path: path, Target: string(target), Kind: manifest.Kind(kind[0]), Size: size, Mode: uint16(mode), ModTime: nanoseconds(fields[5])}
	if e.Kind == manifest.File && string(links) != "1" {
		e.Inode = xxhash.Sum64String(j.Box.ID + " " + string(inode))
	}
	return e, nil
}

// homePath takes a path as the scripts write it, which begins with ./ so that no name is taken for an option.
func homePath(written string) (path string, ok bool) {
	path, ok = strings.CutPrefix(written, "./")
	return path, ok && manifest.ValidPath(path)
}

// nanoseconds reads seconds with a fraction. A time that is centuries away becomes the nearest that fits.
func nanoseconds(text []byte) int64 {
	const farthest = 9_000_000_000
	whole, fraction, _ := bytes.Cut(text, []byte("."))
	seconds, _ := strconv.ParseInt(string(whole), 10, 64)
	part, _ := strconv.ParseUint(string(fraction[:min(len(fraction), 9)]), 10, 30)
	return min(max(seconds, -farthest), farthest)*1e9 + int64(part)
}

// readChanges turns the staged differences into entries, whose files have no contents yet.
func (j *Job) readChanges(ctx context.Context, count int64) (c manifest.Changes, err error) {
	var removed []*manifest.Entry
	var hidden map[string]bool
	begin := func() { c, removed, hidden = manifest.Changes{Seen: j.seen}, nil, map[string]bool{} }
	err = j.readRecords(ctx, "changes", count, begin, func(record []byte) error {
		if path, ok := bytes.CutPrefix(record, []byte("H./")); ok {
			hidden[string(path)] = true
			return nil
		}
		e, err := j.parseRecord(record[min(1, len(record)):])
		switch {
		case err != nil:
			return err
		case record[0] == 'A':
			c.Entries = append(c.Entries, e)
		case record[0] == 'W':
			c.Whole = append(c.Whole, e)
		default:
			*e = manifest.Entry{Path: e.Path, Kind: manifest.Deleted}
			removed = append(removed, e)
		}
		return nil
	})
	added := sorted(c.Entries)
	removed = slices.DeleteFunc(removed, func(e *manifest.Entry) bool { return manifest.Find(added, e.Path) != nil || isHidden(hidden, e.Path) })
	c.Entries, c.Whole = sorted(append(added, removed...)), sorted(c.Whole)
	return c, err
}

// isHidden reports whether a path is ignored or unreadable, which is not the same as deleted.
func isHidden(hidden map[string]bool, path string) bool {
	for parent := range manifest.Parents(path) {
		if hidden[parent] {
			return true
		}
	}
	return hidden[path]
}

func sorted(entries []*manifest.Entry) []*manifest.Entry {
	slices.SortFunc(entries, manifest.Compare)
	return slices.CompactFunc(entries, func(a, b *manifest.Entry) bool { return a.Path == b.Path })
}
