//go:build examples

package examples_test

import (
	"os"
	"regexp"
	"testing"
)

// The script is the manual's own text, so the two cannot drift apart.
func TestNATSCLI(t *testing.T) {
	manual, err := os.ReadFile("../docs/clients.md")
	if err != nil {
		t.Fatal(err)
	}
	script := regexp.MustCompile("(?s)\n## The nats CLI\n.*?```bash\n(.*?)```").FindSubmatch(manual)
	if script == nil {
		t.Fatal("docs/clients.md has no bash block under the heading The nats CLI")
	}
	tellsTheStory(t, "bash", "-euo", "pipefail", "-c", string(script[1]))
}
