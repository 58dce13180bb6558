package state

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// pauseWait is the longest that a pause waits for the checkpoint before it.
const pauseWait = time.Minute

// missingLimit is how long the store must lack the latest checkpoint before that is given up. It allows for a wrong setting that is put right.
const missingLimit = 10 * time.Minute

// Checkpoints is where a workspace's files are kept outside its sandboxes, and how each sandbox stands with that.
type Checkpoints struct {
	// Lineage is the folder in the store. After a terminate, the same workspace gets another.
	Lineage string `json:"lineage"`
	Head    Head   `json:"head,omitzero"`
	// Former has the lineages that were given up. What is left of them stays until a terminate.
	Former []string `json:"former,omitempty"`
	// Littered counts the attempts that may have left objects which nothing needs, since the last sweep.
	Littered int     `json:"littered,omitempty"`
	Copies   []*Copy `json:"copies,omitempty"`
}

// Head names the latest checkpoint's manifest. Rev counts checkpoints, and is zero before the first.
type Head struct {
	Rev   uint32 `json:"rev"`
	Base  string `json:"base"`
	Delta string `json:"delta,omitempty"`
	Files int    `json:"files"`
	Bytes int64  `json:"bytes"`
}

// Copy is one sandbox's copy of the files.
type Copy struct {
	Ref
	// Attempt has the sandbox's claim for Checkpoint. Only that attempt may change the head.
	Attempt string `json:"attempt,omitempty"`
	// Stored is repeated to the sandbox, which may not have heard that its last listing is in a checkpoint.
	Stored StoredListing `json:"stored,omitzero"`
	// Swapped is the manifest that it last made the head, by which a swap whose answer was lost is recognised.
	Swapped string `json:"swapped,omitempty"`
	// Through is the latest checkpoint of which it has everything, and Wrote the latest that it made.
	Through uint32 `json:"through,omitempty"`
	Wrote   uint32 `json:"wrote,omitempty"`

	// Tried is when the latest attempt that ended had begun, and Saved the same for one that succeeded.
	Tried Time `json:"tried,omitempty"`
	Saved Time `json:"saved,omitempty"`
	// Unreadable counts the paths that the checkpoint at Saved had to leave out.
	Unreadable int64 `json:"unreadable,omitempty"`
	// Settled means that the checkpoint has all its files: at Saved none was unreadable and nothing was running, and no session has held it since.
	Settled  bool   `json:"settled,omitempty"`
	Failures int    `json:"failures,omitempty"`
	Error    string `json:"error,omitempty"`
	// MissingSince is from when every attempt has been told that the store lacks the latest checkpoint.
	MissingSince Time `json:"missing_since,omitempty"`

	// Restoring means that its home may hold a part of a restore, so no command starts there.
	Restoring bool `json:"restoring,omitempty"`
	// Untold is a restore that no session has been told of.
	Untold *Restored `json:"untold,omitempty"`
}

// StoredListing names a listing in a sandbox, and the checkpoints that go with it.
type StoredListing struct {
	Attempt string `json:"attempt"`
	Seen    string `json:"seen"`
}

// CheckpointsOf gives a workspace's checkpoints, or nil if none was ever attempted.
func (r *Record) CheckpointsOf(name WorkspaceName) *Checkpoints {
	if w := r.Workspaces[name]; w != nil {
		return w.Checkpoints
	}
	return nil
}

// CopyIn gives how a sandbox stands, to read. c may be nil.
func (c *Checkpoints) CopyIn(ref Ref) Copy {
	if own := c.find(ref); own != nil {
		return *own
	}
	return Copy{}
}

func (c *Checkpoints) find(ref Ref) *Copy {
	if c == nil {
		return nil
	}
	return find(c.Copies, func(own *Copy) bool { return own.Ref == ref })
}

func (r *Record) copyIn(box *Sandbox) Copy { return r.CheckpointsOf(box.Workspace).CopyIn(box.Ref) }

// CheckpointError says why the checkpoints of a session's sandbox are failing or leave files out, or gives "".
func (rec Change) CheckpointError(b Binding) string {
	if !rec.Policy.Checkpoints {
		return ""
	}
	own := rec.CheckpointsOf(b.Workspace).CopyIn(b.Ref)
	if own.Error != "" || own.Unreadable == 0 {
		return own.Error
	}
	return fmt.Sprintf("all is stored but %d of the paths in home, which the ordinary account cannot read (see `find ~ ! -readable`) "+
		"or which take 4,000 bytes or more; change their owner or mode, or list them in ~/.sandmeterignore", own.Unreadable)
}

// FailingCheckpoints counts the running sandboxes whose latest checkpoint or restore failed.
func (r *Record) FailingCheckpoints() (n int) {
	for _, box := range r.Sandboxes {
		if box.State == providers.Running && r.copyIn(box).Error != "" {
			n++
		}
	}
	return n
}

// OldestCheckpoint is the longest that one of the user's sandboxes has been running since it was checkpointed.
func (rec Change) OldestCheckpoint() (age time.Duration) {
	for _, box := range rec.Sandboxes {
		if rec.Policy.Checkpoints && rec.MayTouch(box) && !box.Fresh {
			age = max(age, rec.Now.Sub(max(rec.copyIn(box).Saved, box.Run.From)))
		}
	}
	return age
}

// MayTouch reports whether a request may be sent into a sandbox for its files. One would wake a sandbox that is paused.
func (rec Change) MayTouch(box *Sandbox) bool {
	return box != nil && box.Running(rec.Now) && !box.Dead() && box.Role != Stray && !rec.pausing(box)
}

// checkpointAt is when a sandbox's next checkpoint is due, or 0. Nothing tells us of a change to a file,
// so a running sandbox is asked every interval, when its last session leaves, and before its pause.
func (rec Change) checkpointAt(box *Sandbox) Time {
	// A pause that failed may have happened, and a sandbox that is due for a check may not be running either.
	inDoubt := box.StopAsked != 0 || (box.CheckAt != 0 && box.Waits[Check].Untried())
	firstKill := len(box.Stops) > 0 && box.Waits[Kill].Untried()
	if !rec.Policy.Checkpoints || box.State != providers.Running || box.Dead() || box.Fresh || box.Role == Stray || inDoubt || firstKill {
		return 0
	}
	own, idle := rec.copyIn(box), rec.idleAt(box)
	at := own.Tried.Add(rec.Policy.CheckpointInterval)
	switch {
	case own.Failures > 0:
		at = own.Tried // its Wait says how much later
	case idle != meter.Forever && own.Tried < box.IdleFrom:
		at = box.IdleFrom
	case own.Tried < idle:
		at = min(at, idle)
	}
	// An acquire that is under way goes first.
	return max(at, box.WantedUntil)
}

// pauseAfterCheckpoint puts a pause that is due at idle off, until a checkpoint begun since then is stored or has failed twice.
func (rec Change) pauseAfterCheckpoint(box *Sandbox, idle Time) Time {
	own := rec.copyIn(box)
	done := own.Failures > 1 || (own.Tried >= idle && own.Failures == 0 && own.Attempt == "")
	if !rec.Policy.Checkpoints || idle == meter.Forever || rec.Spending.Reached || box.StopAsked != 0 || box.State != providers.Running || done {
		return idle
	}
	return idle.Add(pauseWait)
}

// beginAttempt goes with taking a sandbox's claim for Checkpoint.
func (rec Change) beginAttempt(box *Sandbox) {
	w := rec.EditWorkspace(box.Workspace)
	if w.Checkpoints == nil {
		w.Checkpoints = &Checkpoints{Lineage: rec.uniqueName(box)}
	}
	c := w.Checkpoints
	newest := c.latestWriter(Ref{})
	c.Copies = slices.DeleteFunc(c.Copies, func(own *Copy) bool {
		return rec.Sandbox(own.Ref) == nil && own.Ref != w.LastWorked && own.Ref != newest
	})
	own := c.find(box.Ref)
	if own == nil {
		own = &Copy{Ref: box.Ref}
		c.Copies = append(c.Copies, own)
	}
	for _, other := range c.Copies {
		if held := rec.Sandbox(other.Ref); other.Attempt != "" && (other == own || held == nil || !held.Claimed(Checkpoint, rec.Now)) {
			other.Attempt = "" // its consumer died
			c.Littered++
		}
	}
	own.Attempt = rec.uniqueName(box)
}

// uniqueName gives letters and digits that no other change to any record gives.
func (rec Change) uniqueName(box *Sandbox) string {
	rec.Serial++
	sum := sha256.Sum256(fmt.Append(nil, rec.UserID, " ", box.Ref, " ", rec.Now, " ", rec.Serial))
	return hex.EncodeToString(sum[:12])
}

// Attempt names one claim on a sandbox's files.
type Attempt struct {
	Ref
	Name  string
	Began Time
}

// AttemptOn gives the attempt that was begun by the change which left the record so.
func (rec Change) AttemptOn(box *Sandbox) Attempt {
	return Attempt{Ref: box.Ref, Name: rec.copyIn(box).Attempt, Began: rec.Now}
}

// Own gives the checkpoints that an attempt may change, or nil if it has lost its claim or they were erased.
func (r *Record) Own(a Attempt) *Checkpoints {
	if box := r.Sandbox(a.Ref); box != nil && box.Role != ToDestroy && a.Name != "" && r.copyIn(box).Attempt == a.Name {
		return r.CheckpointsOf(box.Workspace)
	}
	return nil
}

// KeepAttempt extends an attempt's claim. For a sandbox that an acquire waits for, it extends that too.
func (rec Change) KeepAttempt(a Attempt, wanted bool) {
	if rec.Own(a) == nil {
		return
	}
	box := rec.Sandbox(a.Ref)
	box.wait(Checkpoint).Until = rec.Now.Add(rec.Policy.ClaimFor(Checkpoint))
	if wanted && box.Meter.Holders() == nil {
		box.WantedUntil = max(box.WantedUntil, rec.Now.Add(max(rec.Policy.AcquireTimeout, rec.Policy.ClaimFor(Checkpoint))))
	}
}

// SwapHead stores a checkpoint, unless another has replaced old. stored is zero if no sandbox's changes are in it.
func (c *Checkpoints) SwapHead(a Attempt, old, next Head, stored StoredListing) bool {
	own, manifest := c.find(a.Ref), cmp.Or(next.Delta, next.Base)
	if c.Head != old {
		return next != old && own.Swapped == manifest // this very change, tried again
	}
	c.Head, own.Swapped = next, manifest
	if stored.Attempt == "" {
		return true
	}
	if own.Stored = stored; next.Rev > old.Rev {
		if own.Wrote = next.Rev; own.Through == old.Rev {
			own.Through = next.Rev
		}
	}
	return true
}

// SeenByAll is the latest checkpoint of which every sandbox that can still be used has everything.
func (r *Record) SeenByAll(c *Checkpoints) uint32 {
	rev := c.Head.Rev
	for _, own := range c.Copies {
		if box := r.Sandbox(own.Ref); box != nil && !box.Dead() {
			rev = min(rev, own.Through)
		}
	}
	return rev
}

// SeenByAny is the latest checkpoint of which some sandbox has everything.
func (c *Checkpoints) SeenByAny() (rev uint32) {
	for _, own := range c.Copies {
		rev = max(rev, own.Through)
	}
	return rev
}

// Outcome is how an attempt to checkpoint a sandbox went.
type Outcome struct {
	// Error is why it failed, in words for the user.
	Error string
	// Through and Unreadable are as in [Copy]. Quiet means that nothing was running in the sandbox.
	Through    uint32
	Unreadable int64
	Quiet      bool
	// Down means that the sandbox did not answer, so the next command makes sure of it first.
	Down bool
	// Missing means that the store answered, and does not have the latest checkpoint.
	Missing bool
}

// NoteCheckpoint records an outcome. The attempt keeps its claim.
func (rec Change) NoteCheckpoint(a Attempt, o Outcome) {
	own := rec.Own(a).find(a.Ref)
	if own == nil || own.Tried == a.Began {
		return
	}
	box := rec.Sandbox(a.Ref)
	own.Tried, own.Error, box.NeedsProbe = a.Began, o.Error, box.NeedsProbe || o.Down
	if !o.Missing {
		own.MissingSince = 0
	} else if own.MissingSince == 0 {
		own.MissingSince = a.Began
	}
	if o.Error != "" {
		own.Failures++
		return
	}
	own.Saved, own.Through, own.Unreadable, own.Failures = a.Began, o.Through, o.Unreadable, 0
	own.Settled = o.Quiet && o.Unreadable == 0 && box.Meter.Holders() == nil && box.IdleFrom <= a.Began
}

// EndAttempt gives the claim back. littered says that the attempt left objects behind, and swept how many such attempts it cleared up after.
func (rec Change) EndAttempt(a Attempt, littered bool, swept int) {
	c := rec.Own(a)
	if c == nil {
		return
	}
	box, own := rec.Sandbox(a.Ref), c.find(a.Ref)
	own.Attempt, c.Littered = "", max(c.Littered-swept, 0)
	if littered {
		c.Littered++
	}
	if rec.Finish(box, Checkpoint, true); own.Failures > 0 {
		// Packing for a store that is full takes at most a fifth of the sandbox's time.
		delay := wait.Task.UpTo(rec.Policy.CheckpointInterval).Delay(own.Failures - 1)
		box.wait(Checkpoint).Until = rec.Now.Add(max(delay, min(4*rec.Now.Sub(a.Began), 10*rec.Policy.CheckpointInterval)))
	}
	if own.MissingSince != 0 && own.Tried.Sub(own.MissingSince) >= missingLimit {
		rec.startOver(box, c)
	}
}

// startOver begins an empty lineage, since no checkpoint can follow one that the store has lost, as after a change of
// WORKSPACE_STORE. That voids every sandbox's base, so each stores all its files again, and deletes none.
func (rec Change) startOver(box *Sandbox, c *Checkpoints) {
	const mostFormer = 16
	own, former := c.CopyIn(box.Ref), slices.Concat(c.Former, []string{c.Lineage})
	*c = Checkpoints{
		Lineage: rec.uniqueName(box), Former: former[max(len(former)-mostFormer, 0):],
		Copies: []*Copy{{Ref: own.Ref, Tried: own.Tried, Failures: 1, Error: own.Error}},
	}
}
