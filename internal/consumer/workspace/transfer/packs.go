package transfer

import (
	"archive/tar"
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sync/errgroup"

	"github.com/sandmeter/sandmeter/internal/consumer/workspace/manifest"
)

const (
	// packWorkers lets one pack be read through while another waits for the store.
	packWorkers = 2
	// packMemory is the most that they hold of the packs.
	packMemory = packWorkers * 4 << 20
	copyBuffer = 128 << 10
	// headerRoom is what tar may add to a file: its headers, a long name and padding.
	headerRoom = 8 << 10
)

func newPackID() manifest.PackID { return manifest.PackID(rand.Uint64() | 1) }

// storePacks copies the staged packs to the store, and completes the changes from
// what is in them. A file that no pack has, because it vanished first, is left out.
func (j *Job) storePacks(ctx context.Context, sizes []string, changes *manifest.Changes) error {
	// Files may grow after they were listed, though not without end.
	room := 2*j.MaxBytes + int64(len(changes.Entries)+len(changes.Whole)+16*len(sizes))*headerRoom
	in := &intake{job: j, changes: changes}
	in.room.Store(room)
	changes.Packs = map[manifest.PackID]manifest.Pack{}
	workers, ctx := errgroup.WithContext(ctx)
	workers.SetLimit(packWorkers)
	for i, text := range sizes {
		size := number(text)
		if room -= size; room < 0 || size == 0 || i > len(changes.Entries)+len(changes.Whole) {
			return errors.Join(errDamaged, workers.Wait())
		}
		workers.Go(func() error {
			return j.download(ctx, fmt.Sprintf("names.%06d.pack", i), func(ctx context.Context, r io.Reader) error { return in.storePack(ctx, r, size) })
		})
	}
	if err := workers.Wait(); err != nil {
		return err
	}
	unread := func(e *manifest.Entry) bool { return e.Kind == manifest.File && e.Pack == 0 }
	changes.Entries, changes.Whole = slices.DeleteFunc(changes.Entries, unread), slices.DeleteFunc(changes.Whole, unread)
	return nil
}

// intake is the packs of one scan on their way to the store.
type intake struct {
	job *Job
	// room is how many more bytes may come out of them.
	room atomic.Int64

	mu      sync.Mutex
	changes *manifest.Changes
}

// storePack reads a pack through while it streams to the store.
func (in *intake) storePack(ctx context.Context, r io.Reader, size int64) error {
	id, digest := newPackID(), sha256.New()
	pack := manifest.Pack{Object: in.job.objectName("pack"), Codec: in.job.codec, Size: size}
	fromIndex, toStore := io.Pipe()
	var stored error
	var storing sync.WaitGroup
	storing.Go(func() {
		stored = in.job.put(ctx, pack.Object, fromIndex, size)
		fromIndex.CloseWithError(stored)
	})
	copied := bufio.NewReaderSize(io.TeeReader(io.LimitReader(r, size), io.MultiWriter(digest, toStore)), copyBuffer)
	err := in.index(copied, id, &pack)
	toStore.CloseWithError(err)
	storing.Wait()
	if err != nil {
		return fmt.Errorf("copy a pack: %w", err)
	}
	digest.Sum(pack.SHA256[:0])
	in.mu.Lock()
	defer in.mu.Unlock()
	in.changes.Packs[id] = pack
	return stored
}

// index reads r to its end. What a pack says of a file wins over the listing, which is older.
func (in *intake) index(r io.Reader, id manifest.PackID, pack *manifest.Pack) error {
	plain, err := decompress(pack.Codec, r)
	if err != nil {
		return err
	}
	defer plain.Close()
	bounded := boundedReader{source: plain, room: &in.room}
	archive, hash, buffer := tar.NewReader(bounded), xxhash.New(), make([]byte, copyBuffer)
	for ; ; pack.Members++ {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return onlyZeros(bounded, buffer)
		}
		if err != nil {
			return err
		}
		if pack.Bytes += header.Size; pack.Bytes > 2*in.job.MaxBytes || pack.Members > MaxFiles {
			return errGrew
		}
		hash.Reset()
		if _, err := io.CopyBuffer(hash, archive, buffer); err != nil {
			return err
		}
		if path, ok := homePath(header.Name); ok && header.Typeflag == tar.TypeReg {
			in.complete(path, header, hash.Sum64(), id, pack.Members)
		}
	}
}

func (in *intake) complete(path string, header *tar.Header, hash uint64, id manifest.PackID, member uint32) {
	in.mu.Lock()
	defer in.mu.Unlock()
	for _, entries := range [][]*manifest.Entry{in.changes.Entries, in.changes.Whole} {
		if e := manifest.Find(entries, path); e != nil && e.Kind == manifest.File {
			e.Size, e.Hash, e.Pack, e.Member, e.Mode = header.Size, hash, id, member, uint16(header.Mode&0o7777)
			if year := header.ModTime.Year(); year > 1700 && year < 2200 {
				e.ModTime = header.ModTime.UnixNano()
			}
		}
	}
}

// onlyZeros checks what follows an archive's end. A restore joins packs, so more members there would be unpacked too.
func onlyZeros(r io.Reader, buffer []byte) error {
	for {
		n, err := r.Read(buffer)
		if slices.ContainsFunc(buffer[:n], func(b byte) bool { return b != 0 }) {
			return errors.New("the sandbox sent a damaged pack")
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

var errGrew = fmt.Errorf("%w: its files grew past the limit while they were read", ErrTooLarge)

type boundedReader struct {
	source io.Reader
	room   *atomic.Int64
}

func (r boundedReader) Read(p []byte) (int, error) {
	n, err := r.source.Read(p)
	if r.room.Add(-int64(n)) < 0 {
		return 0, errGrew
	}
	return n, err
}

// byPack groups the files among entries by their pack, each group in the pack's own order.
func byPack(entries []*manifest.Entry) (order []manifest.PackID, files map[manifest.PackID][]*manifest.Entry) {
	files = map[manifest.PackID][]*manifest.Entry{}
	for _, e := range entries {
		if e.Kind != manifest.File {
			continue
		}
		if files[e.Pack] == nil {
			order = append(order, e.Pack)
		}
		files[e.Pack] = append(files[e.Pack], e)
	}
	for _, group := range files {
		slices.SortFunc(group, func(a, b *manifest.Entry) int { return int(a.Member) - int(b.Member) })
	}
	return order, files
}

// readPack gives a stored pack to read, and then checks that it was undamaged.
func (j *Job) readPack(ctx context.Context, pack manifest.Pack, read func(io.Reader) error) error {
	return j.get(ctx, pack.Object, func(r io.Reader) error {
		digest := sha256.New()
		r = io.TeeReader(r, digest)
		err := read(r)
		if err == nil {
			_, err = io.Copy(io.Discard, r)
		}
		if err == nil && [sha256.Size]byte(digest.Sum(nil)) != pack.SHA256 {
			err = fmt.Errorf("%s is damaged in the store", pack.Object)
		}
		return err
	})
}

// extract copies some of a pack's files, given in the pack's order, into an archive under the names that they have now.
func (j *Job) extract(ctx context.Context, pack manifest.Pack, files []*manifest.Entry, out *tar.Writer) error {
	return j.readPack(ctx, pack, func(r io.Reader) error {
		plain, err := decompress(pack.Codec, r)
		if err != nil {
			return err
		}
		defer plain.Close()
		archive, buffer := tar.NewReader(plain), make([]byte, copyBuffer)
		for member, rest := uint32(0), files; len(rest) > 0; member++ {
			if _, err := archive.Next(); err != nil {
				return fmt.Errorf("read %s: %w", pack.Object, err)
			}
			if rest[0].Member != member {
				continue
			}
			if err := out.WriteHeader(headerOf(rest[0])); err != nil {
				return err
			}
			if _, err := io.CopyBuffer(out, archive, buffer); err != nil {
				return err
			}
			rest = rest[1:]
		}
		return nil
	})
}

var typeflags = map[manifest.Kind]byte{
	manifest.File: tar.TypeReg, manifest.Folder: tar.TypeDir, manifest.Symlink: tar.TypeSymlink, manifest.FIFO: tar.TypeFifo,
}

func headerOf(e *manifest.Entry) *tar.Header {
	return &tar.Header{
		Format: tar.FormatPAX, Typeflag: typeflags[e.Kind], Name: "./" + e.Path, Linkname: e.Target,
		Size: e.Size, Mode: int64(e.Mode), ModTime: time.Unix(0, e.ModTime),
	}
}
