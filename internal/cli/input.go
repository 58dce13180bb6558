package cli

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/client/shell"
	"github.com/sandmeter/sandmeter/internal/events"
)

// input is the standard input of `run -i`. The zero value is none.
type input struct {
	// small is all of it, if that fits in a command. Otherwise it is in file, which has no name.
	small []byte
	file  *os.File
	size  int64
}

func readInput(ctx context.Context, r io.Reader) (input, error) {
	// Nothing can interrupt the read, so after a signal it ends with the process.
	var in input
	done := make(chan error, 1)
	go func() { done <- in.read(r) }()
	select {
	case <-ctx.Done():
		return input{}, context.Cause(ctx)
	case err := <-done:
		if err != nil {
			in.close()
			return input{}, fmt.Errorf("read standard input: %w", err)
		}
		return in, nil
	}
}

func (in *input) read(r io.Reader) error {
	head, err := io.ReadAll(io.LimitReader(r, events.MaxStdinBytes+1))
	if err != nil || len(head) <= events.MaxStdinBytes {
		in.small = head
		return err
	}
	if in.file, err = os.CreateTemp("", "sandmeter-stdin-"); err != nil {
		return err
	}
	if err := os.Remove(in.file.Name()); err != nil {
		return err
	}
	in.size, err = io.Copy(in.file, io.MultiReader(bytes.NewReader(head), r))
	return err
}

func (in *input) close() {
	if in.file != nil {
		_ = in.file.Close() // nothing in it is needed any more
	}
}

// exec runs a command with this input. A large one goes ahead, to a file that checkpoints leave out.
func (in *input) exec(ctx context.Context, session *client.Session, command client.Command, to client.Output) (*client.Result, error) {
	if in.file == nil {
		command.Stdin = in.small
		return session.Exec(ctx, command, to)
	}
	staged := path.Join(session.Sandbox().Capabilities.Home, ".cache", ".sandmeter-stdin-"+client.NewID())
	bar := newProgress("sending standard input")
	_, err := session.WriteFile(ctx, staged, bar.reader(io.NewSectionReader(in.file, 0, in.size), in.size), 0o600)
	bar.clear()
	if err != nil {
		return nil, err
	}
	// On the command's own first line, so that the numbers in bash's errors stay right.
	command.Line = fmt.Sprintf("exec <%[1]s || exit %d; command -p rm -f %[1]s; %[3]s", shell.Quote(staged), exitNoStatus, command.Line)
	result, err := session.Exec(ctx, command, to)
	// The command has removed the file, unless it never started or its first line was not valid.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), grace)
	defer cancel()
	if err := session.Remove(ctx, staged); err != nil && !errors.Is(err, client.ErrNotFound) && (result == nil || result.Exec == nil) {
		note("%s may be left in the sandbox: %v", staged, err)
	}
	return result, err
}
