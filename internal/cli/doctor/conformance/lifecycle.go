package conformance

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
)

var (
	errNotFound = &events.Error{Code: events.CodeNotFound}
	errInvalid  = &events.Error{Code: events.CodeInvalidCommand}
)

func checkMissingCwd(ctx context.Context, t *trial) error {
	job := t.job("true")
	job.Cwd = t.dir + "/absent"
	_, started := t.Start(ctx, job, &transcript{})
	_, followed := t.Follow(ctx, job.Ref, false, guest.Offsets{}, &transcript{})
	return errors.Join(expectError("start", started, errNotFound), expectError("follow", followed, errNotFound))
}

func checkCancel(ctx context.Context, t *trial) error {
	job := t.job(family + "sleep 300")
	var got transcript
	got.then = func() error {
		if !bytes.Contains(got.stdout, []byte("born2")) {
			return nil
		}
		got.then = nil
		return t.expectKill(ctx, job.Ref, events.CancelCancelled)
	}
	end, err := t.Start(ctx, job, &got)
	if err != nil {
		return err
	}
	if end.Status != events.StatusCancelled {
		return fmt.Errorf("ended as %s, want cancelled", end.Status)
	}
	return errors.Join(t.expectFamilyGone(ctx), t.expectKill(ctx, job.Ref, events.CancelAlreadyEnded))
}

// A slow profile can use up the timeout, so it grows until the children get born.
func checkTimeout(ctx context.Context, t *trial) error {
	for timeout := 500 * time.Millisecond; ; timeout *= 2 {
		job := t.job(family + "sleep 300")
		job.Timeout = timeout
		var got transcript
		end, err := t.Start(ctx, job, &got)
		if err != nil {
			return err
		}
		if end.Status != events.StatusTimedOut || end.Duration < timeout {
			return fmt.Errorf("ended as %s after %v, want timed_out after %v", end.Status, end.Duration, timeout)
		}
		if bytes.Contains(got.stdout, []byte("born2")) {
			return t.expectFamilyGone(ctx)
		}
	}
}

func checkStartTwice(ctx context.Context, t *trial) error {
	job, want := t.job(`echo >>runs; echo once; exit 3`), outcome{code: 3, stdout: "once\n"}
	var starts errgroup.Group
	for range 2 {
		starts.Go(func() error { return t.expect(ctx, job, want) })
	}
	return errors.Join(starts.Wait(), t.expect(ctx, job, want), t.expectFile(ctx, t.dir+"/runs", "\n"))
}

func checkTombstone(ctx context.Context, t *trial) error {
	job := t.job(`echo >>runs`)
	_, followed := t.Follow(ctx, job.Ref, false, guest.Offsets{}, &transcript{})
	_, late := t.Start(ctx, job, &transcript{})
	job.Attempt = "2"
	killed := t.expectKill(ctx, job.Ref, events.CancelNotStarted)
	_, cancelled := t.Start(ctx, job, &transcript{})
	job.Attempt = "3"
	return errors.Join(
		expectError("following before the start", followed, guest.ErrNotStarted),
		expectError("a late start", late, guest.ErrNotStarted),
		killed,
		expectError("a start after cancel", cancelled, guest.ErrNotStarted),
		t.expect(ctx, job, outcome{}),
		t.expectFile(ctx, t.dir+"/runs", "\n"),
	)
}

func checkBackground(ctx context.Context, t *trial) error {
	job := t.job(`until [ -e go ]; do sleep 0.1; done; echo $$ >pid; exit 4`)
	server := t.job(family + "touch up; sleep 300")
	job.Background, server.Background = true, true
	end, err := t.Start(ctx, job, &transcript{})
	if err != nil {
		return err
	}
	again, err := t.Follow(ctx, job.Ref, true, guest.Offsets{}, &transcript{})
	if err != nil || end.Status != events.StatusRunning || again != end {
		return errors.Join(err, fmt.Errorf("started as %+v and followed as %+v, want running twice", end, again))
	}
	if _, err := t.Start(ctx, server, &transcript{}); err != nil {
		return err
	}
	if _, err := t.WriteFile(ctx, t.dir+"/go", nil, nil); err != nil {
		return err
	}
	if err := errors.Join(
		t.awaitFile(ctx, end.Dir+"/exit_code"),
		t.expectFile(ctx, end.Dir+"/exit_code", "4\n"),
		t.expectFile(ctx, t.dir+"/pid", fmt.Sprintln(end.PID)),
		t.awaitFile(ctx, t.dir+"/up"),
		t.KillSession(ctx, t.name, events.StatusCancelled),
	); err != nil {
		return err
	}
	_, late := t.Start(ctx, t.job("true"), &transcript{})
	t.name += "-next"
	return errors.Join(expectError("a start in a closed session", late, guest.ErrNotStarted), t.expectFamilyGone(ctx))
}

func checkRunAs(ctx context.Context, t *trial) error {
	job := t.job(`[ "$(id -u)" = 0 ] || [ "$USER" = root ] && printf %s "$HOME $VALUE" | tee made`)
	job.Root, job.Env = true, events.Env{"VALUE": awkward}
	if !t.facts.Root {
		_, err := t.Start(ctx, job, &transcript{})
		if err := expectError("run_as root", err, errInvalid); err != nil {
			return err
		}
		return ErrNotOffered
	}
	want := outcome{stdout: t.facts.Home + " " + awkward}
	server := t.job(family + "touch up; sleep 300")
	server.Root, server.Background = true, true
	if _, err := t.Start(ctx, server, &transcript{}); err != nil {
		return err
	}
	if err := errors.Join(
		t.expect(ctx, job, want),
		t.expect(ctx, t.job("cat made"), want),
		t.awaitFile(ctx, t.dir+"/up"),
		t.KillSession(ctx, t.name, events.StatusCancelled),
	); err != nil {
		return err
	}
	t.name += "-next"
	return t.expectFamilyGone(ctx)
}
