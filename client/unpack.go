package client

import (
	"archive/tar"
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// unpacker writes out an archive that a sandbox made, and believes nothing in it.
type unpacker struct {
	root *os.Root
	// folders are known to be folders and not links. That stays true, since nothing here replaces a folder.
	folders map[string]bool
	// files are those that this archive has written, and so the only ones that a hard link may name.
	files  map[string]bool
	copied Copied
}

func unpack(ctx context.Context, r io.Reader, folder string) (Copied, error) {
	unzipped, err := gzip.NewReader(r)
	if err != nil {
		return Copied{}, err
	}
	root, err := openFolder(folder)
	if err != nil {
		return Copied{}, err
	}
	defer func() { _ = root.Close() }()
	u := unpacker{root: root, folders: map[string]bool{".": true}, files: map[string]bool{}}
	for archive := tar.NewReader(unzipped); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			_, err = io.Copy(io.Discard, unzipped) // gzip's checksum is at the very end
			return u.copied, err
		}
		if err = cmp.Or(err, context.Cause(ctx)); err != nil {
			return u.copied, err
		}
		if err := u.add(header, archive); err != nil {
			return u.copied, fmt.Errorf("%.200q: %w", header.Name, err)
		}
	}
}

func (u *unpacker) add(header *tar.Header, content io.Reader) error {
	if !filepath.IsLocal(header.Name) {
		return errors.New("the name leads out of the folder")
	}
	name, perm := filepath.Clean(header.Name), fs.FileMode(header.Mode).Perm()
	if header.Typeflag == tar.TypeDir {
		return u.makeFolder(name, perm)
	}
	if err := u.makeFolder(filepath.Dir(name), fs.ModePerm); err != nil {
		return err
	}
	switch original := filepath.Clean(header.Linkname); {
	case header.Typeflag == tar.TypeReg:
		err := replaceFile(u.root, name, perm, func(file *os.File) error {
			_, err := io.Copy(file, content)
			return err
		})
		if err != nil {
			return err
		}
		u.wrote(name, header.Size)
		return u.root.Chtimes(name, header.ModTime, header.ModTime)
	case header.Typeflag == tar.TypeLink && u.files[original] && original != name:
		// Where case is ignored, a link under another spelling may have taken the file's place.
		if info, err := u.root.Lstat(original); err != nil || !info.Mode().IsRegular() {
			return cmp.Or(err, errors.New("it is a hard link to something that is not a file"))
		}
		u.wrote(name, 0)
		return replace(u.root, name, func(draft string) error { return u.root.Link(original, draft) })
	case header.Typeflag == tar.TypeSymlink && staysInside(name, header.Linkname):
		delete(u.files, name)
		return replace(u.root, name, func(draft string) error { return u.root.Symlink(header.Linkname, draft) })
	}
	u.copied.Skipped = append(u.copied.Skipped, filepath.ToSlash(name))
	return nil
}

func (u *unpacker) wrote(name string, size int64) {
	u.files[name] = true
	u.copied.Files++
	u.copied.Bytes += size
}

// makeFolder makes a folder and its parents, and refuses a link in the place of any. Its owner can always write to it.
func (u *unpacker) makeFolder(name string, perm fs.FileMode) error {
	if u.folders[name] {
		return nil
	}
	if err := u.makeFolder(filepath.Dir(name), fs.ModePerm); err != nil {
		return err
	}
	if err := u.root.Mkdir(name, perm|0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	if info, err := u.root.Lstat(name); err != nil || !info.IsDir() {
		return cmp.Or(err, fmt.Errorf("%.200q is a file or a link here, and not a folder", name))
	}
	u.folders[name] = true
	return nil
}

// staysInside reports whether a link cannot lead out of the folder. It allows ".." only at the start of
// the target, where it climbs real folders: in "a/..", a may be a link, whose parent could be anywhere.
func staysInside(name, target string) bool {
	steps := strings.Split(filepath.ToSlash(target), "/")
	for len(steps) > 0 && (steps[0] == ".." || steps[0] == ".") {
		steps = steps[1:]
	}
	rooted := strings.HasPrefix(filepath.ToSlash(target), "/") || filepath.VolumeName(target) != ""
	return target != "" && !rooted && !slices.Contains(steps, "..") && filepath.IsLocal(filepath.Join(filepath.Dir(name), target))
}

func openFolder(name string) (*os.Root, error) {
	if err := os.MkdirAll(name, fs.ModePerm); err != nil {
		return nil, err
	}
	return os.OpenRoot(name)
}

// replace has create make something under a hidden name, and then renames that. So
// name changes in one step, and whatever it was linked to is left alone.
func replace(root *os.Root, name string, create func(draft string) error) error {
	draft := filepath.Join(filepath.Dir(name), ".sandmeter-download-"+NewID())
	defer root.Remove(draft) //nolint:errcheck // it is gone unless something failed
	if err := create(draft); err != nil {
		return err
	}
	return root.Rename(draft, name)
}

func replaceFile(root *os.Root, name string, perm fs.FileMode, write func(*os.File) error) error {
	return replace(root, name, func(draft string) error {
		file, err := root.OpenFile(draft, os.O_WRONLY|os.O_CREATE|os.O_EXCL, perm)
		if err != nil {
			return err
		}
		return errors.Join(write(file), file.Close())
	})
}
