package client_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

func TestSession(t *testing.T) {
	t.Parallel()
	_, c := deployment(t)
	for name, test := range map[string]func(*testing.T, *client.Client){
		"output is exact": outputIsExact, "context cancels": contextCancels, "failed writer cancels": failedWriterCancels,
		"same ID": sameID, "resume": resume, "background": background, "typed errors": typedErrors,
		"terminal": terminal, "closed terminal": closedTerminal, "files": files, "failed upload": failedUpload,
		"changed download": changedDownload, "growing download": growingDownload, "folders": folders, "large file keeps its links": largeFileKeepsItsLinks,
		"stop waiting": stopWaiting, "resume of an unsent ID": resumeOfAnUnsentID, "users are apart": usersAreApart, "keep alive": keepAlive,
		"wait for one stream": waitForOneStream, "large file keeps its group": largeFileKeepsItsGroup,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, c)
		})
	}
}

func outputIsExact(t *testing.T, c *client.Client) {
	s := acquire(t, c, client.SessionOptions{Env: client.Env{"A": "a"}})
	var stdout, stderr bytes.Buffer
	result, err := s.Exec(within(t), client.Command{Line: `printf '\0\377\r'$A$B; printf "$PWD" >&2; exit 7`, Env: client.Env{"B": "b"}},
		client.Output{Stdout: &stdout, Stderr: &stderr})
	check(t, err)
	equal(t, "stdout", stdout.String(), "\x00\xff\rab")
	equal(t, "stderr", stderr.String(), s.Sandbox().Capabilities.Home)
	equal(t, "the exit code", *result.Exec.ExitCode, 7)

	sample, err := s.Metrics(within(t))
	if err != nil || sample == nil || sample.MemoryPercent <= 0 {
		t.Fatalf("metrics: %+v, %v", sample, err)
	}
	sofar, err := c.Session(s.UserID(), s.ID()).Usage(within(t))
	check(t, err)
	total, err := s.Release(within(t))
	if err != nil || sofar.TotalMicros <= 0 || total.TotalMicros < sofar.TotalMicros {
		t.Fatalf("cost %d so far and %d in all, %v", sofar.TotalMicros, total.TotalMicros, err)
	}
}

func contextCancels(t *testing.T, c *client.Client) {
	s := acquire(t, c, client.SessionOptions{})
	ctx, cancel := context.WithCancel(within(t))
	defer cancel()
	// The writer stays blocked until the process is dead, so the cancel cannot have waited for it.
	id, pids, unblock := client.NewID(), make(chan string, 1), make(chan struct{})
	wait := start(ctx, s, client.Command{ID: id, Line: "echo $$; sleep 600"}, client.Output{Stdout: writerFunc(func(p []byte) (int, error) {
		pids <- strings.TrimSpace(string(p))
		cancel()
		<-unblock
		return len(p), nil
	})})
	_, err := s.Resume(within(t), id, client.Output{})
	check(t, err)
	equal(t, "the process", shell(t, s, "grep -qs 'State:.[RS]' /proc/"+<-pids+"/status || echo gone"), "gone\n")
	close(unblock)
	result, err := wait()
	wantErr(t, err, context.Canceled)
	equal(t, "the status", result.Exec.Status, client.StatusCancelled)

	_, err = s.Exec(ctx, client.Command{Line: "true"}, client.Output{})
	if none, ok := errors.AsType[*client.NoResultError](err); !ok || none.Sent || !errors.Is(err, context.Canceled) {
		t.Fatalf("with a context that has ended: %v", err)
	}
}

func failedWriterCancels(t *testing.T, c *client.Client) {
	result, err := acquire(t, c, client.SessionOptions{}).Exec(within(t), client.Command{Line: "echo hi; sleep 600"},
		client.Output{Stdout: writerFunc(func([]byte) (int, error) { return 0, io.ErrClosedPipe })})
	wantErr(t, err, io.ErrClosedPipe)
	equal(t, "the status", result.Exec.Status, client.StatusCancelled)
}

func sameID(t *testing.T, c *client.Client) {
	s := acquire(t, c, client.SessionOptions{})
	cmd := client.Command{ID: client.NewID(), Line: "echo ran | tee -a runs"}
	for range 2 {
		var out bytes.Buffer
		_, err := s.Exec(within(t), cmd, client.Output{Stdout: &out})
		check(t, err)
		equal(t, "stdout", out.String(), "ran\n")
	}
	silent, err := s.Background(within(t), client.Command{Line: "sleep 600"})
	check(t, err)
	for _, id := range []string{cmd.ID, silent.ID} {
		var out bytes.Buffer
		_, err := s.Exec(within(t), client.Command{ID: id, Line: "echo other >>runs"}, client.Output{Stdout: &out})
		wantErr(t, err, client.ErrIDInUse)
		equal(t, "the other command's output", out.String(), "")
	}
	equal(t, "what ran", shell(t, s, "cat runs"), "ran\n")
}

func resume(t *testing.T, c *client.Client) {
	s := acquire(t, c, client.SessionOptions{})
	id := client.NewID()
	var first, stdout, stderr screen
	wait := start(within(t), s, client.Command{ID: id, Line: "printf 01234; printf abc >&2; until [ -e go ]; do sleep .05; done; printf 56789"}, client.Output{Stdout: &first})
	first.await(t, "01234")
	resumed := make(chan error)
	go func() {
		_, err := c.Session(s.UserID(), s.ID()).Resume(within(t), id, client.Output{Stdout: &stdout, Stderr: &stderr, StdoutFrom: 3, StderrFrom: 1})
		resumed <- err
	}()
	stdout.await(t, "34")
	shell(t, s, "touch go")
	_, err := wait()
	check(t, errors.Join(err, <-resumed))
	equal(t, "the output", stdout.String()+" "+stderr.String(), "3456789 bc")

	_, err = c.Session("another user", s.ID()).Resume(within(t), id, client.Output{})
	wantErr(t, err, client.ErrIDInUse)
}

func background(t *testing.T, c *client.Client) {
	s := acquire(t, c, client.SessionOptions{})
	result, err := s.Background(within(t), client.Command{Line: "sleep 600"})
	check(t, err)
	equal(t, "the status", result.Exec.Status, client.StatusRunning)
	status, err := s.Cancel(within(t), result.ID)
	check(t, err)
	equal(t, "the cancel", status, client.CancelCancelled)
	result, err = s.Terminate(within(t))
	check(t, err)
	equal(t, "sandboxes killed", result.Terminated.Killed, 1)
}

func typedErrors(t *testing.T, c *client.Client) {
	s, ctx := acquire(t, c, client.SessionOptions{}), within(t)
	run := func(s *client.Session, line string) error {
		_, err := s.Exec(ctx, client.Command{Line: line}, client.Output{})
		return err
	}
	wantErr(t, run(s, "echo \xff"), client.ErrInvalidCommand)
	wantErr(t, run(c.Session(s.UserID(), "none"), "true"), client.ErrSessionNotFound)
	wantErr(t, run(s.Expect("e2b:other"), "true"), client.ErrSandboxChanged)
	wantErr(t, s.Remove(ctx, "missing"), client.ErrNotFound)
	_, err := c.Adopt(ctx, s.UserID(), client.E2B, "imissing")
	wantErr(t, err, client.ErrNotFound)
	adopted, err := c.Adopt(ctx, s.UserID(), s.Sandbox().Provider, s.Sandbox().ID)
	check(t, err)
	equal(t, "the adopted sandbox", adopted.Identity, s.Sandbox().Identity)
	_, err = c.Terminate(ctx, s.UserID())
	check(t, err)
	_, err = s.Terminal(ctx, client.TerminalOptions{})
	wantErr(t, err, client.ErrSessionClosed)
}

func terminal(t *testing.T, c *client.Client) {
	useTerminal(t, acquire(t, c, client.SessionOptions{Provider: client.E2B}))
}

func useTerminal(t *testing.T, s *client.Session) {
	term, err := s.Terminal(within(t), client.TerminalOptions{Cols: 100, Rows: 30})
	check(t, err)
	defer func() { check(t, term.Close()) }()
	var out screen
	copied := make(chan error, 1)
	go func() {
		_, err := io.Copy(&out, term)
		copied <- err
	}()
	typed := func(line string) error {
		_, err := io.WriteString(term, line+"\n")
		return err
	}
	check(t, typed(`first=$(stty size); echo $first; until [ "$(stty size)" != "$first" ]; do sleep .05; done; stty size; exit 3`))
	out.await(t, "30 100")
	wantErr(t, term.Resize(within(t), 0, 40), client.ErrInvalidCommand)
	check(t, term.Resize(within(t), 120, 40))
	result, err := term.Wait(within(t))
	check(t, errors.Join(err, <-copied))
	out.await(t, "40 120")
	equal(t, "the exit code", *result.Exec.ExitCode, 3)
	equal(t, "the bytes read", int64(len(out.String())), result.Exec.StdoutBytes)
	wantErr(t, typed("true"), client.ErrTerminalEnded)
}

func closedTerminal(t *testing.T, c *client.Client) {
	term, err := acquire(t, c, client.SessionOptions{}).Terminal(within(t), client.TerminalOptions{})
	check(t, err)
	_, err = io.WriteString(term, "echo nobody reads this\n")
	check(t, errors.Join(err, term.Close(), term.Close()))
	result, err := term.Wait(within(t))
	check(t, err)
	equal(t, "the status", result.Exec.Status, client.StatusCancelled)
}

// The writer holds the first bytes until the command has ended, by when NATS has
// restarted and more has been printed than the client keeps.
func TestSlowWriterAndNATSRestartLoseNothing(t *testing.T) {
	t.Parallel()
	r, c := deployment(t)
	s, id := acquire(t, c, client.SessionOptions{Provider: client.E2B}), client.NewID()
	sum, printing, unblock := sha256.New(), make(chan struct{}, 1), make(chan struct{})
	wait := start(within(t), s, client.Command{ID: id, Line: "head -c 9M /dev/urandom >f; head -c 1M f; until [ -e go ]; do sleep .05; done; tail -c 8M f"},
		client.Output{Stdout: writerFunc(func(p []byte) (int, error) {
			select {
			case printing <- struct{}{}:
			default:
			}
			<-unblock
			return sum.Write(p)
		})})
	<-printing
	r.NATS.Restart()
	shell(t, s, "touch go")
	r.Result(id)
	close(unblock)
	_, err := wait()
	check(t, err)
	equal(t, "the checksum", fmt.Sprintf("%x  f\n", sum.Sum(nil)), shell(t, s, "sha256sum f"))
}

func TestReplicatedStreams(t *testing.T) {
	t.Parallel()
	js := testenv.Cluster(t).JetStream(t)
	rig.New(t, rig.Options{NATSURL: js.Conn().ConnectedUrl(), JetStream: js}).Consumer("NATS_REPLICAS=3")
	s := acquire(t, client.New(js.Conn()), client.SessionOptions{})
	result, err := s.Exec(within(t), client.Command{Line: `printf '\377'`, Timeout: time.Minute}, client.Output{})
	check(t, err)
	var out bytes.Buffer
	_, err = s.Resume(within(t), result.ID, client.Output{Stdout: &out})
	check(t, err)
	equal(t, "the stored output", out.String(), "\xff")
}
