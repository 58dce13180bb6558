package conformance

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
)

// trial is one run of one check. Its name is also its session's tag.
type trial struct {
	guest.Box
	facts     guest.Facts
	name, dir string
}

func (t *trial) job(command string) guest.Job {
	return guest.Job{
		Ref:     guest.Ref{ID: t.name + "-" + randomTag(), Attempt: "1", Epoch: t.facts.Epoch},
		Session: t.name, Command: command, Cwd: t.dir, Timeout: checkLimit,
	}
}

// transcript is a Sink that keeps everything and refuses a gap or a repeat.
type transcript struct {
	stdout, stderr []byte
	pid            int
	// then is called after each part.
	then func() error
}

func (s *transcript) Started(pid int, _ string) { s.pid = pid }

func (s *transcript) Output(stream events.OutputStream, offset int64, data []byte) error {
	kept := &s.stdout
	if stream == events.Stderr {
		kept = &s.stderr
	}
	if offset != int64(len(*kept)) {
		return fmt.Errorf("%s went on at byte %d after %d bytes", stream, offset, len(*kept))
	}
	*kept = append(*kept, data...)
	if s.then != nil {
		return s.then()
	}
	return nil
}

func (s *transcript) offsets() guest.Offsets {
	return guest.Offsets{Stdout: int64(len(s.stdout)), Stderr: int64(len(s.stderr))}
}

// outcome is what a check expects of a command that exits.
type outcome struct {
	code           int
	stdout, stderr string
}

// expect runs a job and compares.
func (t *trial) expect(ctx context.Context, job guest.Job, want outcome) error {
	var got transcript
	end, err := t.Start(ctx, job, &got)
	if err != nil {
		return err
	}
	return want.compare(end, &got)
}

// compare lets output begin with whatever the sandbox's own profile prints.
func (want outcome) compare(end guest.End, got *transcript) error {
	switch {
	case end.Status != events.StatusExited || end.ExitCode != want.code:
		return fmt.Errorf("ended as %s with code %d, want exited with %d; stderr %.200q", end.Status, end.ExitCode, want.code, got.stderr)
	case !bytes.HasSuffix(got.stdout, []byte(want.stdout)):
		return fmt.Errorf("stdout is %d bytes, %.200q; want %d bytes, %.200q", len(got.stdout), got.stdout, len(want.stdout), want.stdout)
	case !bytes.HasSuffix(got.stderr, []byte(want.stderr)):
		return fmt.Errorf("stderr is %d bytes, %.200q; want %d bytes, %.200q", len(got.stderr), got.stderr, len(want.stderr), want.stderr)
	}
	return nil
}

func (t *trial) expectFile(ctx context.Context, path, want string) error {
	got, size, err := t.ReadFile(ctx, path, 0, events.MaxFileChunk)
	if err == nil && (string(got) != want || size != int64(len(want))) {
		return fmt.Errorf("%q holds %d bytes, %.100q; want %d bytes, %.100q", path, size, got, len(want), want)
	}
	return err
}

// awaitFile waits until a file exists.
func (t *trial) awaitFile(ctx context.Context, path string) error {
	for {
		_, _, err := t.ReadFile(ctx, path, 0, 0)
		if !errors.Is(err, &events.Error{Code: events.CodeNotFound}) {
			return err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("%q never appeared: %w", path, ctx.Err())
		case <-time.After(100 * time.Millisecond):
		}
	}
}

// family starts children that are hard to end: one ignores TERM, one is in a
// process group of its own, one has left the session, and one has no parent and
// no environment. Each holds the lock on the file "held" while it lives.
const family = `exec 9>held; flock 9
(trap '' TERM HUP; exec sleep 300) &
timeout 300 sleep 300 &
setsid sleep 300 &
(env -i sleep 300 &)
echo born$((1+1))
`

func (t *trial) expectFamilyGone(ctx context.Context) error {
	if err := t.expect(ctx, t.job(`flock -n held echo free`), outcome{stdout: "free\n"}); err != nil {
		return fmt.Errorf("a child process is left: %w", err)
	}
	return nil
}

func expectError(what string, got, want error) error {
	if !errors.Is(got, want) {
		return fmt.Errorf("%s gave %s, want %s", what, fmt.Sprint(got), want.Error())
	}
	return nil
}

func (t *trial) expectKill(ctx context.Context, ref guest.Ref, want events.CancelStatus) error {
	got, err := t.Kill(ctx, ref, events.StatusCancelled)
	if err == nil && got != want {
		return fmt.Errorf("cancel found %s, want %s", got, want)
	}
	return err
}

// screen collects a terminal's output.
type screen struct {
	mu      sync.Mutex
	unread  []byte
	changed chan struct{}
}

func (s *screen) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unread = append(s.unread, p...)
	select {
	case s.changed <- struct{}{}:
	default:
	}
	return len(p), nil
}

// await consumes output up to and including text.
func (s *screen) await(ctx context.Context, text string) error {
	for {
		s.mu.Lock()
		seen, rest, found := bytes.Cut(s.unread, []byte(text))
		if found {
			s.unread = rest
		}
		s.mu.Unlock()
		if found {
			return nil
		}
		select {
		case <-s.changed:
		case <-ctx.Done():
			return fmt.Errorf("the terminal showed %q, never %q: %w", seen[max(len(seen)-300, 0):], text, context.Cause(ctx))
		}
	}
}
