package guest

import (
	"context"
	"fmt"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest/wire"
)

// Change is a write of one file, or a removal. A relative Path starts at home.
type Change struct {
	// Ref, if set, names a claim, under which the change is made at most once and can be followed.
	Ref
	Path string
	// Remove removes a file, a link, or a folder with all that it holds. It refuses the home and the folders above it.
	Remove bool
	// Content is up to events.MaxFileChunk bytes to write, making parent folders. The file keeps its owner and
	// other names. Without an Offset its content is replaced, and atomically wherever that allows.
	Content []byte
	Offset  *int64
	// Mode is chmod's bits. Without it the file keeps its own.
	Mode *uint32
}

// WriteFile is a [Change] that writes, with no claim.
func (b Box) WriteFile(ctx context.Context, path string, content []byte, offset *int64) (size int64, err error) {
	return b.Change(ctx, Change{Path: path, Content: content, Offset: offset})
}

// RemoveFile is a [Change] that removes, with no claim.
func (b Box) RemoveFile(ctx context.Context, path string) error {
	_, err := b.Change(ctx, Change{Path: path, Remove: true})
	return err
}

// Change makes a change, and gives a written file's size. If the attempt was claimed before, it gives that call's answer.
func (b Box) Change(ctx context.Context, change Change) (size int64, err error) {
	if len(change.Content) > events.MaxFileChunk {
		return 0, events.Errorf(events.CodeInvalidCommand, "one write takes at most %d bytes, got %d", events.MaxFileChunk, len(change.Content))
	}
	c := b.newCall(wire.OpWrite, false)
	if change.Remove {
		c = b.newCall(wire.OpRemove, false)
		c.silence = briefLimit
	}
	if change.Ref != (Ref{}) {
		if err := c.args.setRef(change.Ref); err != nil {
			return 0, err
		}
	}
	c.args.set("PATH", change.Path)
	c.args.setData(change.Content)
	if change.Mode != nil {
		c.args.set("MODE", fmt.Sprintf("%04o", *change.Mode))
	}
	if change.Offset != nil {
		c.args.setInt("OFFSET", *change.Offset)
	}
	a, err := b.run(ctx, c)
	if err != nil {
		return 0, unstarted(err)
	}
	return a.number(change.Path)
}

// FollowChange gives the answer to a change that may have been sent, and never makes it: one that has not begun is called off.
func (b Box) FollowChange(ctx context.Context, change Change) (size int64, err error) {
	c := b.newBeatingCall(wire.OpFollowChange, false)
	if err := c.args.setRef(change.Ref); err != nil {
		return 0, err
	}
	a, err := b.run(ctx, c)
	if err != nil {
		return 0, err
	}
	return a.number(change.Path)
}
