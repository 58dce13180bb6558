// Command withe2b runs a program against a fresh E2B stand-in, whose address
// and key it puts in the program's environment.
//
// It fails if the program does, makes no sandbox, or leaves one behind.
package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	e2bstandin "github.com/sandmeter/sandmeter/internal/stack/standin/e2b"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "withe2b:", err)
		os.Exit(1)
	}
}

func run(args []string) (err error) {
	if len(args) == 0 {
		return errors.New("usage: withe2b PROGRAM [ARG...]")
	}
	e2b, err := e2bstandin.New(standin.Options{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, e2b.Close()) }()

	cmd := exec.Command(args[0], args[1:]...)
	// No setting of the caller's may send the program to a real account.
	cmd.Env = append(e2b.Env(), "PATH="+os.Getenv("PATH"))
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%s: %w", args[0], err)
	}
	sandboxes := e2b.Sandboxes()
	if len(sandboxes) == 0 {
		return errors.New("the program made no sandbox")
	}
	for _, sb := range sandboxes {
		if sb.State != standin.StateDestroyed {
			return fmt.Errorf("the program left sandbox %s %s", sb.ID, sb.State)
		}
	}
	return nil
}
