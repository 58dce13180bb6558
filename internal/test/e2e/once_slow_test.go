//go:build slow

package e2e

import (
	"testing"

	"github.com/sandmeter/sandmeter/internal/events"
)

// A second removal would give not_found.
func TestFileIsRemovedOnceWhateverTheReply(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t)
		box := w.OK(s1.Acquire(name)).Sandbox
		ids := w.underEveryReply(name, func(id string) events.Command {
			w.putFile(box, id, "x")
			c := &events.FileRemove{AtPath: s1.At(startMark + "/" + id)}
			c.ID = id
			return c
		})
		for _, id := range ids {
			equal(t, "the file "+id, w.file(box, id), "")
		}
	})
}
