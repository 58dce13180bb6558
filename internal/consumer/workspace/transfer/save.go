package transfer

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/sandmeter/sandmeter/internal/consumer/workspace/manifest"
	"github.com/sandmeter/sandmeter/internal/ops"
)

// maxRounds bounds how often a job starts over because another sandbox's checkpoint came first.
const maxRounds = 8

var errContended = errors.New("other checkpoints of the workspace kept coming first")

// Saved is what a checkpoint found.
type Saved struct {
	// Changed means that a new checkpoint was stored, and StoredBytes is what that added.
	Changed     bool
	StoredBytes int64
	// Quiet means that no process of a command's was alive, so that nothing was about to change a file.
	Quiet bool
	// Unreadable counts the user's paths that were left out because the account cannot read them, or they are too long.
	Unreadable int64
	// Skipped means that a restore found nothing to bring, and so did not look for changes either.
	Skipped bool
	// Answered means that the sandbox has said what it has seen, and half that a restore was cut short.
	Answered, half bool
	// aside has the conflicts of an earlier restore that never reported.
	aside []string
}

// Save stores what has changed in the sandbox. If nothing has, it makes one request and does not touch the store.
func (j *Job) Save(ctx context.Context) (Saved, error) { return j.save(ctx, false) }

func (j *Job) save(ctx context.Context, withListing bool) (saved Saved, err error) {
	var whole []string
	for range maxRounds {
		scanned, err := j.scan(ctx, whole, withListing)
		saved = Saved{
			Quiet: scanned.has("quiet"), Unreadable: number(scanned.text("unreadable")),
			Skipped: scanned.has("current"), Answered: scanned != nil, half: scanned.has("half"), aside: scanned.conflicts(),
		}
		if err != nil || !scanned.has("records") {
			return saved, err
		}
		more, err := j.storeChanges(ctx, scanned, whole, &saved)
		if err != nil || more == nil {
			return saved, err
		}
		whole = append(whole, more...)
	}
	return saved, errContended
}

// scan has the sandbox stage what differs from its base, and all that is in the folders named by whole.
func (j *Job) scan(ctx context.Context, whole []string, withListing bool) (report, error) {
	head, err := j.Record.Head(ctx)
	if err != nil {
		return nil, err
	}
	arguments := map[string]string{
		"MAX_BYTES": strconv.FormatInt(j.MaxBytes, 10), "MAX_FILES": strconv.Itoa(MaxFiles),
		"URGENT": flag(j.Urgent), "ASK_QUIET": flag(j.AskQuiet), "LISTING": flag(withListing), "UNHEARD": flag(j.unheard),
		"WHOLE": base64.StdEncoding.EncodeToString([]byte(strings.Join(whole, "\n"))),
	}
	if withListing {
		arguments["UNLESS_SEEN"] = manifest.SeenThrough(head.Rev).String()
	}
	r, err := j.run(ctx, scanScript, arguments)
	if err != nil {
		return nil, err
	}
	j.seen, j.codec, j.stage = manifest.ParseSeen(r.text("seen"), head.Rev), r.text("codec"), r.text("stage")
	if !strings.HasSuffix(j.stage, j.Attempt) {
		return nil, errDamaged
	}
	if r.has("too_large") {
		return r, j.checkSize(int(number(r.text("too_large"))), number(r.text("bytes")), errDamaged)
	}
	j.staged = (withListing && !r.has("current")) || r.has("records")
	return r, nil
}

func flag(on bool) string {
	if on {
		return "1"
	}
	return ""
}

const advice = "delete some, or list them in ~/.sandmeterignore"

// checkSize gives ErrTooLarge if a limit is passed, and otherwise within.
func (j *Job) checkSize(files int, bytes int64, within error) error {
	switch {
	case files > MaxFiles:
		return fmt.Errorf("%w: it has %d files or more, and the limit is %d; %s", ErrTooLarge, files, MaxFiles, advice)
	case bytes > j.MaxBytes:
		return fmt.Errorf("%w: its files take %s or more, and WORKSPACE_MAX_BYTES is %s; %s", ErrTooLarge, ops.Size(bytes).About(), ops.Size(j.MaxBytes).About(), advice)
	}
	return within
}

func (j *Job) checkManifest(m *manifest.Manifest) error {
	files, bytes := m.Totals()
	var folders, names int
	for _, e := range m.Entries {
		if e.Kind == manifest.Folder {
			folders++
		}
		if e.Live() {
			names += len(e.Path) + len(e.Target)
		}
	}
	if names > manifest.MaxNameBytes {
		return fmt.Errorf("%w: its paths alone take over %s; %s", ErrTooLarge, ops.Size(manifest.MaxNameBytes).About(), advice)
	}
	return j.checkSize(max(files, folders), bytes, nil)
}

// storeChanges merges a scan into the latest checkpoint. If the scan lacks folders that must be sent whole, it gives those instead.
func (j *Job) storeChanges(ctx context.Context, scanned report, whole []string, saved *Saved) (missing []string, err error) {
	records := number(scanned.text("records"))
	if records > maxRecords {
		return nil, fmt.Errorf("%w: %d of its paths have changed", ErrTooLarge, records)
	}
	head, err := j.Record.Head(ctx)
	if err != nil {
		return nil, err
	}
	if err := j.Record.Reserve(ctx, head.Files+int(records), min(number(scanned.text("bytes")), packMemory)); err != nil {
		return nil, err
	}
	changes, err := j.readChanges(ctx, records)
	if err != nil {
		return nil, err
	}
	for range maxRounds {
		latest, err := j.latest(ctx)
		if err != nil {
			return nil, err
		}
		missing = slices.DeleteFunc(latest.Forks(changes), func(path string) bool { return slices.Contains(whole, path) })
		if len(missing) > 0 {
			return missing, nil
		}
		if changes.Packs == nil {
			if err := j.fetch(ctx, scanned, latest, &changes); err != nil {
				return nil, err
			}
		}
		if done, err := j.push(ctx, latest, changes, saved); done || err != nil {
			return nil, err
		}
	}
	return nil, errContended
}

// fetch stores the packs, unless the listing already shows that the workspace is too large.
func (j *Job) fetch(ctx context.Context, scanned report, latest *checkpoint, changes *manifest.Changes) error {
	if j.checkSize(len(latest.Entries)+len(changes.Entries), latest.head.Bytes+number(scanned.text("bytes")), nil) != nil {
		if err := j.checkManifest(latest.Push(*changes)); err != nil {
			return err
		}
	}
	return j.storePacks(ctx, scanned["pack"], changes)
}

// push reports false if another checkpoint came first.
func (j *Job) push(ctx context.Context, latest *checkpoint, changes manifest.Changes, saved *Saved) (bool, error) {
	next, seen := latest.Push(changes), j.seen
	if next != latest.Manifest {
		seen = seen.With(next.Rev)
	}
	if err := j.checkManifest(next); err != nil {
		return false, err
	}
	stored := Stored{Attempt: j.Attempt, Seen: seen.String()}
	added, swapped, err := j.commit(ctx, latest, next, stored, false)
	if swapped {
		j.seen, j.Stored, saved.Changed, saved.StoredBytes = seen, stored, next != latest.Manifest, added
	}
	return swapped, err
}
