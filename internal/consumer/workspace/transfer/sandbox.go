package transfer

import (
	"bytes"
	"cmp"
	"context"
	"embed"
	"errors"
	"fmt"
	"io"
	"maps"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/providers"
)

//go:embed scripts/*.sh
var scriptFiles embed.FS

var (
	birthScript  = script("list", "birth")
	scanScript   = script("list", "scan")
	finishScript = script("finish")
	applyScript  = script("apply")
)

func script(names ...string) string {
	var text strings.Builder
	for _, name := range append([]string{"base"}, names...) {
		part, err := scriptFiles.ReadFile("scripts/" + name + ".sh")
		if err != nil {
			panic(err)
		}
		text.Write(part)
	}
	return text.String()
}

const (
	// scriptTimeout bounds one script. A sandbox that has gone silent is noticed much sooner.
	scriptTimeout = 15 * time.Minute
	maxReport     = 1 << 20
)

// report is what a script printed: lines of a key, a space and a value.
type report map[string][]string

func (r report) text(key string) string { return strings.Join(r[key], " ") }

func (r report) has(key string) bool { return len(r[key]) > 0 }

// number gives 0 for what is missing, damaged or negative.
func number(text string) (n int64) {
	_, _ = fmt.Sscan(text, &n)
	return max(n, 0)
}

type boundedBuffer struct{ buffer bytes.Buffer }

func (b *boundedBuffer) Write(p []byte) (int, error) {
	b.buffer.Write(p[:min(len(p), maxReport-b.buffer.Len())])
	return len(p), nil
}

// run sends one request.
func (j *Job) run(ctx context.Context, text string, arguments map[string]string) (report, error) {
	if err := j.Record.Proceed(ctx); err != nil {
		return nil, err
	}
	env := map[string]string{"ATTEMPT": j.Attempt, "LINEAGE": j.Lineage, "STORED": j.Stored.Attempt, "STORED_SEEN": j.Stored.Seen}
	maps.Copy(env, arguments)
	var out boundedBuffer
	err := j.Box.RunScript(ctx, guest.Script{Text: text, Env: env, Stdout: &out, Timeout: scriptTimeout})
	if failed, ok := errors.AsType[*guest.ScriptError](err); ok {
		// Only the script's own last words are passed on. A tool's may name the user's files, and would reach the log.
		_, reason, _ := strings.Cut(failed.Stderr, "sandmeter: ")
		return nil, &ScriptError{Reason: printable(cmp.Or(reason, fmt.Sprint("a script in the sandbox ended with code ", failed.Code)))}
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoAnswer, err)
	}
	r := report{}
	for line := range strings.Lines(out.buffer.String()) {
		key, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " ")
		r[key] = append(r[key], value)
	}
	return r, nil
}

// ScriptError means that the sandbox answered, and cannot do what was asked.
type ScriptError struct{ Reason string }

func (e *ScriptError) Error() string { return e.Reason }

// printable bounds words that come from a sandbox.
func printable(text string) string { return fmt.Sprintf("%.200s", strings.ToValidUTF8(text, "?")) }

func (j *Job) files() (providers.FileStreamer, error) {
	files, ok := j.Box.Provider.(providers.FileStreamer)
	if !ok {
		return nil, fmt.Errorf("%s has no route for raw files", j.Box.Provider.Name())
	}
	return files, nil
}

// download gives a staged file to read, which is called again if the provider fails in passing.
func (j *Job) download(ctx context.Context, name string, read func(context.Context, io.Reader) error) error {
	files, err := j.files()
	if err != nil {
		return err
	}
	return providers.RetryErr(ctx, func(ctx context.Context) error {
		if err := j.Record.Proceed(ctx); err != nil {
			return err
		}
		ctx, watch := watchProgress(ctx, "the sandbox")
		defer watch.stop()
		content, err := files.ReadFile(ctx, j.Box.ID, j.stage+"/"+name)
		if err == nil {
			defer content.Close()
			err = read(ctx, watch.reader(content))
		}
		return watch.explain(err)
	})
}

func (j *Job) upload(ctx context.Context, files providers.FileStreamer, name string, content []byte) error {
	return providers.RetryErr(ctx, func(ctx context.Context) error {
		if err := j.Record.Proceed(ctx); err != nil {
			return err
		}
		ctx, watch := watchProgress(ctx, "the sandbox")
		defer watch.stop()
		return watch.explain(files.WriteFile(ctx, j.Box.ID, j.stage+"/"+name, watch.reader(bytes.NewReader(content)), int64(len(content))))
	})
}
