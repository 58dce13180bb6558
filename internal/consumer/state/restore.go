package state

import (
	"cmp"
	"slices"

	"github.com/sandmeter/sandmeter/internal/events"
)

// maxConflictBytes bounds the paths that a binding lists, since every session's are in the record.
const maxConflictBytes = 32 << 10

// Restored says which checkpoint a sandbox's files came from. It is not changed once it is in a binding.
type Restored struct {
	From      Ref      `json:"from"`
	At        Time     `json:"at"`
	Complete  bool     `json:"complete,omitempty"`
	Conflicts []string `json:"conflicts,omitempty"`
}

func (r *Restored) describe() *events.Restored {
	if r == nil {
		return nil
	}
	return &events.Restored{From: r.From.String(), CheckpointAt: r.At.UTC(), Complete: r.Complete, Conflicts: r.Conflicts}
}

// Sources lists the sandboxes that a session comes from, if it is given next: those that may have files which no checkpoint has.
func (rec Change) Sources(s *Session, next Ref) (boxes []*Sandbox) {
	refs := []Ref{rec.LastWorked(s.Workspace)}
	if s.Binding.Ref == next && rec.Held(s) != nil {
		refs = nil
	} else {
		refs = append(refs, rec.leftBehind(s, next))
	}
	for _, box := range rec.Sandboxes {
		if (slices.Contains(refs, box.Ref) || rec.Replacing(box)) && box.Ref != next && !box.Dead() && rec.unsaved(box) {
			boxes = append(boxes, box)
		}
	}
	return boxes
}

// Replacing reports whether an acquire that asked for a fresh sandbox is about to leave this one for good.
func (r *Record) Replacing(box *Sandbox) bool {
	w := r.Workspaces[box.Workspace]
	return w != nil && slices.Contains(w.Replaced, box.Ref)
}

// unsaved is false for a sandbox that was paused right after a checkpoint, even if something was running in it.
func (rec Change) unsaved(box *Sandbox) bool {
	own := rec.copyIn(box)
	return !box.Fresh && !own.Settled && (box.Awake() || own.Saved < max(box.IdleFrom, 1))
}

// Behind reports whether a sandbox is known to lack something of its workspace's checkpoint.
func (r *Record) Behind(box *Sandbox) bool {
	c := r.CheckpointsOf(box.Workspace)
	return c != nil && (c.CopyIn(box.Ref).Through < c.Head.Rev || c.CopyIn(box.Ref).Restoring)
}

// Restoring reports whether commands have to wait for a restore to finish.
func (rec Change) Restoring(box *Sandbox) bool {
	return rec.Policy.Checkpoints && rec.copyIn(box).Restoring
}

// HeldByAnother reports whether a session other than s may have a command running in a sandbox.
// Only the sandbox knows: the record hears late of a command, and not at all of a short one.
func (r *Record) HeldByAnother(box *Sandbox, s *Session) bool {
	return slices.ContainsFunc(r.Sessions, func(other *Session) bool { return other != s && r.Held(other) == box })
}

// BeginRestore marks the sandbox of an attempt, and gives what the session will be told if that succeeds.
func (rec Change) BeginRestore(a Attempt, s *Session) Restored {
	c := rec.Own(a)
	own := c.find(a.Ref)
	own.Restoring = true
	source := rec.leftBehind(s, a.Ref)
	from := c.CopyIn(source)
	if from.Saved == 0 {
		// If it has had all that the others wrote, this sandbox has gone back in time, and gets its own files again.
		if from = c.CopyIn(c.latestWriter(a.Ref)); from.Wrote <= own.Through {
			from = *own
		}
	}
	return Restored{From: from.Ref, At: from.Saved, Complete: from.Settled && (source == Ref{} || source == from.Ref)}
}

// EndRestore lets commands into the sandbox again. through is as in [Copy], and done is
// nil if no file changed. failure is why the sandbox still lacks some.
func (rec Change) EndRestore(a Attempt, through uint32, done *Restored, failure string) {
	own := rec.Own(a).find(a.Ref)
	if own == nil || !own.Restoring {
		return
	}
	own.Restoring, own.Through, own.Error = false, through, cmp.Or(failure, own.Error)
	if done == nil {
		return
	}
	told, room := *done, maxConflictBytes
	if own.Untold != nil {
		told.Conflicts = slices.Concat(own.Untold.Conflicts, told.Conflicts)
	}
	for i, path := range told.Conflicts {
		if room -= len(path); room < 0 {
			told.Conflicts = told.Conflicts[:i]
			break
		}
	}
	own.Untold = &told
}

// latestWriter is the sandbox, other than one, that made the latest checkpoint.
func (c *Checkpoints) latestWriter(except Ref) Ref {
	var latest Copy
	for _, own := range c.Copies {
		if own.Ref != except && own.Wrote > latest.Wrote {
			latest = *own
		}
	}
	return latest.Ref
}

// asOfNow leaves a restore complete only if box still lacks nothing. The acquire that made it may have failed long ago.
func (rec Change) asOfNow(r Restored, box *Sandbox, leftBehind Ref) *Restored {
	mayDiffer := func(ref Ref) bool {
		return ref != Ref{} && ref != box.Ref && !rec.CheckpointsOf(box.Workspace).CopyIn(ref).Settled
	}
	r.Complete = r.Complete && !rec.Behind(box) && !slices.ContainsFunc([]Ref{r.From, leftBehind, rec.LastWorked(box.Workspace)}, mayDiffer)
	return &r
}

// tellOfFiles completes a binding with what the session has of its workspace's files, and what it lacks.
func (rec Change) tellOfFiles(s *Session, box *Sandbox, b *Binding) {
	b.Restored = nil
	if s.Binding.Ref == box.Ref && rec.Held(s) != nil {
		b.Restored = s.Binding.Restored
	}
	c := rec.CheckpointsOf(box.Workspace)
	own, source := c.find(box.Ref), c.CopyIn(b.LeftBehind)
	if own == nil {
		return
	}
	switch {
	case own.Untold != nil:
		b.LeftBehind = cmp.Or(b.LeftBehind, own.Untold.From)
		b.Restored = rec.asOfNow(*own.Untold, box, b.LeftBehind)
	case own.Through < c.Head.Rev:
		b.LeftBehind = cmp.Or(b.LeftBehind, c.latestWriter(box.Ref))
		if b.Restored != nil && b.Restored.Complete {
			b.Restored = nil
		}
	case b.Restored == nil && source.Saved != 0 && (c.Head.Rev > 0 || source.Settled):
		// Another session's acquire brought the files, or the sandbox that is left behind changed none.
		b.Restored = rec.asOfNow(Restored{From: source.Ref, At: source.Saved, Complete: true}, box, b.LeftBehind)
	}
	if b.LeftBehind == box.Ref || (b.Restored != nil && b.Restored.Complete) {
		b.LeftBehind = Ref{}
	}
	own.Untold, own.Settled = nil, false
}
