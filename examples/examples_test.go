// Package examples_test runs the examples against a real consumer, as an agent
// under the shipped permissions. Those that need more than Go are behind the
// build tag "examples", and are run by the steps in .ci/steps.
package examples_test

import (
	"regexp"
	"slices"
	"testing"

	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

func TestMain(m *testing.M) {
	testenv.SetNATSPasswords()
	testenv.Main(m)
}

// onMIOSA stands in for the rollout flag, which counts only if it is read within 500 ms.
const onMIOSA = "CLOUD_SANDBOX_PROVIDER=miosa"

// story is what every example prints.
var story = regexp.MustCompile(`(?s)miosa:\S+\n.*tick 1\n.*tick 2\n.*tick 3\n.*cancelled\n(cost: )?(\$0\.0*)?[1-9]\d*( micros)?\n$`)

// deploy starts a consumer, and gives the settings of an agent of its.
func deploy(t *testing.T) []string {
	as := testenv.ShippedNATS(t, "../deploy/nats.conf")
	r := rig.New(t, rig.Options{NATSURL: as("consumer")})
	r.Consumer(onMIOSA)
	return slices.Concat(r.MIOSA.Env(), r.E2B.Env(), r.PostHog.Env(), []string{"NATS_URL=" + as("agent")})
}

func tellsTheStory(t *testing.T, program string, args ...string) {
	t.Helper()
	p := testenv.Start(t, program, deploy(t), args...)
	if code := p.Wait(); code != 0 || !story.MatchString(p.Stdout()) {
		t.Fatalf("exit code %d, after printing:\n%s", code, p.Output())
	}
	t.Log(p.Output())
}

func TestGo(t *testing.T) { tellsTheStory(t, testenv.Build(t, "./go")) }
