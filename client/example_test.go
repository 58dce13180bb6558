package client_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/client"
)

func Example() {
	ctx := context.Background()
	nc, err := nats.Connect(os.Getenv("NATS_URL"), nats.MaxReconnects(-1))
	if err != nil {
		log.Fatal(err)
	}
	s, err := client.New(nc).Acquire(ctx, "ada", client.SessionOptions{Budget: new(50 * client.Cent)})
	if err != nil {
		log.Fatal(err)
	}
	result, err := s.Exec(ctx, client.Command{Line: "uname -a"}, client.Output{Stdout: os.Stdout, Stderr: os.Stderr})
	if err != nil {
		log.Fatal(err)
	}
	cost, err := s.Release(ctx)
	fmt.Println(result.Exec.Status, "for $"+cost.TotalMicros.USD(), err)
}

// A caller that stores the command's ID and its output can be restarted at any point.
func ExampleSession_Exec_restart() {
	var c *client.Client // from client.New

	file, err := os.OpenFile("build.log", os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		log.Fatal(err)
	}
	have, _ := file.Seek(0, io.SeekEnd)
	result, err := c.Session("ada", "run-17").Exec(context.Background(),
		client.Command{ID: "run-17-build", Line: "make 2>&1"}, client.Output{Stdout: file, StdoutFrom: have})
	switch {
	case errors.Is(err, client.ErrOutcomeUnknown):
		fmt.Println("it may have run; look before running it again")
	case err != nil:
		log.Fatal(err)
	default:
		fmt.Println(result.Exec.Status)
	}
}

func ExampleSession_Terminal() {
	var s *client.Session // from Client.Acquire

	term, err := s.Terminal(context.Background(), client.TerminalOptions{Cols: 120, Rows: 40})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Fprintln(term, "top -n 1; exit")
	_, err = io.Copy(os.Stdout, term)
	if err = errors.Join(err, term.Close()); err != nil {
		log.Fatal(err)
	}
}
