//go:build slow

package faulttest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
)

// trial is a command beside all that came of it.
type trial struct {
	*command
	stored, output []*jetstream.RawStreamMsg
	result         events.Result
	// ranIn has a sandbox's home for each time that it started.
	ranIn []string
}

// judgeCommands judges each command by itself.
func (w *world) judgeCommands() []*trial {
	w.agent.mu.Lock()
	defer w.agent.mu.Unlock()
	results, output := w.byCommand(events.StreamResults, events.ResultPrefix), w.byCommand(events.StreamOutput, events.OutputPrefix)
	byUser := map[string][]*trial{}
	var trials []*trial
	for _, c := range w.agent.sent {
		t := &trial{command: c, stored: results[c.id], output: output[c.id], ranIn: w.ranIn(c)}
		if len(t.stored) > 0 {
			w.must(json.Unmarshal(t.stored[0].Data, &t.result))
		}
		trials, byUser[c.Head().UserID] = append(trials, t), append(byUser[c.Head().UserID], t)
	}
	for _, t := range trials {
		if problem := w.verdict(t, byUser[t.Head().UserID]); problem != "" {
			w.failCommand(t, problem)
		}
	}
	for _, stream := range []string{events.StreamCommands, events.StreamDead} {
		if _, left := w.streamState(stream); left > 0 {
			w.t.Errorf("%s holds %d messages", stream, left)
		}
	}
	return trials
}

func (w *world) byCommand(stream, prefix string) map[string][]*jetstream.RawStreamMsg {
	all := map[string][]*jetstream.RawStreamMsg{}
	for _, msg := range w.Messages(stream, prefix+">") {
		id := strings.TrimPrefix(msg.Subject, prefix)
		all[id] = append(all[id], msg)
	}
	return all
}

// outcome is the error's code, the exec's status or "ok".
func (t *trial) outcome() string {
	switch r := t.result; {
	case len(t.stored) == 0:
		return "no result"
	case r.Error != nil:
		return string(r.Error.Code)
	case r.Exec != nil:
		return string(r.Exec.Status)
	}
	return "ok"
}

func (t *trial) noisy() bool { return t.Head().UserID == noisyUser }

func (t *trial) unknown() bool { return t.outcome() == string(events.CodeOutcomeUnknown) }

// judgeOutcomes keeps a deployment from passing by giving up: refusing everything also runs nothing twice.
// It gives the number of commands but for refused acquires and the noisy user's, which would swell it.
func (w *world) judgeOutcomes(trials []*trial) (counted int) {
	trials = slices.DeleteFunc(trials, (*trial).noisy)
	counts := map[string]int{}
	var execs, resent, repeated int
	for _, t := range trials {
		counts[t.outcome()]++
		resent, repeated = resent+len(t.sends)-1, repeated+max(0, len(t.copies)-1)
		if t.Op() == events.OpExec {
			execs++
		}
		if t.Op() != events.OpAcquire || t.result.OK {
			counted++
		}
		if t.unknown() {
			w.t.Logf("%s %s: %v", t.Op(), t.id, t.result.Error)
		}
	}
	unknown := counts[string(events.CodeOutcomeUnknown)]
	w.t.Logf("%d commands (%d refused acquires, %d execs, %d sent twice, %d results heard again): %s",
		len(trials), len(trials)-counted, execs, resent, repeated, listCounts(counts))
	if 100*unknown >= counted {
		w.t.Errorf("%d of %d outcomes are unknown, which is not under 1%%", unknown, counted)
	}
	if exited := counts[string(events.StatusExited)]; 3*exited < execs {
		w.t.Errorf("only %d of %d execs ran to their end", exited, execs)
	}
	return counted
}

// verdict says what is wrong with a command, or gives "". peers are all the commands of its user.
func (w *world) verdict(t *trial, peers []*trial) string {
	switch {
	case len(t.ranIn) > 1:
		return fmt.Sprintf("ran %d times", len(t.ranIn))
	case len(t.stored) != 1:
		return fmt.Sprintf("has %d stored results", len(t.stored))
	case slices.ContainsFunc(t.copies, func(heard []byte) bool { return !bytes.Equal(heard, t.stored[0].Data) }):
		return "had a result published that is not the stored one"
	case t.result.ID != t.id || t.result.Op != t.Op() || t.result.OK != (t.result.Error == nil):
		return "has a result that does not fit it"
	case slices.Contains([]events.Code{events.CodeInternal, events.CodeInvalidCommand}, events.Code(t.outcome())):
		return "failed in a way that no fault excuses"
	case t.refusedForRoom() && !t.noisy():
		return "was refused room, though its user holds little"
	}
	switch c := t.Command.(type) {
	case *events.Exec:
		return w.execVerdict(t, c, peers)
	case *events.FileWrite:
		content, err := os.ReadFile(c.Path)
		if t.result.OK && !bytes.Equal(content, c.Content) {
			return "says that it wrote what is not in the file"
		} else if !t.result.OK && !t.unknown() && err == nil {
			return "was refused, but wrote the file"
		}
	case *events.FileRead:
		written := slices.ContainsFunc(peers, func(p *trial) bool {
			write, ok := p.Command.(*events.FileWrite)
			return ok && write.Path == c.Path && p.result.OK
		})
		if written && (t.outcome() == string(events.CodeNotFound) || t.result.OK && string(t.result.File.Content) != t.script.stdout) {
			return "did not give what was written"
		}
	}
	return ""
}

func (w *world) execVerdict(t *trial, c *events.Exec, peers []*trial) string {
	r, ran := t.result, len(t.ranIn) == 1
	stdout, stderr, problem := t.joinOutput()
	if t.noisy() && t.outputEvicted() {
		stdout, stderr, problem = t.script.stdout, t.script.stderr, ""
	}
	if t.outcome() != string(events.StatusExited) {
		stderr = strings.Replace(stderr, "Terminated\n", "", 1) // bash's own word, if a kill reaches its child first
	}
	switch {
	case problem != "":
		return problem
	case !strings.HasPrefix(t.script.stdout, stdout) || !strings.HasPrefix(t.script.stderr, stderr):
		return "has output that it did not print"
	case ran && !r.OK && (r.Error.Retryable || !t.unknown()):
		return "ran, though its result says that it did not"
	case ran && slices.ContainsFunc(peers, func(p *trial) bool {
		return p.cancels(t) && p.result.OK && p.result.Cancel.Status == events.CancelNotStarted
	}):
		return "ran, though a cancel said that it never would"
	case !r.OK:
		return ""
	case ran && (r.Sandbox == nil || w.cloud(r.Sandbox.Provider).Home(r.Sandbox.ID) != t.ranIn[0]):
		return "ran in another sandbox than its result names"
	case r.Exec.Status != events.StatusExited && !t.provoked(c, peers):
		return "ended in a way that nobody asked for"
	case r.Exec.Status != events.StatusExited:
		return ""
	case !ran:
		return "exited without having run"
	case r.Exec.ExitCode == nil || *r.Exec.ExitCode != t.script.exitCode:
		return "has the wrong exit code"
	case stdout != t.script.stdout || stderr != t.script.stderr || r.Exec.StdoutBytes != int64(len(stdout)) || r.Exec.StderrBytes != int64(len(stderr)):
		return fmt.Sprintf("has %d and %d bytes of output stored, of %d and %d", len(stdout), len(stderr), len(t.script.stdout), len(t.script.stderr))
	case !r.Exec.Truncated && r.Exec.Stdout != strings.ToValidUTF8(stdout, "\ufffd") || r.Exec.Stderr != stderr:
		return "has other output in its result than it printed"
	case len(t.output) > 0 && t.output[len(t.output)-1].Time.After(t.stored[0].Time):
		return "had output stored after its result"
	}
	return ""
}

func (t *trial) joinOutput() (stdout, stderr, problem string) {
	got := map[events.OutputStream][]byte{}
	for _, msg := range t.output {
		stream := events.OutputStream(msg.Header.Get(events.HeaderStream))
		if offset := msg.Header.Get(events.HeaderOffset); offset != strconv.Itoa(len(got[stream])) {
			return "", "", fmt.Sprintf("has %s that goes on at %s after %d bytes", stream, offset, len(got[stream]))
		}
		got[stream] = append(got[stream], msg.Data...)
	}
	return string(got[events.Stdout]), string(got[events.Stderr]), ""
}

func (t *trial) cancels(target *trial) bool {
	c, ok := t.Command.(*events.Cancel)
	return ok && c.TargetID == target.id
}

// provoked reports whether anything sent before an exec's result gives a reason for its status.
func (t *trial) provoked(c *events.Exec, peers []*trial) bool {
	status := t.result.Exec.Status
	if status == events.StatusRunning && c.Background || status == events.StatusTimedOut && c.TimeoutMS != nil {
		return true
	}
	return slices.ContainsFunc(peers, func(p *trial) bool {
		if p.sends[0].After(t.stored[0].Time) {
			return false
		}
		switch other := p.Command.(type) {
		case *events.Acquire:
			return status == events.StatusBudgetExceeded && other.SessionID == c.SessionID && other.BudgetMicros != nil
		case *events.Release:
			return status == events.StatusCancelled && other.SessionID == c.SessionID
		case *events.Terminate:
			return status == events.StatusCancelled
		}
		return status == events.StatusCancelled && p.cancels(t)
	})
}
