//go:build slow

package e2e

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/sandmeter/sandmeter/internal/events"
)

// A second removal would give not_found.
func TestFileIsRemovedOnceWhateverTheReply(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t)
		box := w.OK(s1.Acquire(name)).Sandbox
		ids := w.underEveryReply(name, func(id string) events.Command {
			w.must(os.WriteFile(filepath.Join(w.provider(name).Home(box.ID), id), []byte("x"), 0o644))
			c := &events.FileRemove{AtPath: s1.At(startMark + "/" + id)}
			c.ID = id
			return c
		})
		for _, id := range ids {
			equal(t, "the file "+id, w.file(box, id), "")
		}
	})
}
