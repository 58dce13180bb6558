package testenv

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

const module = "github.com/sandmeter/sandmeter"

var (
	buildsMu sync.Mutex
	builds   = map[string]func() (string, error){}

	// packageDir is taken before any test can change directory.
	packageDir, _ = os.Getwd()
)

// Build compiles a program, once for each test binary, and returns its path. It
// takes a name under cmd/, an import path, or a path relative to the test's package.
// Under -race the program has the race detector too, and under .ci/coverage it is counted.
func Build(t testing.TB, program string) string {
	t.Helper()
	requireMain(t)
	if !strings.ContainsAny(program, "./") {
		program = module + "/cmd/" + program
	}
	buildsMu.Lock()
	once := builds[program]
	if once == nil {
		once = sync.OnceValues(func() (string, error) { return build(program) })
		builds[program] = once
	}
	buildsMu.Unlock()
	path, err := once()
	must(t, err)
	return path
}

func build(pkg string) (string, error) {
	dir, err := os.MkdirTemp(sharedDir, "bin-")
	if err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	defer cancel()
	path := filepath.Join(dir, filepath.Base(filepath.Join(packageDir, pkg)))
	// Unlike go build, go run keeps the linked program in the build cache, for the next package's tests. It is copied instead of run.
	args := slices.Concat([]string{"run", "-buildvcs=false", "-exec", "cp"}, instrumentation(), []string{pkg, path})
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Dir = packageDir
	if output, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build %s: %w\n%s", pkg, err, output)
	}
	return path, nil
}

// coverDir is where built programs leave their coverage, or "" if it is not being measured.
func coverDir() string { return os.Getenv("SANDMETER_COVERDIR") }

// instrumentation gives the build flags that make a program as watchful as this test binary.
func instrumentation() (flags []string) {
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		flags = append(flags, "-race")
	}
	if coverDir() != "" {
		flags = append(flags, "-covermode=atomic", "-coverpkg="+module+"/...")
	}
	return flags
}
