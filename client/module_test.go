package client_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func TestAnotherModuleBuildsWithNothingButNATS(t *testing.T) {
	t.Parallel()
	root, err := filepath.Abs("..")
	check(t, err)
	read := func(name string) string {
		content, err := os.ReadFile(filepath.Join(root, name))
		check(t, err)
		return string(content)
	}
	// Our own requirements and sums keep the build off the network.
	const ours = "github.com/sandmeter/sandmeter"
	dir := t.TempDir()
	for name, content := range map[string]string{
		"go.mod":  strings.Replace(read("go.mod"), ours, "example.com/agent", 1) + "\nrequire " + ours + " v0.0.0\nreplace " + ours + ` => "` + root + `"` + "\n",
		"go.sum":  read("go.sum"),
		"main.go": read("examples/go/main.go"),
	} {
		check(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
	}
	goTool := func(args ...string) string {
		cmd := exec.CommandContext(t.Context(), "go", args...)
		cmd.Dir, cmd.Env = dir, append(os.Environ(), "GOWORK=off", "GOPROXY=off")
		out, err := cmd.CombinedOutput()
		if err != nil {
			t.Fatalf("go %s: %v\n%s", args[0], err, out)
		}
		return string(out)
	}
	goTool("build", "-buildvcs=false", "-o", "agent", ".")
	packages := goTool("list", "-buildvcs=false", "-deps", ".")
	if !strings.Contains(packages, ours+"/client\n") {
		t.Fatalf("the client is not among:\n%s", packages)
	}
	for name := range strings.Lines(packages) {
		internal := strings.HasPrefix(name, ours+"/internal/") && name != ours+"/internal/events\n"
		if internal || strings.Contains(name, "nats-server") || strings.Contains(name, "jackc") {
			t.Errorf("importing the client builds %s", name)
		}
	}
}
