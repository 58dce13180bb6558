package transfer

import (
	"archive/tar"
	"context"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"

	"github.com/sandmeter/sandmeter/internal/consumer/workspace/manifest"
)

// Restored is what a restore did.
type Restored struct {
	// Saved is the checkpoint of the sandbox's own changes, which comes first. SaveErr is why that failed.
	Saved   Saved
	SaveErr error
	// Wrote means that home was changed.
	Wrote bool
	// Conflicts has the paths of the versions that were set aside.
	Conflicts []string
}

// ErrBusy means that home was left as it is, because a command is running there.
var ErrBusy = errors.New("a command is running in the sandbox")

// Restore stores the sandbox's own changes, and then gives it all that it lacks of the checkpoint. If it lacks nothing,
// neither is done. onlyIfQuiet keeps it from writing under a running command. maybeHalf says that an earlier restore never reported.
func (j *Job) Restore(ctx context.Context, onlyIfQuiet, maybeHalf bool) (r Restored, err error) {
	j.AskQuiet, j.unheard = onlyIfQuiet, maybeHalf
	r.Saved, r.SaveErr = j.save(ctx, true)
	if _, answered := errors.AsType[*ScriptError](r.SaveErr); maybeHalf && !answered && !r.Saved.Answered {
		r.Saved.half = true
	}
	switch {
	case r.SaveErr != nil:
		err = r.SaveErr
	case r.Saved.Skipped:
	case onlyIfQuiet && !r.Saved.Quiet && !r.Saved.half:
		err = ErrBusy
	default:
		var answered bool
		if answered, err = j.bringUpToDate(ctx, &r); answered {
			return r, err
		}
	}
	if err == nil && r.Saved.aside != nil {
		r.Wrote, r.Conflicts = true, r.Saved.aside
	}
	if err != nil && r.Saved.half {
		err = fmt.Errorf("%w: %w", ErrHalfRestored, err)
	}
	return r, err
}

// bringUpToDate reports whether the sandbox has said that no restore is under way any more.
func (j *Job) bringUpToDate(ctx context.Context, r *Restored) (ended bool, err error) {
	for range maxRounds {
		head, err := j.Record.Head(ctx)
		if err != nil || (j.seen.Through() >= head.Rev && !r.Saved.half) {
			return false, err
		}
		if err := j.Record.Reserve(ctx, head.Files, head.Bytes); err != nil {
			return false, err
		}
		latest, err := j.resolved(ctx)
		if err != nil {
			return false, err
		}
		arguments, err := j.stageRestore(ctx, latest.Manifest, latest.Pull(j.seen))
		if j.overtaken(ctx, latest.head, err) {
			continue
		}
		if err != nil {
			return false, err
		}
		return j.apply(ctx, latest.Rev, arguments, r)
	}
	return false, errContended
}

// resolved settles the latest checkpoint's conflicts in this sandbox's favour, and stores that, so that every sandbox sees one outcome.
func (j *Job) resolved(ctx context.Context) (*checkpoint, error) {
	for range maxRounds {
		latest, err := j.latest(ctx)
		if err != nil {
			return nil, err
		}
		next := latest.Resolve(j.seen)
		if next == latest.Manifest {
			return latest, nil
		}
		if _, swapped, err := j.commit(ctx, latest, next, Stored{}, false); swapped || err != nil {
			return j.loaded, err
		}
	}
	return nil, errContended
}

// stageRestore fills the sandbox's staging folder, and gives the arguments with which scripts/apply.sh finishes the restore.
func (j *Job) stageRestore(ctx context.Context, m *manifest.Manifest, wanted []*manifest.Entry) (arguments map[string]string, err error) {
	parts, ctx, err := j.newParts(ctx)
	if err != nil {
		return nil, err
	}
	var p plan
	err = parts.send("plan", func(w io.Writer) error {
		return compressed(j.codec, w, func(w io.Writer) (err error) {
			p, err = j.writePlan(ctx, w, wanted)
			return err
		})
	})
	if err == nil {
		err = parts.send("files", func(w io.Writer) error { return j.writeFiles(ctx, w, m, wanted, p.parents) })
	}
	if sendErr := parts.wait(); sendErr != nil {
		return nil, sendErr
	}
	return map[string]string{
		"PLAN_PARTS": strconv.Itoa(parts.counts["plan"]), "FILES_PARTS": strconv.Itoa(parts.counts["files"]),
		"SUMS": hex.EncodeToString(parts.sums.Sum(nil)), "NEEDED": strconv.FormatInt(p.needed, 10),
	}, err
}

// writeFiles writes the archive: contents first, then links and folders, which only the manifest describes.
func (j *Job) writeFiles(ctx context.Context, w io.Writer, m *manifest.Manifest, wanted, parents []*manifest.Entry) error {
	order, files := byPack(wanted)
	var partial []manifest.PackID
	for _, id := range order {
		// A pack of which all is wanted, under the same names, goes as it is.
		pack := m.Packs[id]
		if pack.Codec != j.codec || len(files[id]) != int(pack.Members) || slices.ContainsFunc(files[id], func(e *manifest.Entry) bool { return e.Renamed }) {
			partial = append(partial, id)
			continue
		}
		err := j.readPack(ctx, pack, func(r io.Reader) error {
			_, err := io.Copy(w, r)
			return err
		})
		if err != nil {
			return err
		}
	}
	return compressed(j.codec, w, func(w io.Writer) error {
		archive := tar.NewWriter(w)
		for _, id := range partial {
			if err := j.extract(ctx, m.Packs[id], files[id], archive); err != nil {
				return err
			}
		}
		if err := writeHardLinks(archive, wanted); err != nil {
			return err
		}
		for _, e := range sorted(slices.Concat(wanted, parents)) {
			if e.Live() && e.Kind != manifest.File {
				if err := archive.WriteHeader(headerOf(e)); err != nil {
					return err
				}
			}
		}
		return archive.Close()
	})
}

// writeHardLinks joins the names of one file again. Each was stored with contents of its own.
func writeHardLinks(archive *tar.Writer, wanted []*manifest.Entry) error {
	type file struct {
		inode, hash uint64
		modTime     int64
		mode        uint16
	}
	first := map[file]string{}
	for _, e := range wanted {
		if e.Inode == 0 {
			continue
		}
		key := file{inode: e.Inode, hash: e.Hash, modTime: e.ModTime, mode: e.Mode}
		if first[key] == "" {
			first[key] = e.Path
			continue
		}
		link := headerOf(e)
		link.Typeflag, link.Linkname, link.Size = tar.TypeLink, "./"+first[key], 0
		if err := archive.WriteHeader(link); err != nil {
			return err
		}
	}
	return nil
}

func (j *Job) apply(ctx context.Context, rev uint32, arguments map[string]string, r *Restored) (ended bool, err error) {
	seen := manifest.SeenThrough(rev)
	arguments["SEEN"] = seen.String()
	out, err := j.run(ctx, applyScript, arguments)
	j.staged = false
	if err != nil {
		return true, fmt.Errorf("%w: %w", ErrHalfRestored, err)
	}
	if out.has("refused") {
		return false, &ScriptError{Reason: printable(out.text("refused"))}
	}
	r.Wrote, r.Conflicts = true, out.conflicts()
	if out.has("failed") {
		return true, &ScriptError{Reason: "some files could not be written: " + printable(out.text("failed"))}
	}
	j.seen = seen
	return true, nil
}

// conflicts gives the paths of the versions that were set aside. A restore that was done over has noted some twice.
func (r report) conflicts() (paths []string) {
	for _, encoded := range r["aside"] {
		name, _ := base64.StdEncoding.DecodeString(encoded)
		if path, ok := homePath(string(name)); ok {
			paths = append(paths, path)
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}
