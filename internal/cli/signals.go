package cli

import (
	"context"
	"os"
	"os/signal"
	"syscall"
	"time"
)

// Exit codes of our own, as timeout(1), docker and shells use them.
const (
	exitUsage    = 2
	exitTimedOut = 124
	exitNoStatus = 125
	exitSignal   = 128
)

// signalError is the cause of a context that a signal ended.
type signalError syscall.Signal

func (s signalError) Error() string {
	if syscall.Signal(s) == syscall.SIGINT {
		return "interrupted"
	}
	return "stopped by a signal: " + syscall.Signal(s).String()
}

func (signalError) Unwrap() error { return context.Canceled }

func (s signalError) exitCode() int { return exitSignal + int(s) }

// untilSignal gives a context that ends at the first signal to stop. A second
// interrupt or SIGTERM ends the program there and then. A closed terminal or pipe
// never does, since there may be sandboxes to pause or destroy.
func untilSignal() (ctx context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	absorbed := []os.Signal{syscall.SIGPIPE}
	if !signal.Ignored(syscall.SIGHUP) { // as under nohup
		signal.Notify(signals, syscall.SIGHUP)
		absorbed = append(absorbed, syscall.SIGHUP)
	}
	signal.Notify(make(chan os.Signal, 1), absorbed...)
	done, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(done)
		defer signal.Stop(signals)
		select {
		case sig := <-signals:
			number, _ := sig.(syscall.Signal)
			cancel(signalError(number))
		case <-stopped:
		}
		// A wrapper such as timeout(1) sends its one signal twice: to us, and to our group.
		select {
		case <-time.After(time.Second):
		case <-stopped:
		}
	}()
	return ctx, func() { cancel(nil); close(stopped); <-done }
}
