package guest

import (
	"context"
	"strconv"
	"time"

	"github.com/sandmeter/sandmeter/internal/guest/wire"
)

// Report is how an attempt stands.
type Report struct {
	// Started is false if the attempt has not run so far. Nothing else is set then.
	Started bool
	// End has events.StatusRunning while the command runs, and then its true
	// end, for a background command too.
	End
	Stdout, Stderr Excerpt
}

// Excerpt is the two ends of one stream, which do not overlap.
type Excerpt struct {
	Head, Tail []byte
	Size       int64
}

// Status waits up to wait for an attempt to end, and reports on it with up to
// keep bytes from each end of each stream. Unlike Follow, it calls nothing off.
func (b Box) Status(ctx context.Context, ref Ref, wait time.Duration, keep int) (Report, error) {
	c := b.newBeatingCall(wire.OpStatus, ref.Root)
	if err := c.args.setRef(ref); err != nil {
		return Report{}, err
	}
	c.args.setInt("WAIT", wait.Milliseconds())
	c.args.setInt("KEEP", int64(keep))
	report, ends := Report{Started: true}, map[wire.Kind][]byte{}
	c.limit, c.note = wait+briefLimit, report.readStart
	c.data = func(kind wire.Kind, data []byte) error {
		if len(ends[kind])+len(data) > 2*keep {
			return wire.ErrDamaged
		}
		ends[kind] = append(ends[kind], data...)
		return nil
	}
	a, err := b.run(ctx, c)
	switch {
	case err != nil:
		return Report{}, err
	case a.kind == wire.NotStarted:
		return Report{}, nil
	case a.kind != wire.Ended:
		return Report{}, a.failure("the command")
	case len(a.fields) != 5 || report.PID == 0 || !report.read(a.fields[:3]):
		return Report{}, lost("end")
	case !report.Stdout.read(ends[wire.Stdout], a.fields[3], keep) || !report.Stderr.read(ends[wire.Stderr], a.fields[4], keep):
		return Report{}, lost("output")
	}
	return report, nil
}

// read takes the bytes that the guest sent, if they are as many as size calls for.
func (e *Excerpt) read(ends []byte, size string, keep int) bool {
	total, err := strconv.ParseInt(size, 10, 64)
	if err != nil || int64(len(ends)) != min(total, 2*int64(keep)) {
		return false
	}
	head := min(len(ends), keep)
	e.Head, e.Tail, e.Size = ends[:head:head], ends[head:], total
	return true
}
