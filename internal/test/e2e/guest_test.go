package e2e

import (
	"bytes"
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

func TestCommandThatPutsBackAnEarlierHomeRunsOnce(t *testing.T) {
	w := setup(t)
	box := w.OK(s1.Acquire(events.E2B)).Sandbox
	w.OK(s1.Exec(`cp -a ~ "$TMPDIR/earlier"`))
	id := w.Send(s1.Exec(`echo >>"$TMPDIR/runs"; echo >up; ` + untilGo + `; find ~ -mindepth 1 -delete; cp -a "$TMPDIR/earlier/." ~; cp "$TMPDIR/runs" ~; exit 3`))
	testenv.Eventually(t, "the command to run", func() bool { return w.file(box, "up") != "" })
	w.consumer.Kill()
	w.letGo(box)
	w.waitNoProcess(box)
	w.Consumer()
	equal(t, "the exit code", *w.ended(w.Result(id), events.StatusExited).ExitCode, 3)
	equal(t, "runs", w.file(box, "runs"), "\n")
}

func TestWorkGoesOnWhateverMIOSADoesWithEnv(t *testing.T) {
	t.Parallel()
	for name, set := range map[string]func(*miosa.Switches){
		"dropped": func(s *miosa.Switches) { s.DropEnv = true },
		"refused": func(s *miosa.Switches) { s.MaxEnvValue = 4096 },
		"cut":     func(s *miosa.Switches) { s.MaxEnvValue, s.CutEnvValues = 4096, true },
	} {
		t.Run(name, func(t *testing.T) {
			w := setup(t)
			w.MIOSA.Set(set)
			box := w.OK(s1.Acquire(events.MIOSA)).Sandbox
			equal(t, "the provider", box.Provider, events.MIOSA)

			// Each of these is too large for a shell line, and so is uploaded.
			content := bytes.Repeat([]byte("0123456\n"), events.MaxStdinBytes/8)
			w.OK(&events.FileWrite{AtPath: s1.At("f"), Content: content})
			compare := s1.Exec("cmp f - && echo same")
			compare.Stdin = content
			equal(t, "the comparison", w.OK(compare).Exec.Stdout, "same\n")

			count := s1.Exec(`echo >>runs; printf %s "$A" | wc -c; ls -A`)
			count.Env = events.Env{"A": strings.Repeat("it's ж\n", 1000)}
			equal(t, "the output", w.OK(count).Exec.Stdout, "8000\nf\nruns\n")
			equal(t, "runs", w.file(box, "runs"), "\n")
		})
	}
}
