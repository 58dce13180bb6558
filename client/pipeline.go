package client

import "context"

// inFlight is how many pieces of a file are on their way at once. It bounds a transfer's memory.
const inFlight = 4

// pipeline runs a few commands at once, and gives their results in order.
type pipeline struct {
	ctx     context.Context
	cancel  context.CancelFunc
	pending []chan outcome
}

type outcome struct {
	result *Result
	err    error
}

func newPipeline(ctx context.Context) *pipeline {
	ctx, cancel := context.WithCancel(ctx)
	return &pipeline{ctx: ctx, cancel: cancel}
}

func (p *pipeline) full() bool  { return len(p.pending) >= inFlight }
func (p *pipeline) empty() bool { return len(p.pending) == 0 }

func (p *pipeline) start(run func(context.Context) (*Result, error)) {
	done := make(chan outcome, 1)
	p.pending = append(p.pending, done)
	go func() {
		result, err := run(p.ctx)
		done <- outcome{result, err}
	}()
}

// next waits for the oldest.
func (p *pipeline) next() (*Result, error) {
	o := <-p.pending[0]
	p.pending = p.pending[1:]
	return o.result, o.err
}

// stop abandons the rest, and waits for their goroutines.
func (p *pipeline) stop() {
	p.cancel()
	for _, done := range p.pending {
		<-done
	}
}
