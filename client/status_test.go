package client_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// stopAtOutput gives a context that ends at the first output.
func stopAtOutput(t *testing.T) (context.Context, client.Output) {
	ctx, cancel := context.WithCancel(within(t))
	t.Cleanup(cancel)
	return ctx, client.Output{Stdout: writerFunc(func(p []byte) (int, error) {
		cancel()
		return len(p), nil
	})}
}

func stillRunning(t *testing.T, err error) (id string) {
	t.Helper()
	lost, ok := errors.AsType[*client.NoResultError](err)
	if !ok || !lost.Sent {
		t.Fatalf("want a command that may still run, got %v", err)
	}
	return lost.ID
}

func stopWaiting(t *testing.T, c *client.Client) {
	s := acquire(t, c, client.SessionOptions{})
	command := client.Command{Line: "echo one; until [ -e go ]; do sleep .05; done; cat; exit 4", Stdin: []byte("two\n"), KeepRunning: true}
	ctx, out := stopAtOutput(t)
	_, err := s.Exec(ctx, command, out)
	foreground := stillRunning(t, err)
	started, err := s.Background(within(t), command)
	check(t, err)
	ctx, out = stopAtOutput(t)
	_, err = s.Wait(ctx, started.ID, out)
	equal(t, "the ID", stillRunning(t, err), started.ID)

	shell(t, s, "touch go")
	for _, id := range []string{foreground, started.ID} {
		var rest strings.Builder
		result, err := c.Session(s.UserID(), s.ID()).Wait(within(t), id, client.Output{Stdout: &rest, StdoutFrom: 2})
		check(t, err)
		equal(t, "the exit code", *result.Exec.ExitCode, 4)
		equal(t, "the rest of the output", rest.String(), "e\ntwo\n")
	}
}

func resumeOfAnUnsentID(t *testing.T, c *client.Client) {
	s, id := acquire(t, c, client.SessionOptions{}), client.NewID()
	ctx, cancel := context.WithTimeout(within(t), 100*time.Millisecond)
	defer cancel()
	_, err := s.Resume(ctx, id, client.Output{})
	wantErr(t, err, context.DeadlineExceeded)
	result, err := s.Exec(within(t), client.Command{ID: id, Line: "true"}, client.Output{})
	check(t, err)
	equal(t, "the status of the command that then took the ID", result.Exec.Status, client.StatusExited)

	running, err := s.Background(within(t), client.Command{Line: "until [ -e started ]; do sleep .05; done"})
	check(t, err)
	silent := client.Command{ID: client.NewID(), Line: "touch started; sleep 600"}
	wait := start(within(t), s, silent, client.Output{})
	_, err = s.Wait(within(t), running.ID, client.Output{})
	check(t, err)
	_, err = s.Resume(ctx, silent.ID, client.Output{})
	wantErr(t, err, context.DeadlineExceeded)
	result, err = wait()
	check(t, err)
	equal(t, "the status of a silent command that was resumed", result.Exec.Status, client.StatusCancelled)
}

// The newest stored output is on a stream that the caller does not want, and hides none that came before it.
func waitForOneStream(t *testing.T, c *client.Client) {
	s := acquire(t, c, client.SessionOptions{})
	talks := client.Command{ID: client.NewID(), Line: "echo out; until [ -e go ]; do sleep .02; done; echo err >&2; sleep 600"}
	var stdout, stderr screen
	wait := start(within(t), s, talks, client.Output{Stdout: &stdout, Stderr: &stderr})
	stdout.await(t, "out")
	_, err := s.Exec(within(t), client.Command{Line: "touch go"}, client.Output{})
	check(t, err)
	stderr.await(t, "err")

	ctx, untilOutput := stopAtOutput(t)
	_, err = s.Wait(ctx, talks.ID, untilOutput)
	wantErr(t, err, context.Canceled)
	_, err = s.Cancel(within(t), talks.ID)
	check(t, err)
	_, err = wait()
	check(t, err)
}

func usersAreApart(t *testing.T, c *client.Client) {
	ctx, ada := within(t), acquire(t, c, client.SessionOptions{})
	eve := acquire(t, c, client.SessionOptions{})
	line, number := testenv.WebServer(t)
	serve := client.Command{ID: client.NewID(), Line: line}
	var log screen
	wait := start(ctx, ada, serve, client.Output{Stdout: &log})
	log.await(t, "listening")
	page := func(s *client.Session, headersOf *client.Session) string {
		port, err := s.Port(ctx, number)
		check(t, err)
		keys, err := headersOf.Port(ctx, number)
		check(t, err)
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, port.URL, nil)
		check(t, err)
		request.Close = true
		for name, value := range keys.Headers {
			request.Header.Set(name, value)
		}
		response, err := http.DefaultClient.Do(request)
		check(t, err)
		defer func() { _ = response.Body.Close() }()
		body, _ := io.ReadAll(response.Body)
		return string(body)
	}
	equal(t, "the owner's page", page(ada, ada), "served /")
	equal(t, "whether another user sees it", strings.Contains(page(eve, eve)+page(ada, eve), "served"), false)

	var seen screen
	_, err := eve.Status(ctx, serve.ID, 0)
	wantErr(t, err, client.ErrNotFound)
	_, err = eve.Cancel(ctx, serve.ID)
	wantErr(t, err, client.ErrNotFound)
	_, err = eve.Wait(ctx, serve.ID, client.Output{Stdout: &seen})
	wantErr(t, err, client.ErrNotFound)
	_, err = eve.Resume(ctx, serve.ID, client.Output{Stdout: &seen})
	wantErr(t, err, client.ErrIDInUse)
	equal(t, "the output that another user saw", seen.String(), "")

	borrowed := c.Session(eve.UserID(), ada.ID())
	_, err = borrowed.Port(ctx, number)
	wantErr(t, err, client.ErrSessionNotFound)
	_, err = borrowed.Usage(ctx)
	wantErr(t, err, client.ErrSessionNotFound)
	testenv.Eventually(t, "the owner's command to be listed", func() bool {
		list, err := c.List(ctx, ada.UserID())
		return err == nil && len(list.Commands) == 1 && list.Commands[0].ID == serve.ID
	})
	list, err := c.List(ctx, eve.UserID())
	if err != nil || len(list.Commands) != 0 || len(list.Sessions) != 1 || len(list.Sandboxes) != 1 || list.Sandboxes[0].ID != eve.Sandbox().ID {
		t.Fatalf("another user's list is %+v, %v", list, err)
	}
	own, err := c.SetLimit(ctx, ada.UserID(), new(client.Micros(5_000_000)))
	check(t, err)
	other, err := c.Usage(ctx, client.NewID())
	if err != nil || own.TotalMicros == 0 || *own.LimitMicros != 5_000_000 || other.TotalMicros != 0 || other.LimitMicros != nil {
		t.Fatalf("the owner's month is %+v, and a new user's %+v, %v", own, other, err)
	}
	_, err = ada.Release(ctx)
	check(t, err)
	_, err = wait()
	check(t, err)
}

func keepAlive(t *testing.T, c *client.Client) {
	const lease = 2 * time.Second
	kept := acquire(t, c, client.SessionOptions{Workspace: "kept", Lease: lease})
	ended := make(chan error)
	go func() { ended <- kept.KeepAlive(within(t), lease) }()
	_, err := c.Acquire(within(t), kept.UserID(), client.SessionOptions{Workspace: "kept", Lease: 2 * lease})
	check(t, err)
	var list *client.Listing
	testenv.Eventually(t, "the session with the longer lease to lapse", func() bool {
		list, err = c.List(within(t), kept.UserID())
		return err == nil && len(list.Sessions) == 1 && list.Sessions[0].SessionID == kept.ID()
	})
	equal(t, "the workspace", list.Sessions[0].Workspace, "kept")

	// A release is final even if a late renewal has let the session lapse just now.
	_, err = kept.Release(within(t))
	check(t, err)
	wantErr(t, <-ended, client.ErrSessionClosed)

	_, err = c.TerminateWorkspace(within(t), kept.UserID(), "")
	wantErr(t, err, client.ErrInvalidCommand)
	result, err := c.TerminateWorkspace(within(t), kept.UserID(), "kept")
	check(t, err)
	equal(t, "sandboxes killed", result.Terminated.Killed, 1)
}
