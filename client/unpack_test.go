package client

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func archiveOf(t *testing.T, headers ...tar.Header) *bytes.Buffer {
	var buf bytes.Buffer
	zipped := gzip.NewWriter(&buf)
	archive := tar.NewWriter(zipped)
	for _, header := range headers {
		if err := archive.WriteHeader(&header); err != nil {
			t.Fatal(err)
		}
		_, _ = archive.Write([]byte("new")[:header.Size])
	}
	_, _ = archive.Close(), zipped.Close()
	return &buf
}

func TestUnpackStaysInItsFolder(t *testing.T) {
	t.Parallel()
	file := func(name string) tar.Header {
		return tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o6755, Size: 3}
	}
	link := func(name, target string) tar.Header {
		return tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target}
	}
	hard := func(name, target string) tar.Header {
		return tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: target}
	}
	// Beside the folder is the file "keep". In it are the caller's own links to that, and to the parent.
	for name, test := range map[string]struct {
		entries []tar.Header
		refused bool
		skipped []string
	}{
		"name with dots":           {entries: []tar.Header{file("a/../../keep")}, refused: true},
		"absolute name":            {entries: []tar.Header{file("PARENT/keep")}, refused: true},
		"the folder itself":        {entries: []tar.Header{link(".", "a")}, refused: true},
		"through an earlier link":  {entries: []tar.Header{file("to-parent/keep")}, refused: true},
		"through its own link":     {entries: []tar.Header{link("a", "."), link("a/b", "../keep")}, refused: true},
		"link over a folder":       {entries: []tar.Header{file("a/f"), link("a", "."), link("a/b", "../keep")}, refused: true},
		"over an earlier link":     {entries: []tar.Header{file("to-keep"), file("same-as-keep")}},
		"links that lead out":      {entries: []tar.Header{link("a", "PARENT"), link("b", ".."), file("b/keep")}, skipped: []string{"a", "b"}},
		"dots after a link":        {entries: []tar.Header{link("d/up", ".."), link("a", "d/up/../keep")}, skipped: []string{"a"}},
		"hard links that lead out": {entries: []tar.Header{hard("a", "../keep"), hard("b", "to-keep"), hard("c", "same-as-keep")}, skipped: []string{"a", "b", "c"}},
		"hard link to a link":      {entries: []tar.Header{file("d/f"), link("d/f", "../keep"), hard("a", "d/f")}, skipped: []string{"a"}},
		"special files":            {entries: []tar.Header{{Typeflag: tar.TypeFifo, Name: "a"}, {Typeflag: tar.TypeChar, Name: "b"}}, skipped: []string{"a", "b"}},
	} {
		t.Run(name, func(t *testing.T) {
			parent := t.TempDir()
			folder, keep := filepath.Join(parent, "folder"), filepath.Join(parent, "keep")
			for _, err := range []error{
				os.Mkdir(folder, 0o755), os.WriteFile(keep, []byte("old"), 0o644), os.Link(keep, folder+"/same-as-keep"),
				os.Symlink(keep, folder+"/to-keep"), os.Symlink(parent, folder+"/to-parent"),
			} {
				if err != nil {
					t.Fatal(err)
				}
			}
			for i, e := range test.entries {
				test.entries[i].Name, test.entries[i].Linkname = strings.Replace(e.Name, "PARENT", parent, 1), strings.Replace(e.Linkname, "PARENT", parent, 1)
			}
			copied, err := unpack(t.Context(), archiveOf(t, test.entries...), folder)
			if (err != nil) != test.refused || !slices.Equal(copied.Skipped, test.skipped) {
				t.Errorf("skipped %q, with the error %v", copied.Skipped, err)
			}
			beside, _ := os.ReadDir(parent)
			if content, _ := os.ReadFile(keep); string(content) != "old" || len(beside) != 2 {
				t.Errorf("outside the folder are %v, and the file has %q", beside, content)
			}
			_ = filepath.Walk(folder, func(path string, info fs.FileInfo, _ error) error {
				if info.Mode()&(fs.ModeSetuid|fs.ModeSetgid) != 0 || strings.Contains(path, ".sandmeter") {
					t.Errorf("%s is there, with the mode %v", path, info.Mode())
				}
				return nil
			})
		})
	}
}

func TestUnpackNoticesAnArchiveThatIsCutShort(t *testing.T) {
	t.Parallel()
	whole := archiveOf(t, tar.Header{Typeflag: tar.TypeReg, Name: "f", Size: 3}).Bytes()
	if _, err := unpack(t.Context(), bytes.NewReader(whole[:len(whole)-4]), t.TempDir()); err == nil {
		t.Fatal("there was no error")
	}
}
