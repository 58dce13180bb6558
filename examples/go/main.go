// Command go shows the Go client: a session, a file, streamed output, a cancel and the cost.
//
//	NATS_URL=nats://127.0.0.1:4222 go run ./examples/go
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/client"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) (err error) {
	nc, err := nats.Connect(cmp.Or(os.Getenv("NATS_URL"), nats.DefaultURL), nats.MaxReconnects(-1))
	if err != nil {
		return err
	}
	defer nc.Close()

	s, err := client.New(nc).Acquire(ctx, "ada", client.SessionOptions{Budget: new(50 * client.Cent)})
	if err != nil {
		return err
	}
	fmt.Println("sandbox:", s.Sandbox().Identity)
	defer func() {
		cost, releaseErr := s.Release(ctx)
		if err = errors.Join(err, releaseErr); releaseErr == nil {
			fmt.Printf("cost: $%s\n", cost.TotalMicros.USD())
		}
	}()

	if _, err := s.Upload(ctx, "count.sh", strings.NewReader(`for i in $(seq "$1"); do echo "tick $i"; sleep 0.2; done`)); err != nil {
		return err
	}
	if _, err := s.Exec(ctx, client.Command{Line: "bash count.sh 3"}, client.Output{Stdout: os.Stdout, Stderr: os.Stderr}); err != nil {
		return err
	}

	// When the context ends, so does the command in the sandbox.
	short, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	result, err := s.Exec(short, client.Command{Line: "sleep 600"}, client.Output{})
	if result == nil || !result.OK {
		return err
	}
	fmt.Println("status:", result.Exec.Status)
	return nil
}
