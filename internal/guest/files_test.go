package guest_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
)

func invalid(t *testing.T, err error, message string) {
	t.Helper()
	if e, ok := errors.AsType[*events.Error](err); !ok || e.Code != events.CodeInvalidCommand || !strings.Contains(e.Message, message) {
		t.Errorf("got error %v, want invalid_command saying %q", err, message)
	}
}

func TestReadAtTheEdges(t *testing.T) {
	s := setup(t)
	s.write("f", "abc")
	for _, c := range []struct {
		offset, length int64
		want           string
	}{{0, 0, ""}, {1, 1, "b"}, {2, 9, "c"}, {3, 9, ""}, {1<<63 - 1, 9, ""}} {
		content, size, err := s.ReadFile(s.ctx, "~/f", c.offset, c.length)
		must(t, err)
		equal(t, fmt.Sprint(c), fmt.Sprint(string(content), size, content != nil), fmt.Sprint(c.want, 3, true))
	}
}

func TestReplacingIsAtomicAndGoesThroughLinks(t *testing.T) {
	s := setup(t)
	s.write("d/f", "old")
	must(t, os.Symlink("d/f", s.home+"/link"))
	reader, err := os.Open(s.home + "/d/f")
	must(t, err)
	defer func() { _ = reader.Close() }()
	_, err = s.WriteFile(s.ctx, "link", []byte("new"), nil)
	must(t, err)
	before, err := io.ReadAll(reader)
	must(t, err)
	equal(t, "the new and the old file", s.read("d/f")+string(before), "newold")

	must(t, os.Symlink("d", s.home+"/folder"))
	invalid(t, s.RemoveFile(s.ctx, "folder/."), "name the folder itself")
	must(t, s.RemoveFile(s.ctx, "folder/"))
	equal(t, "what a removed link pointed to", s.read("d/f"), "new")
}

func TestFileRefusals(t *testing.T) {
	s := setup(t)
	s.write("f", "")
	s.write("locked/f", "")
	must(t, errors.Join(syscall.Mkfifo(s.home+"/pipe", 0o666), os.Symlink("loop", s.home+"/loop")))
	s.unprivileged()
	must(t, errors.Join(os.Chmod(s.home+"/f", 0), os.Chmod(s.home+"/locked", 0o500)))
	defer func() { must(t, os.Chmod(s.home+"/locked", 0o700)) }()
	write := func(path string) error { _, err := s.WriteFile(s.ctx, path, []byte("x"), nil); return err }
	read := func(path string) error { _, _, err := s.ReadFile(s.ctx, path, 0, 1); return err }
	_, _, listed := s.ListFiles(s.ctx, "f")
	_, far := s.WriteFile(s.ctx, "far", []byte("x"), new(int64(1<<63-1)))
	for message, errs := range map[string][]error{
		"permission denied": {write("f"), read("f"), write("locked/new"), write("locked/d/new"), s.RemoveFile(s.ctx, "locked/f")},
		"not a regular":     {write("pipe"), read("pipe")},
		"not a directory":   {write("f/x"), write("f/x/y"), listed},
		"is a directory":    {write("new/")},
		"too long":          {write(strings.Repeat("n", 300))},
		"loop of links":     {write("loop")},
		"larger":            {far},
	} {
		for _, err := range errs {
			invalid(t, err, message)
		}
	}
}

func TestHomeAndWhatHoldsItCannotBeRemoved(t *testing.T) {
	s := setup(t)
	s.write("outer/home/d/f", "kept")
	s.env = []string{"HOME=" + s.home + "/outer/home"}
	for _, path := range []string{".", "~", "~/", "d/..", "..", s.home + "/outer//"} {
		invalid(t, s.RemoveFile(s.ctx, path), "home")
	}
	equal(t, "the file", s.read("outer/home/d/f"), "kept")
}

func TestListingFitsAMessage(t *testing.T) {
	s := setup(t)
	s.write("small/-", "12")
	must(t, errors.Join(os.Symlink("absent", s.home+"/small/.link"), os.Mkdir(s.home+"/small/a ", 0o700), os.Mkdir(s.home+"/large", 0o700)))
	names := func(path string) (string, bool) {
		files, truncated, err := s.ListFiles(s.ctx, path)
		must(t, err)
		encoded, err := json.Marshal(files)
		must(t, err)
		equal(t, "over 800 KiB", len(encoded) > 800<<10, false)
		var text strings.Builder
		for _, f := range files {
			fmt.Fprintf(&text, "%s:%s ", f.Name, f.Type)
		}
		return text.String(), truncated
	}
	equal(t, "empty", fmt.Sprint(names("large")), "false")
	equal(t, "small", fmt.Sprint(names("small")), "-:file .link:symlink a :directory false")
	for i := range 1100 {
		must(t, os.WriteFile(fmt.Sprint(s.home, "/large/", i, strings.Repeat("\x01", 200)), nil, 0o600))
	}
	listing, truncated := names("large")
	equal(t, "truncated but not empty", truncated && listing != "", true)
}

func BenchmarkFileChunk(b *testing.B) {
	s := setup(b)
	s.write("f", strings.Repeat("x", events.MaxFileChunk))
	b.Run("write", func(b *testing.B) {
		b.SetBytes(events.MaxFileChunk)
		for chunk := make([]byte, events.MaxFileChunk); b.Loop(); {
			_, err := s.WriteFile(s.ctx, "f", chunk, new(int64(0)))
			must(b, err)
		}
	})
	b.Run("read", func(b *testing.B) {
		b.SetBytes(events.MaxFileChunk)
		for b.Loop() {
			_, _, err := s.ReadFile(s.ctx, "f", 0, events.MaxFileChunk)
			must(b, err)
		}
	})
}

func TestWriteKeepsNamesOwnerAndMode(t *testing.T) {
	s := setup(t)
	s.write("linked", "old")
	s.write("plain", "old")
	s.unprivileged()
	// Under root, this one is another account's.
	s.write("shared", "old")
	must(t, errors.Join(os.Link(s.home+"/linked", s.home+"/other"), os.Chmod(s.home+"/shared", 0o666), os.Chmod(s.home+"/plain", 0o640)))
	const describe = "stat -c '%n %u %g %a %h' linked plain shared"
	before := s.shell(describe)
	for _, name := range []string{"linked", "plain", "shared"} {
		_, err := s.WriteFile(s.ctx, name, []byte("n"), nil)
		must(t, err)
	}
	equal(t, "the files", s.shell(describe), before)
	equal(t, "content", s.read("other")+s.read("plain")+s.read("shared"), "nnn")
}

func TestWriteGivesTheModeAskedFor(t *testing.T) {
	s := setup(t)
	s.write("linked", "")
	must(t, os.Link(s.home+"/linked", s.home+"/other"))
	for name, offset := range map[string]*int64{"d/new": nil, "linked": nil, "part": new(int64(2))} {
		_, err := s.Change(s.ctx, guest.Change{Path: name, Content: []byte("x"), Offset: offset, Mode: new(uint32(0o751))})
		must(t, err)
	}
	equal(t, "modes", s.shell("mkdir usual; [ $(stat -c %a d) = $(stat -c %a usual) ] && stat -c %a d/new other part"), "751\n751\n751\n")
}

func TestRemoveTakesReadOnlyFoldersAndSparesWhatTheyLinkTo(t *testing.T) {
	s := setup(t)
	s.write("cache/mod/.a/b/file", "")
	s.write("kept/file", "")
	s.unprivileged()
	s.shell("ln -s ~/kept cache/mod/link && ln kept/file cache/mod/hard && chmod 444 kept/file && chmod 0 cache/mod/.a/b && chmod 555 kept cache/mod/.a cache/mod cache")
	invalid(t, s.RemoveFile(s.ctx, "cache/mod"), "permission denied")
	equal(t, "a refusal left everything", s.exists("cache/mod/hard"), true)
	must(t, s.RemoveFile(s.ctx, "cache"))
	equal(t, "what is left", s.shell("ls; stat -c %a kept kept/file; chmod 755 kept"), "kept\n555\n444\n")
}
