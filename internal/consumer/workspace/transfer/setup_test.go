package transfer

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/sandmeter/sandmeter/internal/consumer/workspace/objects"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// world is one workspace, whose store and head are in memory.
type world struct {
	t        *testing.T
	maxBytes int64

	mu      sync.Mutex
	objects map[string][]byte
	head    Head
	// fail, if set, is asked before each step that a crash could come before.
	fail func(step string) error
}

func newWorld(t *testing.T) *world {
	t.Parallel()
	return &world{t: t, maxBytes: 1 << 30, objects: map[string][]byte{}}
}

func (w *world) step(name string) error {
	w.mu.Lock()
	fail := w.fail
	w.mu.Unlock()
	if fail == nil {
		return nil
	}
	return fail(name)
}

func (w *world) Put(_ context.Context, name string, content io.Reader, size int64) error {
	data := make([]byte, size)
	_, err := io.ReadFull(content, data)
	if err = errors.Join(err, w.step("put")); err == nil {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.objects[name] = data
	}
	return err
}

func (w *world) Get(_ context.Context, name string) (io.ReadCloser, error) {
	err := w.step("get")
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.objects[name] == nil {
		return nil, objects.ErrNotFound
	}
	return io.NopCloser(bytes.NewReader(w.objects[name])), err
}

func (w *world) Delete(_ context.Context, name string) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.objects, name)
	return nil
}

func (w *world) List(context.Context, string) ([]string, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Collect(maps.Keys(w.objects)), nil
}

func (w *world) String() string { return "memory" }

func (w *world) storedBytes() (n int) {
	for _, data := range w.objects {
		n += len(data)
	}
	return n
}

// box is a sandbox that is a folder. Its scripts run without privileges, so that permissions count.
type box struct {
	*world
	dir, path string
	stored    Stored
	requests  int
}

const nobody = 65534

func (w *world) newBox() *box {
	dir, err := os.MkdirTemp("", "workspace ж")
	w.must(err)
	b := &box{world: w, dir: dir, path: "/usr/bin:/bin"}
	w.t.Cleanup(func() {
		w.must(exec.Command("chmod", "-R", "u+rwx", dir).Run())
		w.must(os.RemoveAll(dir))
	})
	w.must(own(dir))
	b.sh("mkdir -p ../tmp ../bin")
	return b
}

// newBornBox has a template, which the given commands make.
func (w *world) newBornBox(template string) *box {
	b := w.newBox()
	b.sh(template)
	w.must(b.job().Birth(w.t.Context()))
	return b
}

func own(path string) error {
	if os.Geteuid() != 0 {
		return nil
	}
	return os.Chown(path, nobody, nobody)
}

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

func (b *box) home() string { return b.dir + "/home" }

func (b *box) command(ctx context.Context, script string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "bash", "-c", script)
	cmd.Dir = "/"
	cmd.Env = []string{"HOME=" + b.home(), "PATH=" + b.dir + "/bin:" + b.path, "TMPDIR=" + b.dir + "/tmp", "SANDMETER_SPOOL=" + b.dir + "/spool"}
	if os.Geteuid() == 0 {
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	}
	return cmd
}

// sh runs a user's commands in home.
func (b *box) sh(script string) string {
	b.t.Helper()
	out, err := b.command(b.t.Context(), "set -e; mkdir -p ~; cd; "+script).CombinedOutput()
	if err != nil {
		b.t.Fatalf("%s: %v: %s", script, err, out)
	}
	return strings.TrimSpace(string(out))
}

// provider is the box as the code under test sees it.
type provider struct {
	providers.Provider
	box *box
}

func (provider) Traits() providers.Traits { return providers.Traits{SelectsUser: true} }
func (provider) MaxWrite() int64          { return 64 << 10 }

func (p provider) Exec(ctx context.Context, _ string, c providers.Command) (int, error) {
	b := p.box
	if err := b.step("exec"); err != nil {
		return 0, err
	}
	cmd := b.command(ctx, c.Script)
	for name, value := range c.Env {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	cmd.Stdout = c.Stdout
	return 0, cmd.Run()
}

func (p provider) WriteFile(_ context.Context, _, path string, content io.Reader, _ int64) error {
	b := p.box
	data, err := io.ReadAll(content)
	return errors.Join(err, b.step("upload"), os.WriteFile(path, data, 0o644))
}

func (p provider) ReadFile(_ context.Context, _, path string) (io.ReadCloser, error) {
	b := p.box
	if err := b.step("download"); err != nil {
		return nil, err
	}
	return os.Open(path)
}

func (b *box) Head(context.Context) (Head, error) { return b.head, nil }

func (b *box) Swap(_ context.Context, old, next Head, stored Stored) (bool, error) {
	if err := b.step("swap"); err != nil || b.head != old {
		return false, err
	}
	if b.head = next; stored != (Stored{}) {
		b.stored = stored
	}
	return true, b.step("swapped")
}

func (b *box) Proceed(context.Context) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.requests++
	return nil
}

func (b *box) Attempts(context.Context) (Head, []string, error) { return b.head, nil, nil }
func (b *box) Reserve(context.Context, int, int64) error        { return nil }

func (b *box) job() *Job {
	return &Job{
		Box: guest.Box{Provider: provider{box: b}, ID: b.dir}, Store: b.world, Record: b, Lineage: "lineage",
		Attempt: strings.ToLower(rand.Text()), Stored: b.stored, MaxBytes: b.maxBytes, Urgent: true,
	}
}

func (b *box) tidy(j *Job) {
	b.t.Helper()
	j.Finish(b.t.Context())
	b.must(errors.Join(j.Discard(b.t.Context()), j.Compact(b.t.Context(), 0)))
}

func (b *box) save() Saved {
	b.t.Helper()
	j := b.job()
	saved, err := j.Save(b.t.Context())
	b.must(err)
	b.tidy(j)
	return saved
}

func (b *box) restore() (conflicts []string) {
	b.t.Helper()
	j := b.job()
	restored, err := j.Restore(b.t.Context(), false, false)
	b.must(err)
	b.tidy(j)
	return restored.Conflicts
}

// tree describes everything in home that travels, without the help of the scripts under test.
func (b *box) tree() map[string]string {
	b.t.Helper()
	found, inodes := map[string]string{}, map[uint64]string{}
	b.must(filepath.Walk(b.home(), func(path string, info fs.FileInfo, err error) error {
		name, inHome := strings.CutPrefix(path, b.home()+"/")
		if err != nil || !inHome {
			return err
		}
		found[name] = fmt.Sprint(info.Mode(), " ", info.ModTime().UnixNano())
		var content []byte
		switch inode := info.Sys().(*syscall.Stat_t).Ino; {
		case info.Mode().IsRegular() && inodes[inode] != "":
			content = []byte("a link to " + inodes[inode])
		case info.Mode().IsRegular():
			inodes[inode] = name
			content, err = os.ReadFile(path)
		case info.Mode()&fs.ModeSymlink != 0:
			var target string
			target, err = os.Readlink(path)
			content = []byte(target)
		}
		found[name] += " " + string(content)
		return err
	}))
	return found
}

func (b *box) wantSameAs(other *box) {
	b.t.Helper()
	got, want := b.tree(), other.tree()
	for _, path := range slices.Sorted(maps.Keys(want)) {
		if got[path] != want[path] {
			b.t.Errorf("%q is %.100q, want %.100q", path, got[path], want[path])
		}
		delete(got, path)
	}
	for path := range got {
		b.t.Errorf("%q should not be there", path)
	}
}

func (b *box) want(script, want string) {
	b.t.Helper()
	if got := b.sh(script); got != want {
		b.t.Errorf("%s gives %q, want %q", script, got, want)
	}
}

// wrap puts a script in front of a program. In it, real runs the program.
func (b *box) wrap(program, script string) {
	b.t.Helper()
	text := fmt.Sprintf("#!/bin/bash\nreal() { PATH=%s %s \"$@\"; }\n%s\n", b.path, program, script)
	b.must(os.WriteFile(b.dir+"/tmp/text", []byte(text), 0o644))
	// A file that this process has written may be open in a child that it is starting, and then cannot be run.
	b.sh("install -m 755 ../tmp/text ../bin/" + program + "; rm -f ../tmp/text")
}
