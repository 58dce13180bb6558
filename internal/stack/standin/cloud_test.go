package standin_test

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/e2b"
	"github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
)

func TestKeyIsRequired(t *testing.T) {
	onBoth(t, func(t *testing.T, start starter) {
		r := start(standin.Options{})
		equal(t, caller{base: r.base}.do(r.create, r.createBody).status, 401)
		equal(t, r.do(r.create, r.createBody, "Authorization", "Bearer other", "X-API-Key", "other").status, 401)
		equal(t, len(r.Sandboxes()), 0)
	})
}

func TestCommandsGetTheirFolderAndNoneOfOurEnvironment(t *testing.T) {
	onBoth(t, func(t *testing.T, start starter) {
		r := start(standin.Options{})
		id := r.seed()
		equal(t, must(r.exec(id, "compgen -e | grep -vxE 'PWD|OLDPWD|SHLVL|_' | xargs").all()), "HOME LOGNAME PATH SANDMETER_SPOOL TMPDIR USER\n")
		home := r.Home(id)
		equal(t, must(r.exec(id, "echo $HOME $TMPDIR; touch here").all()), home+" "+filepath.Join(home, "../tmp")+"\n")
		equal(t, r.has(id, "here"), true)
		equal(t, r.truth(id).Accounts, map[string]int{"user": 2})
	})
}

// escape leaves two sleepers, one of them with no parent, session or environment of ours.
func escape(t *testing.T, r rig, id string) (*output, []standin.Process) {
	out := r.exec(id, "(env -i setsid sleep 1000 >/dev/null 2>&1 &); exec sleep 1000")
	var live []standin.Process
	eventually(t, "both sleep", func() bool {
		live = slices.DeleteFunc(r.Processes(id), func(p standin.Process) bool { return p.Command != "sleep 1000" })
		return len(live) == 2
	})
	return out, live
}

func allDead(t *testing.T, processes []standin.Process) {
	t.Helper()
	for _, p := range processes {
		if command, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", p.PID)); strings.HasPrefix(string(command), "sleep\x001000") {
			t.Errorf("process %d lives", p.PID)
		}
	}
}

func TestPauseFreezesAndKillEndsEveryProcessOfOneSandbox(t *testing.T) {
	onBoth(t, func(t *testing.T, start starter) {
		r := start(standin.Options{})
		id, bystander := r.seed(), r.seed()
		out, processes := escape(t, r, id)
		other, others := escape(t, r, bystander)
		defer other.Close()
		frozen := func(id string) int {
			return len(slices.DeleteFunc(r.Processes(id), func(p standin.Process) bool { return !p.Frozen }))
		}

		check(r.Pause(id))
		_, err := out.all()
		equal(t, err, io.ErrUnexpectedEOF)
		eventually(t, "both are frozen", func() bool { return frozen(id) >= 2 })
		equal(t, frozen(bystander), 0)
		check(r.Wake(id))
		equal(t, frozen(id), 0)

		check(r.Kill(id))
		allDead(t, processes)
		equal(t, r.has(id, "."), false)
		contains(t, r.Wake(id).Error(), "it is destroyed")
		equal(t, len(r.Processes(bystander)) >= 2, true)
		check(r.Close())
		allDead(t, others)
	})
}

func TestCommandOutlivesItsStream(t *testing.T) {
	onBoth(t, func(t *testing.T, start starter) {
		r := start(standin.Options{})
		id := r.seed()
		out := r.exec(id, "echo up; "+untilGo+"head -c 300000 /dev/zero && touch done")
		equal(t, out.first(), "up\n")
		check(out.Close())
		eventually(t, "the stream is gone", func() bool { return r.OpenStreams() == 0 })
		r.letGo(id)
		eventually(t, "the command ends", func() bool { return r.has(id, "done") })
	})
}

func TestStreamsAreCutAndSilenced(t *testing.T) {
	onBoth(t, func(t *testing.T, start starter) {
		r := start(standin.Options{})
		id := r.seed()
		r.SetFault(func(standin.Request) standin.Fault { return standin.Fault{CutStream: true, AfterBytes: 3} })
		text, err := r.exec(id, "echo abcdef").all()
		equal(t, []any{text, err}, []any{"abc", io.ErrUnexpectedEOF})

		r.SetFault(func(standin.Request) standin.Fault { return standin.Fault{SilenceStream: true, AfterBytes: 3} })
		byFault := r.exec(id, "printf one; echo more")
		equal(t, byFault.first(), "one")
		r.SetFault(nil)
		byHand := r.exec(id, "printf two; "+untilGo+"echo more")
		equal(t, byHand.first(), "two")
		r.SilenceStreams()
		r.letGo(id)
		eventually(t, "both commands end", func() bool { return len(r.Processes(id)) == 0 && r.OpenStreams() == 2 })
		r.CutStreams()
		for _, out := range []*output{byFault, byHand} {
			text, err := out.all()
			equal(t, []any{text, err}, []any{"", io.ErrUnexpectedEOF})
		}
	})
}

func TestFaultsDoOrSkipTheWork(t *testing.T) {
	onBoth(t, func(t *testing.T, start starter) {
		r := start(standin.Options{})
		for i, c := range []struct {
			fault        standin.Fault
			status, made int
		}{
			{standin.Fault{Status: 503}, 503, 0},
			{standin.Fault{Drop: true}, 0, 0},
			{standin.Fault{LoseReply: true}, 0, 1},
			{standin.Fault{LoseReply: true, Status: 504}, 504, 1},
			{standin.Fault{Delay: time.Millisecond}, 201, 1},
			{standin.Fault{Late: time.Millisecond}, 201, 1},
		} {
			before := len(r.Sandboxes())
			r.SetFault(func(standin.Request) standin.Fault { return c.fault })
			got, _ := r.try(t.Context(), r.create, r.createBody)
			equal(t, []int{i, got.status, len(r.Sandboxes()) - before}, []int{i, c.status, c.made})
			equal(t, r.Count(standin.CallCreate), i+1)
		}
	})
}

func TestLateWorkLandsAfterItsCallerLeftAndHungWorkNever(t *testing.T) {
	onBoth(t, func(t *testing.T, start starter) {
		r := start(standin.Options{})
		land := make(chan struct{})
		for _, fault := range []standin.Fault{{Hang: true}, {Delay: time.Hour}, {LateUntil: land}} {
			ctx, leave := context.WithCancel(t.Context())
			r.SetFault(func(standin.Request) standin.Fault { leave(); return fault })
			_, err := r.try(ctx, r.create, r.createBody)
			contains(t, err.Error(), "canceled")
		}
		r.SetFault(func(standin.Request) standin.Fault { return standin.Fault{LateUntil: land, Status: 504} })
		equal(t, r.do(r.create, r.createBody).status, 504)
		equal(t, len(r.Sandboxes()), 0)
		close(land)
		eventually(t, "both creates land", func() bool { return len(r.Sandboxes()) >= 2 })
		check(r.Close())
		equal(t, len(r.Sandboxes()), 2)
	})
}

func TestLimits(t *testing.T) {
	onBoth(t, func(t *testing.T, start starter) {
		r := start(standin.Options{})
		id := r.seed()
		r.set(func(s *standin.Switches) { s.MaxRunning, s.RateLimit, s.RateWindow = 1, 2, time.Hour })
		full := r.do(r.create, r.createBody)
		_, isMIOSA := r.controls.(*miosa.Server)
		equal(t, []any{full.status, full.header.Get("Retry-After") != ""}, []any{429, isMIOSA})
		check(r.Pause(id))
		equal(t, r.do(r.create, r.createBody).status, 201)
		throttled := r.do("GET /sandboxes/"+id, "")
		equal(t, []any{throttled.status, throttled.header.Get("Retry-After") != ""}, []any{429, true})
		last := r.Requests()[2]
		equal(t, []any{last.Call, last.Sandbox}, []any{standin.CallGet, id})
	})
}

func TestIdempotencyKeys(t *testing.T) {
	onBoth(t, func(t *testing.T, start starter) {
		r := start(standin.Options{})
		for i, ignored := range []bool{false, false, true} {
			r.set(func(s *standin.Switches) { s.IgnoreIdempotency = ignored })
			equal(t, r.do(r.create, r.createBody, "Idempotency-Key", "k1").status, 201)
			equal(t, len(r.Sandboxes()), []int{1, 1, 2}[i])
		}
		equal(t, string(r.Sandboxes()[0].CreateBody), r.createBody)
	})
}

func TestDeadlinesEndRuns(t *testing.T) {
	onBoth(t, func(t *testing.T, start starter) {
		r := start(standin.Options{})
		const ttl = 20 * time.Millisecond
		id := must(r.Seed(standin.Seed{TTL: ttl, PriorRuntime: time.Hour}))
		paused := func() bool { return r.truth(id).State == standin.StatePaused }
		eventually(t, "it pauses", paused)
		check(r.Wake(id))
		eventually(t, "it pauses again", paused)
		sb := r.truth(id)
		equal(t, len(sb.Runs), 2)
		if total := sb.RunningTime(); total < 2*ttl || total >= time.Hour || total != sb.Runs[0].Duration()+sb.Runs[1].Duration() {
			t.Fatalf("ran for %s in %v", total, sb.Runs)
		}
	})
}

func TestPersistedSandboxesSurviveARestart(t *testing.T) {
	onBoth(t, func(t *testing.T, start starter) {
		options := standin.Options{Dir: t.TempDir(), Persist: true}
		first := start(options)
		first.do(first.create, first.createBody, "Idempotency-Key", "k1")
		id := first.Sandboxes()[0].ID
		must(first.exec(id, "echo kept > file").all())
		check(first.Close())

		r := start(options)
		sb := r.truth(id)
		equal(t, []any{r.Key(), sb.State, sb.Runs[0].To.Equal(first.truth(id).Runs[0].To)}, []any{first.Key(), standin.StatePaused, true})
		contains(t, r.do(r.list, "").body, id)
		contains(t, r.do(r.create, r.createBody, "Idempotency-Key", "k1").body, id)
		check(r.Wake(id))
		equal(t, must(r.exec(id, "cat file").all()), "kept\n")
	})
}

func TestStateLeftByACrashCountsAsPausedAtItsLastSave(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	_, first := onE2B(t, standin.Options{Dir: dir, Persist: true})
	id, name := first.seed(), filepath.Join(dir, "e2b", "state.json")
	state := must(os.ReadFile(name))
	contains(t, string(state), id)
	check(first.Close())
	check(os.WriteFile(name, state, 0o600))
	_, r := onE2B(t, standin.Options{Dir: dir, Persist: true})
	equal(t, r.truth(id).Runs[0].To.Format(time.RFC3339Nano), reply{body: string(state)}.at("saved"))
	equal(t, r.do("GET /events/sandboxes", "").at("0.type"), "sandbox.lifecycle.paused")
	check(r.Close())

	check(os.WriteFile(name, []byte(`{"version":2}`), 0o600))
	_, err := e2b.New(standin.Options{Dir: dir, Persist: true})
	contains(t, err.Error(), "version 2")
}

func TestExecFuncReplacesProcesses(t *testing.T) {
	onBoth(t, func(t *testing.T, start starter) {
		r := start(standin.Options{Exec: func(ctx context.Context, c standin.Command) int {
			fmt.Fprint(c.Stdout, c.Script)
			if c.Script == "wait" {
				<-ctx.Done()
			}
			return 0
		}})
		id := r.seed()
		equal(t, must(r.exec(id, "echo 'a b'").all()), "echo 'a b'")
		waiting := r.exec(id, "wait")
		defer waiting.Close()
		equal(t, []string{waiting.first(), r.Home(id)}, []string{"wait", ""})
		check(r.Close())
	})
}

// BenchmarkListRunning should take the same time for a page at either size.
func BenchmarkListRunning(b *testing.B) {
	options := standin.Options{Exec: func(context.Context, standin.Command) int { return 0 }}
	for _, n := range []int{1_000, 100_000} {
		_, m := onMIOSA(b, options)
		_, e := onE2B(b, options)
		for i := range n {
			seed := standin.Seed{UserID: fmt.Sprint(i), Metadata: map[string]string{"d": "x", "u": fmt.Sprint(i)}, Paused: i%10 != 0}
			must(m.Seed(seed))
			must(e.Seed(seed))
		}
		for name, r := range map[string]rig{"miosa": m, "e2b": e} {
			b.Run(fmt.Sprintf("%s/%d", name, n), func(b *testing.B) {
				for b.Loop() {
					r.do(r.list+"?state=running&limit=100&metadata=d%3Dx", "")
				}
			})
		}
	}
}

// BenchmarkOpenStreams reports the memory of 5,000 open streams, their client's included.
func BenchmarkOpenStreams(b *testing.B) {
	const streams = 5_000
	inUse := func() float64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return float64(stats.HeapInuse + stats.StackInuse)
	}
	for b.Loop() {
		_, r := onE2B(b, standin.Options{Exec: func(ctx context.Context, _ standin.Command) int { <-ctx.Done(); return 0 }})
		before, open := inUse(), make([]*output, streams)
		for i := range open {
			open[i] = r.exec(r.seed(), "wait")
		}
		b.ReportMetric((inUse()-before)/streams, "B/stream")
		check(r.Close())
		for _, out := range open {
			check(out.Close())
		}
	}
}
