package conformance

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
)

func checkProbe(ctx context.Context, t *trial) error {
	facts, err := t.Probe(ctx)
	if err != nil {
		return err
	}
	if facts.Epoch == "" || facts.Epoch != t.facts.Epoch {
		return fmt.Errorf("the spool's epoch went from %q to %q", t.facts.Epoch, facts.Epoch)
	}
	job := t.job(`printf '|%s' "$PWD" "$HOME" "${BASH_VERSION%%[!0-9.]*}"`)
	job.Cwd = ""
	return t.expect(ctx, job, outcome{stdout: "|" + facts.Home + "|" + facts.Home + "|" + facts.Tools["bash"]})
}

func checkMetrics(ctx context.Context, t *trial) error {
	busy := t.job(`touch up; while :; do :; done`)
	busy.Background = true
	if _, err := t.Start(ctx, busy, &transcript{}); err != nil {
		return err
	}
	if err := t.awaitFile(ctx, t.dir+"/up"); err != nil {
		return err
	}
	s, err := t.Sample(ctx)
	if err == nil && (s.CPUPercent <= 0 || s.MemoryPercent <= 0 || max(s.CPUPercent, s.MemoryPercent, s.DiskPercent) > 100) {
		return fmt.Errorf("a busy sandbox shows %+v", s)
	}
	return err
}

func checkFiles(ctx context.Context, t *trial) error {
	folder, name := t.name+"/new folder", "-"+awkward
	path, content := folder+"/"+name, everyByte(events.MaxFileChunk/256)
	if _, err := t.WriteFile(ctx, path, []byte(content), nil); err != nil {
		return err
	}
	if err := t.expectFile(ctx, path, content); err != nil {
		return err
	}
	if size, err := t.WriteFile(ctx, path, []byte("tail"), new(int64(len(content)))); err != nil || size != int64(len(content))+4 {
		return errors.Join(err, fmt.Errorf("after a second piece the size is %d, want %d", size, len(content)+4))
	}
	if part, _, err := t.ReadFile(ctx, path, int64(len(content))-1, 3); err != nil || string(part) != "\xffta" {
		return errors.Join(err, fmt.Errorf("a read across two pieces gave %q", part))
	}
	if err := t.expect(ctx, t.job(`cd 'new folder' && chmod 750 ./* && tail -c 4 ./*`), outcome{stdout: "tail"}); err != nil {
		return err
	}
	if _, err := t.WriteFile(ctx, path, []byte("short"), nil); err != nil {
		return err
	}
	if err := t.expect(ctx, t.job(`cd 'new folder' && stat -c %a ./* && cat ./*`), outcome{stdout: "750\nshort"}); err != nil {
		return err
	}
	files, truncated, err := t.ListFiles(ctx, folder)
	if err != nil || truncated || len(files) != 1 || files[0].Name != name || files[0].Type != events.TypeFile ||
		files[0].Size != 5 || time.Since(files[0].ModifiedAt).Abs() > 24*time.Hour {
		return errors.Join(err, fmt.Errorf("the folder is listed as %+v", files))
	}
	return errors.Join(t.RemoveFile(ctx, folder), t.expect(ctx, t.job(`test -e 'new folder'`), outcome{code: 1}))
}

func checkFileErrors(ctx context.Context, t *trial) error {
	absent := t.dir + "/absent"
	_, _, read := t.ReadFile(ctx, absent, 0, 1)
	_, _, listed := t.ListFiles(ctx, absent)
	_, _, readFolder := t.ReadFile(ctx, t.dir, 0, 1)
	_, wroteFolder := t.WriteFile(ctx, t.dir, nil, nil)
	return errors.Join(
		expectError("reading a missing file", read, errNotFound),
		expectError("listing a missing folder", listed, errNotFound),
		expectError("removing a missing file", t.RemoveFile(ctx, absent), errNotFound),
		expectError("reading a folder", readFolder, errInvalid),
		expectError("writing a folder", wroteFolder, errInvalid),
	)
}
