package e2e

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

func statusOf(userID, targetID string, wait time.Duration) *events.GetStatus {
	return &events.GetStatus{Header: events.Header{UserID: userID}, TargetID: targetID, WaitMS: new(wait.Milliseconds())}
}

func inBackground(command string) *events.Exec {
	c := s1.Exec(command)
	c.Background = true
	return c
}

func (w *world) runningIDs(userID string) (ids []string) {
	for _, c := range w.OK(&events.List{Header: events.Header{UserID: userID}}).List.Commands {
		ids = append(ids, c.ID)
	}
	return ids
}

func TestBackgroundCommandIsFollowedToItsEndAcrossConsumers(t *testing.T) {
	w := setup(t)
	box := w.OK(s1.Acquire("")).Sandbox
	build := inBackground("echo first; " + untilGo + "; echo second; echo oops >&2; exit 7")
	w.ended(w.Do(build), events.StatusRunning)
	w.waitOutput(build.ID, "first")
	server := w.OK(inBackground("sleep 600")).ID
	front := w.started(s1.Exec("echo begun; sleep 600"))
	equal(t, "the state", w.OK(statusOf(s1.UserID, build.ID, 0)).Status.State, events.CommandRunning)
	equal(t, "an unknown ID's", w.OK(statusOf(s1.UserID, "later", 0)).Status.State, events.CommandNotStarted)
	w.refused(w.Do(statusOf(other.UserID, build.ID, 0)), events.CodeNotFound)
	equal(t, "another user's commands", len(w.runningIDs(other.UserID)), 0)

	testenv.Eventually(t, "the commands to be noted", func() bool {
		noted := w.Messages(streams.BucketStream(streams.BucketSessions), streams.BucketPrefix(streams.BucketSessions)+"running.>")
		return len(noted) > 0 && strings.Contains(string(noted[0].Data), front)
	})
	w.consumer.Kill()
	w.Consumer()
	if got, want := w.runningIDs(s1.UserID), []string{build.ID, server, front}; !slices.Equal(got, want) {
		t.Fatalf("the running commands are %v, want %v", got, want)
	}
	waiting := w.Send(statusOf(s1.UserID, build.ID, time.Minute))
	w.letGo(box)
	result := w.Result(waiting)
	exec := w.ended(result, events.StatusExited)
	stdout, _ := w.Output(build.ID)
	if result.Status.State != events.CommandEnded || *exec.ExitCode != 7 || exec.Stdout != "first\nsecond\n" || exec.Stderr != "oops\n" || stdout != exec.Stdout {
		t.Fatalf("status gave %+v and %+v, and the stream has %q", result.Status, exec, stdout)
	}

	w.OK(s1.Release())
	for _, id := range []string{server, front} {
		w.ended(w.Do(statusOf(s1.UserID, id, time.Minute)), events.StatusCancelled)
	}
	equal(t, "running commands", len(w.runningIDs(s1.UserID)), 0)
	equal(t, "the exit code after the release", *w.OK(statusOf(s1.UserID, build.ID, 0)).Exec.ExitCode, 7)
	w.waitQueueEmpty()
}

// An earlier release acknowledged a background command at its start.
func TestStatusAsksTheSandboxAboutACommandThatNobodyFollows(t *testing.T) {
	w := setup(t)
	box := w.OK(s1.Acquire("")).Sandbox
	id := w.OK(inBackground(untilGo + "; echo done; exit 3")).ID
	w.consumer.Kill()
	queue, err := w.JS.Stream(t.Context(), events.StreamCommands)
	w.must(err)
	w.must(queue.Purge(t.Context()))
	w.Consumer()
	equal(t, "the state", w.OK(statusOf(s1.UserID, id, 0)).Status.State, events.CommandRunning)
	w.letGo(box)
	exec := w.ended(w.Do(statusOf(s1.UserID, id, time.Minute)), events.StatusExited)
	if *exec.ExitCode != 3 || exec.Stdout != "done\n" {
		t.Fatalf("status gave %+v", exec)
	}
}

func TestStatusRepeatsAResult(t *testing.T) {
	w := setup(t)
	w.OK(s1.Acquire(""))
	for _, limit := range []int64{256, events.MaxInlineOutput} {
		c := s1.Exec("seq 30000")
		c.ExcerptBytes = &limit
		exec := w.OK(c).Exec
		if size := int64(len(exec.Stdout)); size > limit || size < limit-16 || !exec.Truncated || !strings.HasSuffix(exec.Stdout, "30000\n") {
			t.Fatalf("an excerpt of %d bytes has %d", limit, size)
		}
		equal(t, "what status gives", w.OK(statusOf(s1.UserID, c.ID, 0)).Exec.Stdout, exec.Stdout)
	}
	failed := w.Do(&events.FileRead{AtPath: s1.At("absent")})
	equal(t, "the target's error", *w.OK(statusOf(s1.UserID, failed.ID, 0)).Status.Error, *failed.Error)
}
