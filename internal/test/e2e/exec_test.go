package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

func TestExecGivesExactOutputAndKeepsSecretsOutOfLogs(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t, "LOG_LEVEL=debug")
		opening := s1.Acquire(name)
		opening.Env = events.Env{"A": "session-secret", "B": "session"}
		acquired := w.OK(opening).Sandbox
		if c := acquired.Capabilities; c.Tools["bash"] == "" || c.Home == "" || c.VCPUs != 2 || !c.Terminal {
			t.Fatalf("the capabilities are %+v", c)
		}
		c := s1.Exec(`printf '%s|%s\xff' "$A" "$B" >&2; seq 100000 # command-secret`)
		c.Env = events.Env{"B": "$(it's)\n"}
		calls := w.provider(name).Count(standin.CallExec)
		result := w.Do(c)
		exec := w.ended(result, events.StatusExited)
		equal(t, "round trips", w.provider(name).Count(standin.CallExec)-calls, 1)

		stdout, stderr := w.Output(result.ID)
		equal(t, "the stored stderr", stderr, "session-secret|$(it's)\n\xff")
		equal(t, "stderr as text", exec.Stderr, "session-secret|$(it's)\n\uFFFD")
		equal(t, "stdout's bytes", exec.StdoutBytes, 588_895)
		equal(t, "the copy in output_dir", w.file(acquired, "../spool/"+result.ID+"/stdout") == stdout && len(stdout) == 588_895, true)
		if !exec.Truncated || !strings.HasPrefix(exec.Stdout, "1\n2\n") || !strings.HasSuffix(exec.Stdout, "\n100000\n") {
			t.Fatalf("stdout is not the head and the tail: truncated=%t", exec.Truncated)
		}
		missing := s1.Exec("true")
		missing.Cwd = "nowhere"
		w.refused(w.Do(missing), events.CodeNotFound)
		for _, secret := range []string{"session-secret", "command-secret", w.MIOSA.Key(), w.E2B.Key(), w.PostHog.Key()} {
			equal(t, secret+" being logged", strings.Contains(w.consumer.Output(), secret), false)
		}
	})
}

func TestCancelTimeoutAndReleaseEndTheProcessGroup(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t)
		w.Consumer()
		box := w.OK(s1.Acquire(name)).Sandbox
		const tree = `trap '' TERM; sleep 600 & sleep 600 & echo begun; wait`
		gone := func() { t.Helper(); w.waitNoProcess(box) }

		id := w.started(s1.Exec(tree))
		w.refused(w.Do(other.Cancel(id)), events.CodeNotFound)
		equal(t, "the cancel", w.OK(s1.Cancel(id)).Cancel.Status, events.CancelCancelled)
		exec := w.ended(w.Result(id), events.StatusCancelled)
		equal(t, "its exit code", exec.ExitCode, nil)
		equal(t, "a second cancel", w.OK(s1.Cancel(id)).Cancel.Status, events.CancelAlreadyEnded)
		gone()

		brief := s1.Exec(tree)
		brief.TimeoutMS = new(int64(500))
		w.ended(w.Do(brief), events.StatusTimedOut)
		gone()

		background := func() string {
			c := s1.Exec(tree)
			c.Background = true
			result := w.Do(c)
			if exec := w.ended(result, events.StatusRunning); exec.PID <= 1 || exec.OutputDir == "" {
				t.Fatalf("got %+v", exec)
			}
			return result.ID
		}
		equal(t, "the cancel of a background command", w.OK(s1.Cancel(background())).Cancel.Status, events.CancelCancelled)
		gone()

		background()
		id = w.started(s1.Exec(tree))
		w.OK(s1.Release())
		w.ended(w.Result(id), events.StatusCancelled)
		gone()
	})
}

func TestCancelThatComesFirstWins(t *testing.T) {
	w := setup(t)
	w.OK(s1.Acquire(""))
	equal(t, "the cancel", w.OK(s1.Cancel("later")).Cancel.Status, events.CancelNotStarted)
	w.OK(other.Cancel("spared"))
	for id, status := range map[string]events.Status{"later": events.StatusCancelled, "spared": events.StatusExited} {
		c := s1.Exec("touch " + id)
		c.ID = id
		w.ended(w.Do(c), status)
	}
	equal(t, "what ran", w.OK(s1.Exec("ls")).Exec.Stdout, "spared\n")
}

func TestUnclearStartRunsOnce(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t)
		box := w.OK(s1.Acquire(name)).Sandbox
		late := make(chan struct{})
		for what, fault := range map[string]standin.Fault{
			"dropped": {Drop: true}, "lost": {LoseReply: true}, "cut": {CutStream: true}, "silent": {SilenceStream: true},
			"late": {Status: http.StatusInternalServerError, LateUntil: late},
		} {
			w.provider(name).SetFault(once(fault, standin.CallExec))
			exec := w.ended(w.Do(s1.Exec("echo ran | tee -a "+what+"; exit 7")), events.StatusExited)
			equal(t, what+": stdout and exit code", fmt.Sprint(exec.Stdout, *exec.ExitCode), "ran\n7")
		}
		close(late)
		w.OK(s1.Exec("true"))
		w.waitNoProcess(box)
		equal(t, "the runs", w.OK(s1.Exec("cat *")).Exec.Stdout, strings.Repeat("ran\n", 5))
	})
}

func TestCommandGoesOnAfterItsSandboxWasPaused(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t)
		box := w.OK(s1.Acquire(name)).Sandbox
		id := w.started(s1.Exec("echo one; " + untilGo + "; echo two"))
		w.must(w.provider(name).Pause(box.ID))
		w.letGo(box)
		equal(t, "stdout", w.ended(w.Result(id), events.StatusExited).Stdout, "one\ntwo\n")
	})
}

func TestStoppingWorkNeverWaitsForRoom(t *testing.T) {
	w := setup(t, "MAX_RUNNING=2")
	w.OK(s1.Acquire(""))
	first := w.started(s1.Exec("echo begun; sleep 600"))
	result := w.Do(s1.Exec("true"))
	w.refused(result, events.CodeLimitExceeded)
	// The last slot is kept for somebody else.
	w.OK(other.Acquire(""))
	w.started(other.Exec("echo begun; sleep 600"))
	equal(t, "retryable", result.Error.Retryable, true)
	w.OK(s1.Usage())
	w.OK(s1.Cancel(first))
	w.Result(first)
	w.OK(s1.Exec("true"))
}

func TestFilesAndMetrics(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t)
		w.OK(s1.Acquire(name))
		const path = `a dir/it's "语" $(x).bin`
		content := []byte(strings.Repeat("\x00\xff\n\r", events.MaxFileChunk/4))
		w.OK(&events.FileWrite{AtPath: s1.At(path), Content: content})
		equal(t, "the size", w.OK(&events.FileWrite{AtPath: s1.At(path), Content: []byte("end"), Offset: new(int64(len(content)))}).File.Size, events.MaxFileChunk+3)
		equal(t, "the first part", string(w.OK(&events.FileRead{AtPath: s1.At(path)}).File.Content) == string(content), true)
		equal(t, "what exec sees", w.OK(s1.Exec("tail -c 3 a*/*")).Exec.Stdout, "end")
		equal(t, "the name", "a dir/"+w.OK(&events.FileList{AtPath: s1.At("a dir")}).Files[0].Name, path)
		w.OK(&events.FileRemove{AtPath: s1.At(path)})
		w.refused(w.Do(&events.FileRead{AtPath: s1.At(path)}), events.CodeNotFound)
		if files := w.OK(&events.FileList{AtPath: s1.At("a dir")}).Files; files == nil || len(files) > 0 {
			t.Fatalf("an empty folder lists %v", files)
		}
		equal(t, "sandboxes", len(w.provider(name).Sandboxes()), 1)

		if sample := w.OK(&events.Metrics{InSandbox: s1.Box()}).Metrics.Sample; sample == nil || sample.MemoryPercent <= 0 {
			t.Fatalf("the metrics are %+v", sample)
		}
		w.provider(name).SetFault(failing(http.StatusInternalServerError, standin.CallExec))
		equal(t, "failed metrics", w.OK(&events.Metrics{InSandbox: s1.Box()}).Metrics, events.Sampled{Asked: true})
	})
}

// terminal opens one and waits until it takes input.
func (w *world) terminal(c *events.Terminal) string {
	w.t.Helper()
	id := w.Send(c)
	testenv.Eventually(w.t, "the terminal to be ready", func() bool { return len(w.Messages(events.StreamOutput, events.OutputSubject(id))) > 0 })
	return id
}

func (w *world) request(subject, body string) (reply events.TerminalReply) {
	w.t.Helper()
	msg, err := w.JS.Conn().Request(subject, []byte(body), testenv.Patience)
	w.must(err)
	w.must(json.Unmarshal(msg.Data, &reply))
	return reply
}

func TestTerminal(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t)
		opening := s1.Acquire(name)
		opening.Env = events.Env{"BROWSER": "chromium"}
		box := w.OK(opening).Sandbox
		id := w.terminal(&events.Terminal{InSandbox: s1.Box()})
		equal(t, "the first message", w.Messages(events.StreamOutput, events.OutputSubject(id))[0].Header.Get(events.HeaderStream), "ready")
		w.request(events.TerminalInputSubject(id), `echo $BROWSER; until [ "$(stty size)" = "40 120" ]; do sleep 0.05; done; exit 4`+"\n")
		w.waitOutput(id, "chromium")
		equal(t, "a bad resize", w.request(events.TerminalResizeSubject(id), `{"cols":0,"rows":1}`).Error.Code, events.CodeInvalidCommand)
		equal(t, "a resize", w.request(events.TerminalResizeSubject(id), `{"cols":120,"rows":40}`).OK, true)
		equal(t, "the exit code", *w.ended(w.Result(id), events.StatusExited).ExitCode, 4)

		id = w.terminal(&events.Terminal{InSandbox: s1.Box()})
		w.OK(s1.Cancel(id))
		w.ended(w.Result(id), events.StatusCancelled)
		w.ended(w.Do(&events.Terminal{InSandbox: s1.Box(), Process: events.Process{TimeoutMS: new(int64(500))}}), events.StatusTimedOut)

		id = w.terminal(&events.Terminal{InSandbox: s1.Box()})
		w.consumer.Kill()
		w.Consumer()
		w.refused(w.Result(id), events.CodeOutcomeUnknown)
		w.waitNoProcess(box)
	})
}

func TestCancelledTerminalIsCancelledWhateverItsExitCode(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t)
		w.OK(s1.Acquire(name))
		id := w.terminal(&events.Terminal{InSandbox: s1.Box()})
		w.request(events.TerminalInputSubject(id), `trap 'exit 3' HUP TERM; echo trap $((40 + 2)); while :; do sleep 0.05; done`+"\n")
		w.waitOutput(id, "trap 42")
		w.OK(s1.Cancel(id))
		w.ended(w.Result(id), events.StatusCancelled)
	})
}

func TestTerminalLimit(t *testing.T) {
	w := setup(t)
	box := w.OK(s1.Acquire("")).Sandbox
	var last string
	for range events.MaxTerminals {
		last = w.terminal(&events.Terminal{InSandbox: s1.Box()})
	}
	w.refused(w.Do(&events.Terminal{InSandbox: s1.Box()}), events.CodeLimitExceeded)
	w.OK(s1.Release())
	w.ended(w.Result(last), events.StatusCancelled)
	w.waitNoProcess(box)
	testenv.Eventually(t, "MIOSA's terminals to be removed", func() bool { return w.MIOSA.Terminals() == 0 })
}
