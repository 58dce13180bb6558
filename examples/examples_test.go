// Package examples_test runs the examples against a real consumer, as an agent
// under the shipped permissions. Those that need more than Go are behind the
// build tag "examples", and are run by the steps in .ci/steps.
package examples_test

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

func TestMain(m *testing.M) {
	for _, user := range []string{"AGENT", "CONSUMER", "SETTLER", "FINANCE", "IMPORTER"} {
		if err := os.Setenv("NATS_"+user+"_PASSWORD", "example"); err != nil {
			panic(err)
		}
	}
	testenv.Main(m)
}

// story is what every example prints.
var story = regexp.MustCompile(`(?s)miosa:\S+\n.*tick 1\n.*tick 2\n.*tick 3\n.*cancelled\n(cost: )?(\$0\.0*)?[1-9]\d*( micros)?\n$`)

func tellsTheStory(t *testing.T, program string, args ...string) {
	t.Helper()
	url := testenv.NATS(t, testenv.ConfigFile("../deploy/nats.conf")).URL()
	as := func(user string) string { return strings.Replace(url, "//", "//"+user+":example@", 1) }
	rig.New(t, rig.Options{NATSURL: as("consumer")}).Consumer()
	p := testenv.Start(t, program, []string{"NATS_URL=" + as("agent")}, args...)
	if code := p.Wait(); code != 0 || !story.MatchString(p.Stdout()) {
		t.Fatalf("exit code %d, after printing:\n%s", code, p.Output())
	}
	t.Log(p.Output())
}

func TestGo(t *testing.T) { tellsTheStory(t, testenv.Build(t, "./go")) }
