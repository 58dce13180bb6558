package testenv

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"
)

var (
	buildsMu sync.Mutex
	builds   = map[string]func() (string, error){}

	// packageDir is taken before any test can change directory.
	packageDir, _ = os.Getwd()
)

// Build compiles a program, once for each test binary, and returns its path. It
// takes a name under cmd/, an import path, or a path relative to the test's package.
func Build(t testing.TB, program string) string {
	t.Helper()
	requireMain(t)
	if !strings.ContainsAny(program, "./") {
		program = "github.com/sandmeter/sandmeter/cmd/" + program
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
	// Leaving out debug information halves the time to link; stack traces keep their names.
	cmd := exec.CommandContext(ctx, "go", "build", "-buildvcs=false", "-ldflags=-w", "-o", path, pkg)
	cmd.Dir = packageDir
	if output, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build %s: %w\n%s", pkg, err, output)
	}
	return path, nil
}
