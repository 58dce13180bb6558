package transfer

import (
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sandmeter/sandmeter/internal/consumer/workspace/manifest"
)

func TestRestoreLeavesAloneWhatALinkLeadsTo(t *testing.T) {
	w := newWorld(t)
	a, b := w.newBox(), w.newBox()
	a.sh("mkdir -p lib/sub moved; echo one | tee lib/f lib/sub/g >moved/h; ln -s lib copy")
	a.save()
	b.restore()
	a.sh("rm copy; cp -r lib copy; rm moved/h")
	b.sh("mv moved here; ln -s here moved")
	a.save()
	for _, conflict := range b.restore() {
		if conflict != "moved.conflict-3" {
			t.Errorf("%s was set aside", conflict)
		}
	}
	b.want("find . -type f | LC_ALL=C sort | xargs", "./copy/f ./copy/sub/g ./here/h ./lib/f ./lib/sub/g")
	if b.save().Changed {
		t.Error("what was restored was taken for a change")
	}
}

func TestTemplatesLinkOrFileGivesWayToAFolderWithTheUsersEdit(t *testing.T) {
	w := newWorld(t)
	a := w.newBornBox("mkdir link file; echo old | tee link/f >file/f")
	b := w.newBornBox("mkdir ../outside; echo theirs >../outside/f; ln -s ../outside link; touch file")
	a.sh("echo mine | tee link/f >file/f")
	a.save()
	if conflicts := b.restore(); conflicts != nil {
		t.Errorf("conflicts: %q", conflicts)
	}
	b.want("cat link/f file/f ../outside/* | xargs", "mine mine theirs")
}

func TestFileThatWasAwayWhileOthersWerePackedIsStoredNextTime(t *testing.T) {
	w := newWorld(t)
	a, b := w.newBox(), w.newBox()
	a.sh("mkdir d; echo old | tee d/edited >d/deleted")
	a.save()
	a.sh("echo new | tee d/edited d/deleted d/added $'d/new\\nline' >other")
	// Moving a folder changes nothing about the files in it.
	a.wrap("tar", `[[ -e d/deleted ]] || { real "$@"; exit; }; mv d ../d; real "$@"; mv ../d d; rm d/deleted`)
	a.save()
	a.save()
	b.restore()
	b.wantSameAs(a)
}

func TestRestoreThatStartsOverUsesNothingOfItsFirstTry(t *testing.T) {
	w := newWorld(t)
	a, b := w.newBox(), w.newBox()
	a.sh("head -c 400000 /dev/urandom >big")
	a.save()
	a.sh("echo old >small")
	a.save()
	// The manifests and the large pack are read. Then a checkpoint replaces both packs.
	var gets atomic.Int32
	w.fail = func(step string) error {
		if step == "get" && gets.Add(1) == 4 {
			a.sh("rm big; echo new >small")
			a.save()
		}
		return nil
	}
	b.restore()
	b.wantSameAs(a)
}

func TestConflictsAreNamedThoughTheFirstRestoreNeverReported(t *testing.T) {
	w := newWorld(t)
	a, b := w.newBox(), w.newBox()
	a.sh("echo a | tee both >ignored")
	b.sh("echo b | tee both >ignored; echo ignored >.sandmeterignore")
	a.save()
	unheard := b.restore()
	b.save()
	again, err := b.job().Restore(t.Context(), false, true)
	if w.must(err); len(unheard) != 2 || !again.Wrote || !slices.Equal(again.Conflicts, unheard) {
		t.Errorf("the first restore set %q aside, and the second says %+v", unheard, again)
	}
	a.sh("touch more")
	a.save()
	if conflicts := b.restore(); conflicts != nil {
		t.Errorf("conflicts that were heard are named again: %q", conflicts)
	}
}

func TestNewSandboxIsToldOfConflictsUntilARestoreHasDeliveredThem(t *testing.T) {
	w := newWorld(t)
	for _, content := range []string{"a", "b"} {
		rival := w.newBox()
		rival.sh("echo " + content + " >f")
		rival.save()
	}
	// This settles the conflict in the checkpoint, and then fails.
	w.fail = func(step string) error { return map[string]error{"swapped": errCrash}[step] }
	if _, err := w.newBox().job().Restore(t.Context(), false, false); !errors.Is(err, errCrash) {
		t.Fatalf("got %v, want the crash", err)
	}
	w.fail = nil
	for delivered, want := range map[uint32]int{1: 1, w.head.Rev: 0} {
		j := w.newBox().job()
		j.Delivered = delivered
		r, err := j.Restore(t.Context(), false, false)
		if w.must(err); len(r.Conflicts) != want {
			t.Errorf("with checkpoint %d delivered, conflicts are %q", delivered, r.Conflicts)
		}
	}
}

func TestLongNamesCannotGrowAManifestWithoutEnd(t *testing.T) {
	const length = 2048
	link := &manifest.Entry{Path: strings.Repeat("p", length/2), Target: strings.Repeat("t", length/2), Kind: manifest.Symlink}
	deleted := &manifest.Entry{Path: strings.Repeat("d", length), Kind: manifest.Deleted, Rev: 1}
	for over := range 2 {
		m := &manifest.Manifest{Rev: 1}
		for range manifest.MaxNameBytes/length + over {
			m.Entries = append(m.Entries, link, deleted)
		}
		if err := new(Job).checkManifest(m); errors.Is(err, ErrTooLarge) != (over == 1) {
			t.Errorf("%d links over the limit give %v", over, err)
		}
		if dropped := m.Forget(0) != m; dropped != (over == 1) {
			t.Errorf("%d deletions over the limit: dropped is %t", over, dropped)
		}
	}
}

func TestRestoreWaitsForNoCommandAndWritesUnderNone(t *testing.T) {
	w := newWorld(t)
	a, b := w.newBox(), w.newBox()
	a.sh("echo new >f")
	a.save()
	command := b.command(t.Context(), "echo started; read -r _")
	command.Env = append(command.Env, "SANDMETER_TAG=another")
	input, err := command.StdinPipe()
	w.must(err)
	output, err := command.StdoutPipe()
	w.must(errors.Join(err, command.Start()))
	_, err = output.Read(make([]byte, 1))
	w.must(err)
	if _, err := b.job().Restore(t.Context(), true, false); !errors.Is(err, ErrBusy) {
		t.Errorf("got %v, want ErrBusy", err)
	}
	b.want("ls", "")
	_, err = input.Write([]byte("\n"))
	w.must(errors.Join(err, command.Wait()))
	_, err = b.job().Restore(t.Context(), true, false)
	w.must(err)
	b.wantSameAs(a)
}
