package transfer

import (
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
)

// awkwardTree has the shapes of node_modules, a Python environment and Go's module cache, and the worst of names.
const awkwardTree = `
mkdir -p store app/node_modules/{a,b,.bin} venv/{bin,lib} go/pkg/mod/m@v1/sub empty/folder 'with space' private
echo 'module.exports = 1' >store/x; ln store/x app/node_modules/a/index.js; ln store/x app/node_modules/b/index.js
ln -s ../a/index.js app/node_modules/.bin/a
ln -s /usr/bin/python3 venv/bin/python; ln -s lib venv/lib64; ln -s nowhere dangling; ln -s '//odd//target/' slashes
echo 'package m' >go/pkg/mod/m@v1/sub/m.go; ln -s ../../.. go/pkg/mod/m@v1/sub/up; chmod -R a-w go/pkg/mod/m@v1
mkfifo pipe; : >zero; head -c 300000 /dev/urandom >random; truncate -s 1M sparse
printf '#!/bin/sh' >run; chmod 4750 run; chmod 700 private; touch -d '1969-07-20 20:17:40.5' old
for name in $'caf\xe9' $'new\nline' $'tab\t' -rf --help 'back\slash\n' '*' '$(id)' 'ж' ' ' "$(printf %0255d 1)"; do echo "$name" >"./$name"; done
mkdir $'\xff\xfe'; ln -s $'\xff' $'\xff\xfe/\xfd'; ln $'caf\xe9' $'\xff\xfe/hard'
deep=$(printf 'long-folder-name/%.0s' {1..30}); mkdir -p "$deep"; echo deep >"$deep/file"
`

func TestAwkwardTreesTravelThereAndBack(t *testing.T) {
	w := newWorld(t)
	a, b := w.newBornBox("true"), w.newBornBox("true")
	a.sh(awkwardTree)
	a.save()
	b.restore()
	b.wantSameAs(a)
	if b.save().Changed {
		t.Error("what was restored was taken for a change")
	}

	// Some of the first pack is still needed after this, under folders that are read-only in both sandboxes.
	b.sh(`chmod u+w go/pkg/mod/m@v1/sub; rm -f go/pkg/mod/m@v1/sub/m.go; echo new >go/pkg/mod/m@v1/sub/n.go; chmod a-w go/pkg/mod/m@v1/sub
		echo more >>store/x; ln store/x third; rm -r empty venv/lib64 zero pipe ./-rf $'new\nline'; mkdir venv/lib64 zero; echo in >zero/file
		rm -r 'with space'; echo file >'with space'; chmod 600 run; mv random moved; echo again >>$'caf\xe9'`)
	b.save()
	if conflicts := a.restore(); conflicts != nil {
		t.Errorf("conflicts: %q", conflicts)
	}
	a.wantSameAs(b)
	c := w.newBornBox("true")
	c.restore()
	c.wantSameAs(b)
	a.want("ls -A ../tmp", "")
}

func TestSeveralPacksAreMadeAndOneThatFailsStoresNothing(t *testing.T) {
	w := newWorld(t)
	a, b := w.newBox(), w.newBox()
	a.sh("for f in a b c; do echo $f >$f; done; truncate -s 33M a")
	a.wrap("tar", `real "$@"; [[ $* != *names.000000 ]] || exit 2`)
	if _, err := a.job().Save(t.Context()); err == nil || len(w.objects) != 0 {
		t.Errorf("got %v and %d objects", err, len(w.objects))
	}
	a.sh("rm ../bin/tar")
	if a.save(); len(w.objects) != 3 {
		t.Errorf("the store has %d objects, want a manifest and two packs", len(w.objects))
	}
	b.restore()
	b.wantSameAs(a)
}

func TestSandboxesNeedNotShareACompressor(t *testing.T) {
	w := newWorld(t)
	a, b := w.newBornBox("true"), w.newBox()
	b.sh("for tool in /usr/bin/* /bin/*; do [[ $tool == */zstd ]] || echo $tool; done | xargs cp -sn -t ../bin || true")
	b.path = "/nowhere"
	a.sh("echo one >a")
	a.save()
	b.restore()
	b.sh("echo two >b")
	j := b.job()
	_, err := j.Save(t.Context())
	w.must(err)
	if j.codec != codecGzip {
		t.Errorf("a sandbox without zstd used %s", j.codec)
	}
	a.restore()
	a.wantSameAs(b)
}

func TestOnlyWhatDiffersFromTheTemplateTravels(t *testing.T) {
	w := newWorld(t)
	a := w.newBornBox("for f in untouched edited deleted; do echo old >$f; done")
	a.sh("echo mine >edited; rm deleted; mkdir .cache; echo x | tee .cache/x .sandmeter-{notes,{,upload-}$(printf %026d 0 | tr 0 a)}")
	a.save()
	b := w.newBornBox("for f in untouched edited deleted; do echo new >$f; done")
	b.restore()
	b.want("grep -r . | LC_ALL=C sort", ".sandmeter-notes:x\nedited:mine\nuntouched:new")
}

func TestUnchangedHomeCostsOneRequestAndAStealthyEditIsSeen(t *testing.T) {
	w := newWorld(t)
	a := w.newBox()
	a.sh("echo one >f; touch -d 2001-01-01 f")
	a.save()
	w.fail = func(step string) error {
		if step != "exec" {
			t.Errorf("an unchanged home made a %s", step)
		}
		return nil
	}
	if a.requests = 0; a.save().Changed || a.requests != 1 {
		t.Errorf("an unchanged home took %d requests", a.requests)
	}
	w.fail = nil
	a.sh("echo two >f; touch -d 2001-01-01 f")
	if !a.save().Changed {
		t.Error("an edit that kept the size and the time was missed")
	}
}

func TestIgnoredAndUnreadableFilesAreNeitherStoredNorDeleted(t *testing.T) {
	w := newWorld(t)
	a, b := w.newBox(), w.newBox()
	a.sh("mkdir later locked; touch later/f locked/f secret")
	a.save()
	b.restore()
	a.sh(`printf '%s\r\n' '# comment' '*.log' '!keep.log' 'build/' '/top' 'src/**/gen-[0-9]?' '~/later' 'a+b/(c)' >.sandmeterignore
		mkdir -p build src/{build,x/y} a+b; touch {.,src}/{x.log,keep.log,top} build/f src/build/f src/x/build src/x/y/gen-{1a,a1} src/gen-22 'a+b/(c)' later/new
		chmod 0 locked secret; for _ in {1..17}; do mkdir "$(printf %0250d 1)"; cd 0*; done; touch too-deep`)
	if n := a.save().Unreadable; n != 3 {
		t.Errorf("%d paths are said to be unreadable, want a folder, a file and a long path", n)
	}
	b.restore()
	b.want("find . -type f | LC_ALL=C sort | xargs", "./.sandmeterignore ./keep.log ./later/f ./locked/f ./secret ./src/keep.log ./src/top ./src/x/build ./src/x/y/gen-a1")
}

func TestUnreadablePathsAreCountedUnlessIgnoredOrTheTemplates(t *testing.T) {
	a := newWorld(t).newBornBox("mkdir -m 0 lost+found; install -m 0 /dev/null key")
	for _, step := range []struct {
		script string
		want   int64
	}{{"true", 0}, {"touch -d 2001-01-01 key", 1}, {"echo key >.sandmeterignore", 0}} {
		a.sh(step.script)
		if n := a.save().Unreadable; n != step.want {
			t.Errorf("after %s, %d paths are said to be unreadable, want %d", step.script, n, step.want)
		}
	}
}

func TestRestoreSetsAsideWhatNoCheckpointHas(t *testing.T) {
	w := newWorld(t)
	a, b := w.newBox(), w.newBox()
	a.sh("echo first >raced; mkdir folder")
	a.save()
	b.restore()
	a.sh("echo theirs >raced; echo theirs >ignored; rmdir folder; echo theirs >folder")
	a.save()
	b.sh("echo ignored >.sandmeterignore; echo mine >ignored; touch -r folder ../tmp/time; echo mine >folder/ignored; touch -r ../tmp/time folder")
	var once atomic.Bool
	w.fail = func(step string) error {
		if step == "upload" && !once.Swap(true) {
			b.sh("echo mine >raced")
		}
		return nil
	}
	if conflicts := b.restore(); len(conflicts) != 3 {
		t.Errorf("conflicts: %q", conflicts)
	}
	b.want("cat raced ignored folder raced.conflict-* ignored.conflict-* folder.conflict-*/ignored | xargs", "theirs theirs theirs mine mine mine")
}

func TestFilesThatChangeWhileTheyAreReadFailNothing(t *testing.T) {
	w := newWorld(t)
	a, b := w.newBox(), w.newBox()
	a.sh("for f in grows vanishes turns stays; do echo one >$f; done; head -c 4000000 /dev/zero >shrinks")
	// The second head waits until tar is in the middle of the large file.
	a.wrap("tar", `[[ -e vanishes ]] || { real "$@"; exit; }; echo two >>grows; rm vanishes turns; mkdir turns; real "$@" | { head -c 200000; : >shrinks; cat; }; exit "${PIPESTATUS[0]}"`)
	a.save()
	a.save()
	b.restore()
	b.wantSameAs(a)
}

var errCrash = errors.New("the consumer crashed")

// crashAt fails the nth step and all after it, and reports whether that step came.
func (w *world) crashAt(n int32) (came func() bool) {
	var steps atomic.Int32
	w.fail = func(string) error {
		if steps.Add(1) >= n {
			return errCrash
		}
		return nil
	}
	return func() bool {
		w.fail = nil
		return steps.Load() >= n
	}
}

func TestCrashAtAnyStepLeavesAWholeCheckpointAndNoConflict(t *testing.T) {
	w := newWorld(t)
	a, b := w.newBox(), w.newBox()
	a.sh("echo 0 | tee f >g")
	a.save()
	for n := int32(1); ; n++ {
		a.sh(fmt.Sprintf("echo %d | tee f >g", n))
		came, j := w.crashAt(n), a.job()
		_, _ = j.Save(t.Context())
		j.Finish(t.Context())
		crashed := came()
		if conflicts := b.restore(); conflicts != nil {
			t.Fatalf("after a crash at step %d, a sandbox conflicts with itself: %q", n, conflicts)
		}
		b.want("cmp f g; ls | xargs", "f g")
		if !crashed {
			break
		}
	}
	b.wantSameAs(a)
	w.must(a.job().Sweep(t.Context()))
	if len(w.objects) != 3 {
		t.Errorf("a sweep left %d objects, want two manifests and a pack", len(w.objects))
	}
}

func TestRestoreThatIsCutShortIsFinishedAndNeverStored(t *testing.T) {
	w := newWorld(t)
	a, b := w.newBox(), w.newBox()
	a.sh("echo old | tee f >g")
	a.save()
	b.restore()
	a.sh("echo new | tee f >g")
	a.save()
	b.wrap("tar", `rm ../bin/tar; echo ne >f; kill -9 $$`)
	if _, err := b.job().Restore(t.Context(), false, false); !errors.Is(err, ErrHalfRestored) {
		t.Fatalf("got %v, want ErrHalfRestored", err)
	}
	if b.save().Changed {
		t.Error("half of a restore was stored as the user's work")
	}
	w.fail = func(step string) error { return map[string]error{"get": errCrash}[step] }
	if _, err := b.job().Restore(t.Context(), false, true); !errors.Is(err, ErrHalfRestored) {
		t.Fatalf("with the store away: got %v, want ErrHalfRestored", err)
	}
	w.fail = nil
	if conflicts := b.restore(); conflicts != nil {
		t.Errorf("conflicts: %q", conflicts)
	}
	b.wantSameAs(a)
}

func TestDamageIsFoundBeforeHomeIsTouched(t *testing.T) {
	w := newWorld(t)
	a, b := w.newBox(), w.newBox()
	a.sh("mkdir d; head -c 200000 /dev/urandom >d/f")
	a.save()
	try := func(where string) {
		if _, err := b.job().Restore(t.Context(), false, false); err == nil || errors.Is(err, ErrHalfRestored) {
			t.Errorf("damage %s gives %v", where, err)
		}
		b.want("ls", "")
	}
	b.wrap("sha256sum", `(($#)) && rm -f files-000001 && echo other >files-000001; real "$@"`)
	try("on the way")
	b.sh("rm ../bin/sha256sum")
	for name, data := range w.objects {
		if strings.Contains(name, "pack") {
			data[len(data)/2]++
		}
	}
	try("in the store")
}

func TestDiskThatWentBackInTimeGetsItsNewerFiles(t *testing.T) {
	w := newWorld(t)
	a := w.newBox()
	a.sh("echo old | tee f deleted >same")
	a.save()
	a.sh("mkdir ../snapshot; cp -a ../home ../spool ../snapshot; echo new | tee f >added; rm deleted")
	a.save()
	a.sh("cd ..; rm -r home spool; cp -a snapshot/* .")
	if a.save().Changed {
		t.Error("a copy of the disk was taken for edits")
	}
	a.restore()
	a.want("grep -r . | sort | xargs", "added:new f:new same:old")
}

func TestSandboxThatLostItsBaseOnlyAdds(t *testing.T) {
	w := newWorld(t)
	a := w.newBox()
	a.sh("echo one | tee same edited >deleted")
	a.save()
	a.sh("rm -r ../spool deleted; echo two >edited")
	if conflicts := a.restore(); len(conflicts) != 1 {
		t.Errorf("conflicts: %q", conflicts)
	}
	a.want("grep -r . | LC_ALL=C sort | xargs", "deleted:one edited.conflict-1:one edited:two same:one")
}

func TestRepositoryChangedOnBothSidesIsKeptWholeTwice(t *testing.T) {
	w := newWorld(t)
	a, b := w.newBox(), w.newBox()
	a.sh("mkdir -p r/.git/objects; echo base | tee r/.git/{HEAD,config,objects/0} >/dev/null")
	a.save()
	b.restore()
	a.sh("echo a | tee r/.git/{HEAD,objects/a}")
	b.sh("echo b | tee r/.git/{config,objects/b}")
	b.save()
	conflicts := a.restore()
	if len(conflicts) != 1 {
		t.Fatalf("conflicts: %q", conflicts)
	}
	const show = "; grep -r . | LC_ALL=C sort | xargs"
	a.want("cd r/.git"+show, "HEAD:a config:base objects/0:base objects/a:a")
	a.want("cd "+conflicts[0]+show, "HEAD:base config:b objects/0:base objects/b:b")
	b.restore()
	b.wantSameAs(a)
}

func TestTwoSandboxesCheckpointAtOnce(t *testing.T) {
	w := newWorld(t)
	a, b := w.newBox(), w.newBox()
	a.sh("echo a >a")
	b.sh("echo b >b")
	var once atomic.Bool
	w.fail = func(step string) error {
		if step == "swap" && !once.Swap(true) {
			b.save()
		}
		return nil
	}
	a.save()
	a.restore()
	a.want("cat a b | xargs", "a b")
}

func TestTooLargeAWorkspaceStoresNothingUntilItShrinks(t *testing.T) {
	w := newWorld(t)
	w.maxBytes = 1000
	a := w.newBox()
	for _, grow := range []string{"head -c 1001 /dev/zero >big", "head -c 600 /dev/zero >more"} {
		before := len(w.objects)
		a.sh(grow)
		if _, err := a.job().Save(t.Context()); !errors.Is(err, ErrTooLarge) || len(w.objects) != before {
			t.Errorf("after %s: got %v and %d more objects", grow, err, len(w.objects)-before)
		}
		a.sh("rm -f more; head -c 600 /dev/zero >big")
		a.save()
	}
}

func TestPacksAreMergedAndWhatNothingNeedsIsRemoved(t *testing.T) {
	w := newWorld(t)
	a, b := w.newBox(), w.newBox()
	a.sh("head -c 1000000 /dev/urandom >big; echo kept >kept")
	a.save()
	a.sh("rm big")
	a.save()
	if n := w.storedBytes(); n > 10_000 {
		t.Errorf("the store still has %d bytes after the large file was deleted", n)
	}
	for i := range maxSmallPacks {
		a.sh(fmt.Sprintf("echo %d >f%[1]d", i))
		a.save()
	}
	if len(w.objects) > 4 {
		t.Errorf("%d small checkpoints left %d objects", maxSmallPacks, len(w.objects))
	}
	b.restore()
	b.wantSameAs(a)
	w.must(Erase(t.Context(), w, "lineage"))
	if len(w.objects) != 0 {
		t.Errorf("%d objects were not erased", len(w.objects))
	}
}

func TestForgedListingsAndPacksAreRefused(t *testing.T) {
	for name, c := range map[string]struct{ program, script string }{
		"a path outside home":      {"find", `real "$@"; printf '0 0 l 0 0 1.0 0 ./../x//y\0'`},
		"a listing that broke off": {"find", `echo 'find: Too many open files' >&2; exit 1`},
		"a pack without end":       {"tar", `head -c 50000000 /dev/zero`},
		"more after a pack's end":  {"tar", `real "$@"; real "$@"`},
		"no archive":               {"tar", `yes | head -c 5000`},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			w.maxBytes = 1 << 20
			a := w.newBox()
			a.sh("echo x >f")
			a.wrap(c.program, c.script)
			j := a.job()
			_, err := j.Save(t.Context())
			if w.must(j.Discard(t.Context())); err == nil || w.head.Rev != 0 || len(w.objects) != 0 {
				t.Errorf("got %v, checkpoint %d and %d objects", err, w.head.Rev, len(w.objects))
			}
		})
	}
}
