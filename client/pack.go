package client

import (
	"archive/tar"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

// packer writes a local folder as a gzipped tar archive. Links are kept as links, and never followed.
type packer struct {
	archive  *tar.Writer
	progress tally
	copied   Copied
}

func pack(w io.Writer, folder string, o CopyOptions) (Copied, error) {
	folder, err := filepath.EvalSymlinks(folder)
	if err != nil {
		return Copied{}, err
	}
	zipped, _ := gzip.NewWriterLevel(w, gzip.BestSpeed) // fails only for a bad level
	p := packer{archive: tar.NewWriter(zipped), progress: tally{options: o}}
	// The first walk also finds a folder that cannot be read before anything is sent.
	err = walk(folder, func(_, _ string, info fs.FileInfo) error {
		if info.Mode().IsRegular() {
			p.progress.total += info.Size()
		}
		return nil
	})
	if err == nil {
		err = walk(folder, p.add)
	}
	if err != nil {
		return Copied{}, err
	}
	return p.copied, errors.Join(p.archive.Close(), zipped.Close())
}

// walk visits all that is below a folder, with its path here and its name in an archive.
func walk(folder string, visit func(path, name string, info fs.FileInfo) error) error {
	return filepath.Walk(folder, func(path string, info fs.FileInfo, err error) error {
		if err != nil || path == folder {
			return err
		}
		name, err := filepath.Rel(folder, path)
		if err != nil {
			return err
		}
		return visit(path, filepath.ToSlash(name), info)
	})
}

func (p *packer) add(path, name string, info fs.FileInfo) (err error) {
	// GNU's format takes names of any length and any bytes, and BusyBox reads it too.
	header := &tar.Header{Format: tar.FormatGNU, Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime()}
	switch info.Mode().Type() {
	case 0:
		header.Typeflag, header.Size = tar.TypeReg, info.Size()
		return p.addFile(path, header)
	case fs.ModeDir:
		header.Typeflag, header.Name = tar.TypeDir, name+"/"
	case fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		if header.Linkname, err = os.Readlink(path); err != nil {
			return err
		}
	default:
		p.copied.Skipped = append(p.copied.Skipped, name)
		return nil
	}
	return p.archive.WriteHeader(header)
}

func (p *packer) addFile(path string, header *tar.Header) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	if err := p.archive.WriteHeader(header); err != nil {
		return err
	}
	_, err = io.CopyN(p.archive, io.TeeReader(file, &p.progress), header.Size)
	if errors.Is(err, io.EOF) {
		return fmt.Errorf("%s: %w", path, ErrFileChanged)
	}
	p.copied.Files++
	p.copied.Bytes += header.Size
	return err
}
