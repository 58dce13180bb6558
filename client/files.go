package client

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
)

const (
	piece = events.MaxFileChunk
	// pieceTries bounds the tries at a piece, each under a new ID.
	pieceTries = 4
	// cleanUpTimeout bounds the removal of a failed upload's draft.
	cleanUpTimeout = 30 * time.Second
)

// List gives a folder's entries. A relative path starts at home, here and in the other file methods.
func (s *Session) List(ctx context.Context, folder string) ([]FileInfo, error) {
	result, err := s.client.do(ctx, &events.FileList{AtPath: s.at(folder)})
	if err != nil {
		return nil, err
	}
	if result.FilesTruncated {
		return result.Files, ErrListTruncated
	}
	return result.Files, nil
}

// Remove removes a file, or a folder with all that is in it.
func (s *Session) Remove(ctx context.Context, name string) error {
	_, err := s.client.do(ctx, &events.FileRemove{AtPath: s.at(name)})
	return err
}

// ReadAt reads up to 512 KiB of a file from an offset, and gives the whole file's size too.
func (s *Session) ReadAt(ctx context.Context, name string, offset, length int64) (content []byte, size int64, err error) {
	result, err := s.persist(ctx, func() events.Command { return &events.FileRead{AtPath: s.at(name), Offset: offset, Length: &length} })
	if err != nil {
		return nil, 0, err
	}
	return result.File.Content, result.File.Size, nil
}

// Download writes a file of any size to w, all from one sandbox, and gives the number of bytes written.
// Of a file that is growing, it gives as much as was there at first.
//
// If w is a folder opened with [os.Open], name is a folder to copy into it, as by [Session.DownloadPath].
func (s *Session) Download(ctx context.Context, name string, w io.Writer) (written int64, err error) {
	if folder, ok := w.(*os.File); ok && isFolder(folder) {
		copied, err := s.downloadFolder(ctx, name, folder.Name(), CopyOptions{})
		return copied.Bytes, err
	}
	return s.download(ctx, name, w, CopyOptions{})
}

func (s *Session) download(ctx context.Context, name string, w io.Writer, o CopyOptions) (written int64, err error) {
	read := func(ctx context.Context, s *Session, offset int64) (*Result, error) {
		return s.persist(ctx, func() events.Command { return &events.FileRead{AtPath: s.at(name), Offset: offset} })
	}
	first, err := read(ctx, s, 0)
	if err != nil {
		return 0, err
	}
	pinned, size := s.Expect(first.Sandbox.Identity), first.File.Size
	ahead := newPipeline(ctx)
	defer ahead.stop()
	for result, asked := first, int64(piece); ; {
		content := result.File.Content
		// A file under /proc has content but no size, and ends with its first short piece.
		if result != first && size > 0 {
			want := min(piece, size-written)
			if result.File.Size < size || int64(len(content)) < want {
				return written, fmt.Errorf("download %q: %w", name, ErrFileChanged)
			}
			content = content[:want]
		}
		n, err := w.Write(content)
		if written += int64(n); err == nil && n < len(content) {
			err = io.ErrShortWrite
		}
		o.report(written, size)
		if err != nil || len(content) < piece || (size > 0 && written >= size) {
			return written, err
		}
		for ; !ahead.full() && (asked < size || asked == written); asked += piece {
			offset := asked
			ahead.start(func(ctx context.Context) (*Result, error) { return read(ctx, pinned, offset) })
		}
		if result, err = ahead.next(); err != nil {
			return written, err
		}
	}
}

// WriteFile is [Session.Upload] that also sets the file's permissions. A mode of zero leaves them as they are.
func (s *Session) WriteFile(ctx context.Context, name string, r io.Reader, mode fs.FileMode) (int64, error) {
	var octal string
	if mode != 0 {
		octal = fmt.Sprintf("%03o", mode.Perm())
	}
	content, last, err := readPiece(r)
	if err = cmp.Or(err, context.Cause(ctx)); err != nil {
		return 0, err
	}
	if last {
		if _, err := s.client.do(ctx, &events.FileWrite{AtPath: s.at(name), Content: content, Mode: octal}); err != nil {
			return 0, err
		}
		return int64(len(content)), nil
	}

	folder, base := path.Split(name)
	if base == "" || base == "." || base == ".." || name == "~" || strings.ContainsRune(name, 0) {
		return 0, events.Errorf(events.CodeInvalidCommand, "path must name a file, got %.80q", name)
	}
	draft := folder + ".sandmeter-upload-" + NewID()
	size, err := s.viaDraft(ctx, draft, io.MultiReader(bytes.NewReader(content), r), func(s *Session, size int64) error {
		_, err := s.script(ctx, replaceScript, shellPath(draft), shellPath(name), strconv.FormatInt(size, 10), octal)
		return err
	})
	if err != nil {
		return 0, fmt.Errorf("upload %q: %w", name, err)
	}
	return size, nil
}

// Upload replaces a file with all that r gives, making parent folders, and gives its size.
//
// The file changes in one step or not at all. More than 512 KiB goes to a
// hidden draft beside it, all in one sandbox, and an exec then renames that.
//
// If r is a folder opened with [os.Open], it is copied as by [Session.UploadPath].
func (s *Session) Upload(ctx context.Context, name string, r io.Reader) (int64, error) {
	if folder, ok := r.(*os.File); ok && isFolder(folder) {
		copied, err := s.uploadFolder(ctx, folder.Name(), name, CopyOptions{})
		return copied.Bytes, err
	}
	return s.WriteFile(ctx, name, r, 0)
}

// viaDraft writes all of r to a new file, and calls use with a session that
// is held to that file's sandbox. After any failure it removes the file.
func (s *Session) viaDraft(ctx context.Context, draft string, r io.Reader, use func(s *Session, size int64) error) (int64, error) {
	content, last, err := readPiece(r)
	if err != nil {
		return 0, err
	}
	// Pieces on their way are waited for even after ctx ends: one that landed
	// after the draft's removal would bring it back.
	life, end := outlast(ctx, cleanUpTimeout)
	defer end()
	size := int64(len(content))
	first, err := s.writePiece(life, draft, 0, content)
	if err == nil {
		s = s.Expect(first.Sandbox.Identity)
	}
	if err == nil && !last {
		size, err = s.writeRest(ctx, life, draft, r)
	}
	if err == nil {
		err = use(s, size)
	}
	if err != nil {
		s.discard(ctx, draft)
	}
	return size, err
}

// discard removes a draft, even after ctx has ended.
func (s *Session) discard(ctx context.Context, draft string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTimeout)
	defer cancel()
	_ = s.Remove(ctx, draft) // at worst a hidden file stays
}

// outlast gives a context that ends some time after ctx does.
func outlast(ctx context.Context, by time.Duration) (context.Context, context.CancelFunc) {
	life, end := context.WithCancelCause(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(by, func() { end(context.Cause(ctx)) }) })
	return life, func() {
		stop()
		end(nil)
	}
}

// readPiece takes only io.EOF for the end: io.ReadFull would hide a reader's own io.ErrUnexpectedEOF.
func readPiece(r io.Reader) (content []byte, last bool, err error) {
	content, err = io.ReadAll(io.LimitReader(r, piece))
	if err != nil {
		return nil, false, fmt.Errorf("read what is to be uploaded: %w", err)
	}
	return content, len(content) < piece, nil
}

// writeRest writes all after the first piece, and gives the whole size.
func (s *Session) writeRest(ctx, life context.Context, draft string, r io.Reader) (size int64, err error) {
	writes := newPipeline(life)
	defer writes.stop()
	size = piece
	for last := false; !last && err == nil; {
		var content []byte
		if content, last, err = readPiece(r); len(content) > 0 {
			offset := size
			writes.start(func(ctx context.Context) (*Result, error) { return s.writePiece(ctx, draft, offset, content) })
			size += int64(len(content))
		}
		if writes.full() {
			_, err = writes.next()
		}
		err = cmp.Or(err, context.Cause(ctx))
	}
	for !writes.empty() {
		_, failed := writes.next()
		err = cmp.Or(err, failed)
	}
	return size, err
}

func (s *Session) writePiece(ctx context.Context, draft string, offset int64, content []byte) (*Result, error) {
	return s.persist(ctx, func() events.Command {
		return &events.FileWrite{AtPath: s.at(draft), Content: content, Offset: &offset}
	})
}

// persist is do for a command that does no harm if it runs twice.
func (s *Session) persist(ctx context.Context, command func() events.Command) (*Result, error) {
	for tries := 1; ; tries++ {
		result, err := s.client.do(ctx, command())
		if tries == pieceTries || !errors.Is(err, ErrOutcomeUnknown) && !errors.Is(err, ErrLimitExceeded) {
			return result, err
		}
		if !pause(ctx, time.Duration(tries)*200*time.Millisecond) {
			return nil, context.Cause(ctx)
		}
	}
}

func (s *Session) at(name string) events.AtPath {
	return events.AtPath{InSandbox: s.inSandbox(), Path: name}
}
