package livecheck

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
)

// Shell runs a script in the sandbox, and gives its output.
func (v *Visit) Shell(ctx context.Context, script string) (string, error) {
	var output strings.Builder
	code, err := v.Provider.Exec(ctx, v.Sandbox.ID, providers.Command{Script: script, Timeout: time.Minute, Stdout: &output})
	if err == nil && code != 0 {
		err = fmt.Errorf("the test script exited with %d", code)
	}
	return strings.TrimSpace(output.String()), err
}

// hangUp drops a stream at its first output.
type hangUp context.CancelFunc

func (h hangUp) Write(p []byte) (int, error) {
	h()
	return len(p), nil
}

// DroppedStream tells whether a command goes on once nobody is listening.
func (v *Visit) DroppedStream(ctx context.Context) (string, error) {
	// The script waits for a second one, which is sent only after the drop.
	const script = `cd; echo started; until [ -e livecheck-dropped ]; do sleep 0.1; done; sleep 1; touch livecheck-alive`
	streaming, drop := context.WithCancel(ctx)
	defer drop()
	_, err := v.Provider.Exec(streaming, v.Sandbox.ID, providers.Command{Script: script, Timeout: time.Minute, Stdout: hangUp(drop)})
	if streaming.Err() == nil {
		return "", errors.Join(errors.New("the stream ended before it could be dropped"), err)
	}
	seen, err := v.Shell(ctx, `cd; touch livecheck-dropped; for _ in {1..50}; do [ -e livecheck-alive ] && { echo alive; exit; }; sleep 0.1; done`)
	if strings.HasSuffix(seen, "alive") {
		return "the command runs on", err
	}
	return "the command is ended; Sandmeter's own are detached from the stream, which the re-attach check tests", err
}

// Pause pauses the sandbox, waits until the provider says so, and gives its description.
func (v *Visit) Pause(ctx context.Context) (sandbox providers.Sandbox, err error) {
	if _, err := v.Shell(ctx, `touch ~/livecheck-paused`); err != nil {
		return sandbox, err
	}
	if err := providers.RetryErr(ctx, func(ctx context.Context) error { return v.Provider.Pause(ctx, v.Sandbox.ID) }); err != nil {
		return sandbox, err
	}
	paused, err := v.Await(ctx, func() (bool, error) {
		sandbox, err = v.get(ctx, v.Sandbox.ID)
		return sandbox.State == providers.Paused, err
	})
	if err == nil && !paused {
		err = fmt.Errorf("the sandbox is still %s after a pause", sandbox.State)
	}
	return sandbox, err
}

// Resume wakes the sandbox, and checks that it has the files that it had.
func (v *Visit) Resume(ctx context.Context) (string, error) {
	began := time.Now()
	err := providers.RetryErr(ctx, func(ctx context.Context) error { return v.Provider.Resume(ctx, v.Sandbox.ID, ttl) })
	if err == nil {
		_, err = v.Provider.WaitReady(ctx, v.Sandbox.ID)
	}
	if err != nil {
		return "", err
	}
	took := time.Since(began).Round(time.Millisecond)
	if _, err := v.Shell(ctx, `test -e ~/livecheck-paused`); err != nil {
		return "", fmt.Errorf("cannot find the files from before the pause: %w", err)
	}
	return fmt.Sprintf("ready after %s, with its files", took), nil
}

func (v *Visit) get(ctx context.Context, id string) (providers.Sandbox, error) {
	return providers.Retry(ctx, func(ctx context.Context) (providers.Sandbox, error) { return v.Provider.Get(ctx, id) })
}
