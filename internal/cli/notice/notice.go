// Package notice puts into words what a result says has happened to a user's files.
package notice

import (
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
)

// maxConflicts is how many conflicts are named.
const maxConflicts = 20

// Once tells each piece of news one time, though every result of a session repeats it. It is safe for concurrent use.
type Once struct{ told sync.Map }

// Of gives the sentences for a result that have not been given before.
func (o *Once) Of(result *events.Result) (fresh []string) {
	// The sandbox of a status is its target's, which may be long out of use.
	if result.Sandbox == nil || result.Op == events.OpStatus {
		return nil
	}
	for _, news := range about(result.Sandbox) {
		if _, told := o.told.LoadOrStore(news, true); !told {
			fresh = append(fresh, news)
		}
	}
	return fresh
}

func about(sandbox *events.Sandbox) (news []string) {
	add := func(format string, args ...any) { news = append(news, fmt.Sprintf(format, args...)) }
	if sandbox.FallbackFrom != "" {
		add("%s could not deliver a sandbox, so this one is from %s", sandbox.FallbackFrom, sandbox.Provider)
	}
	restored := sandbox.Restored
	switch {
	case restored != nil && restored.Complete:
		add("your files were restored from %s, and are up to date; processes, and whatever was installed outside home, do not move", restored.From)
	case restored != nil:
		add("your files were restored from %s as they were at %s; later changes, processes, and whatever was installed outside home are not here",
			restored.From, stamp(restored.CheckpointAt))
	case sandbox.LeftBehind != "":
		add("this is not the sandbox where you last worked; the files of %s are not here", sandbox.LeftBehind)
	}
	if restored != nil && len(restored.Conflicts) > 0 {
		add("conflict: both sandboxes changed some files, and the other versions are kept as %s", names(restored.Conflicts))
	}
	if !sandbox.RolledBackTo.IsZero() {
		add("%s lost this sandbox's latest run, and its disk went back to %s", sandbox.Provider, stamp(sandbox.RolledBackTo))
	}
	if sandbox.CheckpointError != "" {
		add("checkpoints are failing, so new work would not survive the loss of this sandbox: %s", sandbox.CheckpointError)
	}
	return news
}

func stamp(t time.Time) string { return t.UTC().Format(time.DateTime) + " UTC" }

// names quotes paths, since a sandbox chose them and they may hold a terminal's escapes.
func names(paths []string) string {
	var quoted []string
	for _, path := range paths[:min(len(paths), maxConflicts)] {
		quoted = append(quoted, fmt.Sprintf("%q", path))
	}
	if more := len(paths) - len(quoted); more > 0 {
		quoted = append(quoted, fmt.Sprint("and ", more, " more"))
	}
	return strings.Join(quoted, ", ")
}
