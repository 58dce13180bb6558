package conformance

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/sandmeter/sandmeter/internal/providers"
)

// checkRawFiles sends the largest piece that workspaces would, and reads back a file of twice that size.
func checkRawFiles(ctx context.Context, t *trial) error {
	files, offered := t.Provider.(providers.FileStreamer)
	if !offered {
		return ErrNotOffered
	}
	content := everyByte(int(min(files.MaxWrite(), 8<<20)) / 256)
	if err := files.WriteFile(ctx, t.ID, t.name+"/a b&c", strings.NewReader(content), int64(len(content))); err != nil {
		return err
	}
	if err := t.expect(ctx, t.job(`cat 'a b&c' 'a b&c' >'twice +%'`), outcome{}); err != nil {
		return err
	}
	file, err := files.ReadFile(ctx, t.ID, t.dir+"/twice +%")
	if err != nil {
		return err
	}
	defer file.Close()
	if got, err := io.ReadAll(file); err != nil || string(got) != content+content {
		return errors.Join(err, fmt.Errorf("%d bytes came back, which are not the %d that were sent", len(got), 2*len(content)))
	}
	_, missing := files.ReadFile(ctx, t.ID, t.dir+"/absent")
	short := files.WriteFile(ctx, t.ID, t.name+"/short", strings.NewReader("abc"), 4)
	return errors.Join(expectError("reading a missing file", missing, providers.ErrNoFile), expectError("sending too little", short, io.ErrUnexpectedEOF))
}
