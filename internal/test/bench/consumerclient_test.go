package bench_test

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

const inFlight = 64

// caller is the client of both the consumer and the bare worker. Only its subjects differ.
type caller struct {
	js                   jetstream.JetStream
	queue, commandPrefix string
	// waiting holds a chan []byte under the ID of each command that has no result yet.
	waiting sync.Map
}

func newCaller(b *testing.B, js jetstream.JetStream, queue, commandPrefix, resultPrefix string) *caller {
	c := &caller{js: js, queue: queue, commandPrefix: commandPrefix}
	_, err := js.Conn().Subscribe(resultPrefix+"*", func(msg *nats.Msg) {
		if answer, ok := c.waiting.LoadAndDelete(strings.TrimPrefix(msg.Subject, resultPrefix)); ok {
			answer.(chan []byte) <- msg.Data
		}
	})
	must(b, err)
	return c
}

// send returns once JetStream has accepted the command, to which it gives a new ID.
func (c *caller) send(ctx context.Context, command events.Command) (<-chan []byte, error) {
	command.Head().ID = rand.Text()
	body, err := events.Marshal(command)
	if err != nil {
		return nil, err
	}
	answer := make(chan []byte, 1)
	c.waiting.Store(command.Head().ID, answer)
	ctx, cancel := context.WithTimeout(ctx, testenv.Patience)
	defer cancel()
	_, err = c.js.Publish(ctx, c.commandPrefix+string(command.Op()), body)
	return answer, err
}

// awaitResult fails unless the result is ok.
func awaitResult(answer <-chan []byte) (result events.Result, err error) {
	select {
	case body := <-answer:
		if err = json.Unmarshal(body, &result); err == nil && !result.OK {
			err = fmt.Errorf("a command failed: %s", body)
		}
		return result, err
	case <-time.After(testenv.Patience):
		return result, fmt.Errorf("a command had no result after %s", testenv.Patience)
	}
}

func (c *caller) call(ctx context.Context, command events.Command) (events.Result, error) {
	answer, err := c.send(ctx, command)
	if err != nil {
		return events.Result{}, err
	}
	return awaitResult(answer)
}

func (c *caller) do(ctx context.Context, command events.Command) error {
	_, err := c.call(ctx, command)
	return err
}

func (c *caller) usage(ctx context.Context, s rig.Session) error {
	result, err := c.call(ctx, s.Usage())
	if err == nil && (result.Cost == nil || len(result.Cost.BySandbox) != 1) {
		return fmt.Errorf("usage gave the cost %+v, want that of one sandbox", result.Cost)
	}
	return err
}

func (c *caller) execTrue(ctx context.Context, s rig.Session) error {
	result, err := c.call(ctx, s.Exec("true"))
	if err == nil && (result.Exec == nil || result.Exec.Status != events.StatusExited) {
		return fmt.Errorf("exec true gave %+v", result.Exec)
	}
	return err
}

// drain waits for the last acks. A subscriber sees a result before it is stored,
// and what is left of one side's work must not be charged to the other.
func (c *caller) drain(b *testing.B) {
	testenv.Eventually(b, c.queue+" to be empty", func() bool {
		stream, err := c.js.Stream(b.Context(), c.queue)
		return err == nil && stream.CachedInfo().State.Msgs == 0
	})
}

// timeEach gives the milliseconds of n calls, made one after another.
func timeEach(b *testing.B, n int, call func(context.Context) error) (took []float64) {
	for range n {
		began := time.Now()
		must(b, call(b.Context()))
		took = append(took, milliseconds(time.Since(began)))
	}
	return took
}

// runAll makes n calls with inFlight of them under way, and gives calls a second.
func runAll(b *testing.B, n int, call func(ctx context.Context, i int) error) float64 {
	var next atomic.Int64
	workers, ctx := errgroup.WithContext(b.Context())
	began := time.Now()
	for range inFlight {
		workers.Go(func() (err error) {
			for i := int(next.Add(1)); i <= n && err == nil; i = int(next.Add(1)) {
				err = call(ctx, i-1)
			}
			return err
		})
	}
	must(b, workers.Wait())
	return perSecond(n, began)
}
