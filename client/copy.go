package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"

	"github.com/sandmeter/sandmeter/internal/events"
)

// archivePrefix is where a folder's archive waits in the sandbox. Checkpoints leave ~/.cache out.
const archivePrefix = ".cache/.sandmeter-copy-"

// CopyOptions are those of [Session.UploadPath] and [Session.DownloadPath].
type CopyOptions struct {
	// Progress is told how many bytes have been copied, out of how many. For the download
	// of a folder, both count its compressed archive. No two calls overlap.
	Progress func(done, total int64)
}

func (o CopyOptions) report(done, total int64) {
	if o.Progress != nil {
		o.Progress(done, max(done, total))
	}
}

// Copied says what a copy did.
type Copied struct {
	// Files and Bytes count the regular files.
	Files int
	Bytes int64
	// Skipped has the paths, from the folder, of what was left out: sockets,
	// FIFOs, devices and, in a download, links that lead out of the folder.
	Skipped []string
}

// UploadPath copies a local file or folder to remote, with its permissions. A folder's contents are
// added to the folder remote, which is made if need be; that takes tar and gzip in the sandbox.
// Nothing is unpacked until all has arrived.
func (s *Session) UploadPath(ctx context.Context, local, remote string, o CopyOptions) (Copied, error) {
	file, err := os.Open(local)
	if err != nil {
		return Copied{}, err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return Copied{}, err
	}
	if info.IsDir() {
		return s.uploadFolder(ctx, local, remote, o)
	}
	mode := info.Mode()
	if !mode.IsRegular() {
		mode = 0 // a pipe's says nothing of its content
	}
	size, err := s.WriteFile(ctx, remote, io.TeeReader(file, &tally{options: o, total: info.Size()}), mode)
	if err != nil {
		return Copied{}, err
	}
	return Copied{Files: 1, Bytes: size}, nil
}

// DownloadPath copies a file or folder in the sandbox to local. A folder's contents are added to the
// folder local, which is made if need be. Each file changes in one step or not at all.
//
// The sandbox is not trusted: nothing is written outside local or through a link, no link
// that leads out of local is made, and no file gets a set-ID bit.
func (s *Session) DownloadPath(ctx context.Context, remote, local string, o CopyOptions) (Copied, error) {
	_, _, err := s.ReadAt(ctx, remote, 0, 0)
	if errors.Is(err, ErrInvalidCommand) {
		if _, listErr := s.List(ctx, remote); listErr == nil || errors.Is(listErr, ErrListTruncated) {
			return s.downloadFolder(ctx, remote, local, o)
		}
	}
	if err != nil {
		return Copied{}, err
	}
	var size int64
	err = saveFile(local, func(w io.Writer) (err error) {
		size, err = s.download(ctx, remote, w, o)
		return err
	})
	if err != nil {
		return Copied{}, err
	}
	return Copied{Files: 1, Bytes: size}, nil
}

func (s *Session) uploadFolder(ctx context.Context, local, remote string, o CopyOptions) (copied Copied, err error) {
	if remote == "" {
		return copied, events.Errorf(events.CodeInvalidCommand, "path is required")
	}
	r, w := io.Pipe()
	var packing sync.WaitGroup
	packing.Go(func() {
		var err error
		copied, err = pack(w, local, o)
		w.CloseWithError(err)
	})
	archive := archivePrefix + NewID()
	_, err = s.viaDraft(ctx, archive, r, func(s *Session, _ int64) error {
		_, err := s.script(ctx, unpackScript, shellPath(archive), shellPath(remote))
		return err
	})
	_ = r.Close() // always nil
	packing.Wait()
	if err != nil {
		return Copied{}, fmt.Errorf("upload %q: %w", local, err)
	}
	return copied, nil
}

func (s *Session) downloadFolder(ctx context.Context, remote, local string, o CopyOptions) (Copied, error) {
	if remote == "" {
		return Copied{}, events.Errorf(events.CodeInvalidCommand, "path is required")
	}
	archive := archivePrefix + NewID()
	packed, err := s.script(ctx, packScript, shellPath(archive), shellPath(remote))
	if packed != nil && packed.Exec != nil && packed.Sandbox != nil {
		s = s.Expect(packed.Sandbox.Identity)
		defer s.discard(ctx, archive)
	}
	if err != nil {
		return Copied{}, fmt.Errorf("download %q: %w", remote, err)
	}
	r, w := io.Pipe()
	var fetching sync.WaitGroup
	fetching.Go(func() {
		_, err := s.download(ctx, archive, w, o)
		w.CloseWithError(err)
	})
	copied, err := unpack(ctx, r, local)
	_ = r.Close() // always nil
	fetching.Wait()
	if err != nil {
		return copied, fmt.Errorf("download %q: %w", remote, err)
	}
	return copied, nil
}

// saveFile replaces a file that the caller named, so it follows a link and keeps the mode.
func saveFile(name string, write func(io.Writer) error) error {
	old, err := os.Stat(name)
	if err == nil && !old.Mode().IsRegular() { // such as /dev/stdout
		file, err := os.OpenFile(name, os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		return errors.Join(write(file), file.Close())
	}
	if target, err := filepath.EvalSymlinks(name); err == nil {
		name = target
	}
	root, err := openFolder(filepath.Dir(name))
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	return replaceFile(root, filepath.Base(name), 0o666, func(file *os.File) error {
		if old != nil {
			if err := file.Chmod(old.Mode().Perm()); err != nil {
				return err
			}
		}
		return write(file)
	})
}

func isFolder(file *os.File) bool {
	info, err := file.Stat()
	return err == nil && info.IsDir()
}

// tally reports the bytes that are written to it as progress.
type tally struct {
	options     CopyOptions
	done, total int64
}

func (t *tally) Write(p []byte) (int, error) {
	t.done += int64(len(p))
	t.options.report(t.done, t.total)
	return len(p), nil
}
