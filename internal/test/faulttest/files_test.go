//go:build slow

package faulttest

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

// keeping is a script that first writes a file into home, with the command's ID for its name and its content.
func keeping(s script, id string) string {
	if !s.keepsFile {
		return s.text
	}
	return fmt.Sprintf("echo %[1]s >~/%[1]s.kept; %s", id, s.text)
}

// keptFile is a file that an exec wrote, and the result which reported a checkpoint from after that.
type keptFile struct{ write, report *command }

// checkpointed gives, by user, the files that must still be there.
func (w *world) checkpointed() (files map[string][]keptFile, written int) {
	byUser := map[string][]*command{}
	for _, c := range w.agent.sent {
		byUser[c.Head().UserID] = append(byUser[c.Head().UserID], c)
	}
	files = map[string][]keptFile{}
	for user, peers := range byUser {
		for _, write := range peers {
			if !write.script.keepsFile || write.answer.Exec == nil || write.answer.Exec.Status != events.StatusExited {
				continue
			}
			written++
			i := slices.IndexFunc(peers, func(p *command) bool { return w.vouches(p, write) })
			if i >= 0 && !w.deletedByUser(write, peers) {
				files[user] = append(files[user], keptFile{write: write, report: peers[i]})
			}
		}
	}
	return files, written
}

// vouches reports whether a command's result tells of a checkpoint that has to hold what an exec wrote.
func (w *world) vouches(c, write *command) bool {
	box, wroteIn := c.answer.Sandbox, write.answer.Sandbox
	if box == nil || c.answeredAt.Before(write.answeredAt) {
		return false
	}
	if own, ok := c.Command.(*events.Checkpoint); ok && c.answer.OK && c.sends[0].After(write.answeredAt) &&
		own.SessionID == write.Command.(*events.Exec).SessionID {
		toldOfLoss := !box.RolledBackTo.IsZero() && !box.RolledBackTo.Equal(wroteIn.RolledBackTo) || box.Identity != wroteIn.Identity && box.LeftBehind != ""
		return !toldOfLoss
	}
	// Another session need not be told of a rollback that took the file before any checkpoint had it.
	rolledBack := slices.ContainsFunc(w.cloud(wroteIn.Provider).Sandboxes(), func(truth standin.Sandbox) bool {
		return truth.ID == wroteIn.ID && truth.RollBacks > 0
	})
	return box.Restored != nil && box.Restored.From == wroteIn.Identity && box.Restored.CheckpointAt.After(write.answeredAt) && !rolledBack
}

// deletedByUser reports whether a terminate, or the removal of a home folder, may have come after the write.
func (w *world) deletedByUser(write *command, peers []*command) bool {
	terminated := slices.ContainsFunc(peers, func(p *command) bool {
		return p.Op() == events.OpTerminate && p.answeredAt.After(write.sends[0])
	})
	return terminated || slices.ContainsFunc(w.history.struck, func(b blow) bool {
		_, id, _ := strings.Cut(b.detail, ": ")
		return b.kind == homeRemoved && b.to.After(write.sends[0]) && slices.Contains(w.agent.users[id], write.Head().UserID)
	})
}

// judgeFiles has each user look for their files, at the provider where they did not write the latest.
func (w *world) judgeFiles() {
	files, written := w.checkpointed()
	var users sync.WaitGroup
	var mu sync.Mutex
	found := map[string]events.Result{}
	for user, own := range files {
		elsewhere := events.MIOSA
		if own[len(own)-1].write.answer.Sandbox.Provider == events.MIOSA {
			elsewhere = events.E2B
		}
		users.Go(func() {
			result := w.readFiles(user, elsewhere, own)
			mu.Lock()
			defer mu.Unlock()
			found[user] = result
		})
	}
	users.Wait()
	sought := 0
	for user, own := range files {
		sought += len(own)
		if result := found[user]; result.Exec == nil || result.Exec.Status != events.StatusExited {
			w.t.Errorf("%s could not look for their files: no acquire worked, or the exec gave %v", user, result.Error)
			continue
		}
		for _, file := range own {
			if strings.Contains(found[user].Exec.Stderr, file.write.id) {
				w.failFile(file, found[user])
			}
		}
	}
	w.t.Logf("%d files were written, of which %d were in a reported checkpoint and not deleted since", written, sought)
	if sought < w.size.minFiles {
		w.t.Errorf("%d checkpointed files prove too little; want %d", sought, w.size.minFiles)
	}
}

// readFiles runs a command that names, on standard error, each file that is missing or has other content.
func (w *world) readFiles(user, provider string, files []keptFile) (result events.Result) {
	e := &errand{world: w, session: session{
		Session: rig.Session{UserID: user, ID: "reader" + strings.TrimPrefix(user, userPrefix)}, provider: provider, steps: []step{{}},
	}}
	var ids []string
	for _, file := range files {
		ids = append(ids, file.write.id)
	}
	check := script{text: fmt.Sprintf(`for id in %s; do [ "$(cat ~/$id.kept)" = $id ] || echo $id >&2; done`, strings.Join(ids, " "))}
	// What the last faults left behind can still fail a command, as a crashed agent does.
	for began := time.Now(); !result.OK && (result.ID == "" || time.Since(began) < time.Minute) && e.acquire(nil); {
		result = e.do(e.Exec(""), check, never)
	}
	e.do(e.Release(), script{}, never)
	return result
}
