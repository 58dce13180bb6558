package guest

import (
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest/wire"
)

const (
	// followLimit is how long one stream is asked to last. A longer command is followed again.
	followLimit = time.Hour
	// pipeGrace is how long a result waits, after the shell's end, for what it left running to close the output.
	pipeGrace = 750 * time.Millisecond
	// maxPID is the kernel's PID_MAX_LIMIT.
	maxPID = 1 << 22
)

var errOverflow = errors.New("output past the limit")

// Start claims, starts and follows a command in one round trip. A background
// command gives events.StatusRunning at once. If the attempt was claimed
// before, nothing starts and Start follows it from the beginning.
func (b Box) Start(ctx context.Context, job Job, sink Sink) (End, error) {
	c := b.newBeatingCall(wire.OpStart, job.Root)
	if err := c.args.setJob(job); err != nil {
		return End{}, err
	}
	c.args.setData(job.Stdin)
	c.args.set("SUPERVISOR", supervisor)
	c.args.setInt("LIMIT", events.MaxOutputBytes)
	c.args.setInt("GRACE", pipeGrace.Milliseconds())
	f := follower{ref: job.Ref, background: job.Background, sink: sink}
	a, err := f.run(ctx, b, c)
	if !errors.Is(err, errOverflow) && f.end.PID == 0 {
		err = unstarted(err)
	}
	return f.finish(ctx, b, a, err)
}

// Follow attaches to an attempt, and never starts anything: one that has not
// started is called off. For a background command it only says that it started.
func (b Box) Follow(ctx context.Context, ref Ref, background bool, from Offsets, sink Sink) (End, error) {
	c := b.newBeatingCall(wire.OpFollow, ref.Root)
	if err := c.args.setRef(ref); err != nil {
		return End{}, err
	}
	c.args.setInt("STDOUT", from.Stdout)
	c.args.setInt("STDERR", from.Stderr)
	f := follower{ref: ref, background: background, at: from, sink: sink}
	a, err := f.run(ctx, b, c)
	return f.finish(ctx, b, a, err)
}

func (a arguments) setRef(ref Ref) error {
	if !events.ValidID(ref.ID) || !validTag(ref.Attempt, 100) {
		return events.Errorf(events.CodeInternal, "%.40q and %.40q cannot name a claim", ref.ID, ref.Attempt)
	}
	a.set("ID", ref.ID)
	a.set("ATTEMPT", ref.Attempt)
	a.set("EPOCH", ref.Epoch)
	a.set("PLACE", place(ref.Epoch))
	return nil
}

// setJob leaves the job's environment to the login shell, which applies it
// after its profile. Our own programs never run under it.
func (a arguments) setJob(job Job) error {
	if job.Session != "" {
		if err := a.setSession(job.Session); err != nil {
			return err
		}
	}
	a.set("LINE", shellLine(a.setPieces("SETUP", setup(job.Env)), job.Command))
	a.set("COMMAND", job.Command)
	a.set("CWD", job.Cwd)
	a.setInt("TIMEOUT", cmp.Or(job.Timeout, events.DefaultExecTimeout).Milliseconds())
	return a.setRef(job.Ref)
}

func (a arguments) setSession(session string) error {
	if !validTag(session, 200) {
		return events.Errorf(events.CodeInternal, "%.40q cannot tag a session", session)
	}
	a.set("SESSION", session)
	return nil
}

func validTag(tag string, limit int) bool {
	return tag != "" && len(tag) <= limit && strings.Trim(tag, "abcdefghijklmnopqrstuvwxyz0123456789-") == ""
}

// follower turns one stream's frames into calls of a Sink.
type follower struct {
	ref        Ref
	background bool
	at         Offsets
	sink       Sink
	end        End
}

func (f *follower) run(ctx context.Context, b Box, c *call) (answer, error) {
	c.args.setFlag("BACKGROUND", f.background)
	c.limit, c.note, c.data = followLimit, f.started, f.output
	return b.run(ctx, c)
}

func (f *follower) started(kind wire.Kind, fields []string) error {
	if err := f.end.readStart(kind, fields); err != nil {
		return err
	}
	f.sink.Started(f.end.PID, f.end.Dir)
	return nil
}

// readStart takes the one Started frame of a stream.
func (e *End) readStart(kind wire.Kind, fields []string) error {
	if kind != wire.Started || len(fields) != 2 || e.PID != 0 {
		return wire.ErrDamaged
	}
	dir, err := hex.DecodeString(fields[1])
	if err != nil {
		return wire.ErrDamaged
	}
	pid, err := strconv.Atoi(fields[0])
	if err != nil || pid < 2 || pid > maxPID {
		return lost("pid")
	}
	e.PID, e.Dir = pid, string(dir)
	return nil
}

func (f *follower) output(kind wire.Kind, data []byte) error {
	if f.end.PID == 0 {
		return wire.ErrDamaged
	}
	stream, offset := events.Stdout, &f.at.Stdout
	if kind == wire.Stderr {
		stream, offset = events.Stderr, &f.at.Stderr
	}
	n := min(int64(len(data)), events.MaxOutputBytes-f.at.Stdout-f.at.Stderr)
	if n > 0 {
		if err := f.sink.Output(stream, *offset, data[:n]); err != nil {
			return fmt.Errorf("deliver output: %w", err)
		}
		*offset += n
	}
	if n < int64(len(data)) {
		return errOverflow
	}
	return nil
}

func (f *follower) finish(ctx context.Context, b Box, a answer, err error) (End, error) {
	switch {
	case errors.Is(err, errOverflow):
		return f.stopOverflow(ctx, b)
	case err != nil:
		return End{}, err
	case a.kind != wire.Ended && a.kind != wire.Lost && f.end.PID != 0:
		return End{}, lost("claim")
	case a.kind != wire.Ended:
		return End{}, a.failure("cwd")
	case f.end.PID == 0 || !f.end.read(a.fields) || f.background != (f.end.Status == events.StatusRunning):
		return End{}, lost("end")
	}
	return f.end, nil
}

// stopOverflow does not rely on the supervisor, which the command can stop.
func (f *follower) stopOverflow(ctx context.Context, b Box) (End, error) {
	_, ended, err := b.kill(ctx, f.ref, events.StatusOutputLimit)
	if err != nil {
		return End{}, err
	}
	if !f.end.read(ended) || f.end.Status == events.StatusExited || f.end.Status == events.StatusRunning {
		f.end.Status, f.end.ExitCode = events.StatusOutputLimit, 0
	}
	return f.end, nil
}

// read takes the fields of an Ended frame, if they make sense.
func (e *End) read(fields []string) bool {
	if len(fields) != 3 {
		return false
	}
	status := events.Status(fields[0])
	code, codeErr := strconv.ParseUint(fields[1], 10, 8)
	ms, msErr := strconv.ParseUint(fields[2], 10, 40)
	if codeErr != nil || msErr != nil || !stopReason(status) && status != events.StatusExited && status != events.StatusRunning {
		return false
	}
	e.Status, e.Duration = status, time.Duration(ms)*time.Millisecond
	if status == events.StatusExited {
		e.ExitCode = int(code)
	}
	return true
}
