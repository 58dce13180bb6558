//go:build examples

package examples_test

import (
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

var installed = flag.String("installed", "", "absolute path of a folder where the package is installed, and its tests and the example are compiled")

func TestTypeScriptExample(t *testing.T) {
	t.Parallel()
	tellsTheStory(t, "node", filepath.Join(*installed, "example", "dist", "agent.js"))
}

func TestTypeScriptPackage(t *testing.T) {
	t.Parallel()
	files, _ := filepath.Glob(filepath.Join(*installed, "test", "dist", "*.test.js"))
	if len(files) == 0 {
		t.Fatal("there are no compiled tests; run .ci/steps/typescript")
	}
	for _, file := range files {
		t.Run(filepath.Base(file), func(t *testing.T) {
			t.Parallel()
			p := testenv.Start(t, "node", append(deploy(t), "SANDMETER="+testenv.Build(t, "sandmeter")), "--test-reporter=spec", file)
			select {
			case <-p.Done():
			case <-time.After(4 * testenv.Patience):
				t.Fatal("the tests did not end, or something that they used keeps Node from exiting")
			}
			if p.Wait() != 0 {
				t.FailNow()
			}
			t.Log(p.Stdout())
		})
	}
}

// The agent is the guide's own text, so the two cannot drift apart.
func TestTypeScriptFirstAgent(t *testing.T) {
	t.Parallel()
	guide, err := os.ReadFile("../docs/first-agent.md")
	must(t, err)
	var code []byte
	for _, block := range regexp.MustCompile("(?s)\n```js\n(.*?)```").FindAllSubmatch(guide, -1) {
		code = append(code, block[1]...)
	}
	agentFile, prompts := filepath.Join(*installed, "agent.mjs"), filepath.Join(t.TempDir(), "prompts")
	must(t, os.WriteFile(agentFile, code, 0o600))
	must(t, syscall.Mkfifo(prompts, 0o600))
	keyboard, err := os.OpenFile(prompts, os.O_RDWR, 0)
	must(t, err)

	outside := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { t.Errorf("a request for %s left the stack", r.URL) }))
	defer outside.Close()
	env := []string{"SANDMETER_HOME=" + t.TempDir(), onMIOSA}
	for _, name := range []string{"MIOSA_BASE_URL", "E2B_API_URL", "E2B_SANDBOX_URL", "POSTHOG_HOST"} {
		env = append(env, name+"="+outside.URL)
	}
	sandmeter := testenv.Build(t, "sandmeter")
	up := testenv.Start(t, sandmeter, env, "up")
	defer func() { up.Interrupt(); up.Wait() }()
	script, err := filepath.Abs("typescript/scripted-model.mjs")
	must(t, err)
	settings := []string{await(t, up, `NATS_URL=\S+`), await(t, testenv.Start(t, "node", nil, script), `MODEL_URL=\S+`)}
	agent := testenv.Start(t, "bash", settings, "-c", `exec node "$0" <"$1"`, agentFile, prompts)

	fmt.Fprintln(keyboard, "Make a page that says hello, test it, and serve it.")
	servesThePage(t, await(t, agent, `(?s)exit 1.*exit 0.*\ncurl [^\n]*\n.*Saved`))
	if code := testenv.Start(t, sandmeter, env, "provider", "break", "miosa").Wait(); code != 0 {
		t.Fatalf("provider break exited with %d", code)
	}
	fmt.Fprintln(keyboard, "Test it again, and serve it.")
	servesThePage(t, await(t, agent, `(?s)Moved to e2b:\S+ with the files of.*exit 0.*\ncurl [^\n]*\n.*Saved`))
	must(t, keyboard.Close())
	await(t, agent, `miosa: \$0\.0*[1-9]\d*\ne2b: \$0\.0*[1-9]\d*\ntotal: \$0\.0*[1-9]\d*\n`)
	if code := agent.Wait(); code != 0 {
		t.Fatalf("the agent exited with %d", code)
	}
	t.Log(agent.Output())
}

// servesThePage runs the last curl line that the agent has printed.
func servesThePage(t *testing.T, transcript string) {
	t.Helper()
	line, _, _ := strings.Cut(transcript[strings.LastIndex(transcript, "\ncurl ")+1:], "\n")
	curl := testenv.Start(t, "bash", nil, "-c", line)
	if curl.Wait(); !strings.Contains(curl.Stdout(), "<h1>Hello</h1>") {
		t.Fatalf("%s gave:\n%s", line, curl.Output())
	}
}

// await gives the first match of a pattern in a program's output.
func await(t *testing.T, p *testenv.Process, pattern string) string {
	t.Helper()
	re := regexp.MustCompile(pattern)
	testenv.Eventually(t, "output like "+pattern, func() bool { return re.MatchString(p.Stdout()) })
	return re.FindString(p.Stdout())
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
