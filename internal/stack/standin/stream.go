package standin

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin/machine"
)

// stream is a long reply from inside a sandbox, which can be cut or silenced.
type stream struct {
	ctx    context.Context
	cut    context.CancelFunc
	silent atomic.Bool
	fault  Fault
	sent   int
}

// CutStreams breaks every open exec and terminal stream. Their commands run on.
func (c *cloud) CutStreams() { c.eachStream(func(s *stream) { s.cut() }) }

// SilenceStreams leaves every open stream open with nothing more to come, not
// even keepalives or its end. Their commands run on, and new streams work.
func (c *cloud) SilenceStreams() { c.eachStream(func(s *stream) { s.silent.Store(true) }) }

// OpenStreams is the number of exec and terminal streams now open.
func (c *cloud) OpenStreams() (n int) {
	c.eachStream(func(*stream) { n++ })
	return n
}

func (c *cloud) eachStream(visit func(*stream)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, sb := range c.index[shelf{state: StateRunning}] {
		for s := range sb.streams {
			visit(s)
		}
	}
}

func (sb *sandbox) cutStreams() {
	for s := range sb.streams {
		s.cut()
	}
}

// openStream ties a reply to a sandbox. A cut calls interrupt, which must make
// a blocked write fail. The caller must call release.
func (c *cloud) openStream(x *exchange, sb *sandbox, interrupt func()) (s *stream, release func()) {
	ctx, cut := context.WithCancel(x.r.Context())
	s = &stream{ctx: ctx, cut: cut, fault: x.fault}
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		interrupt()
		close(interrupted)
	})
	c.mu.Lock()
	defer c.mu.Unlock()
	if sb.streams == nil {
		sb.streams = map[*stream]struct{}{}
	}
	sb.streams[s] = struct{}{}
	if sb.State != StateRunning || sb.AgentDown {
		cut()
	}
	return s, func() {
		if !stop() {
			<-interrupted
		}
		cut()
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(sb.streams, s)
	}
}

// interrupt fails every write from now on, so net/http closes the connection
// without ending the reply properly.
func (x *exchange) interrupt() {
	_ = http.NewResponseController(x.w).SetWriteDeadline(time.Unix(1, 0))
}

// send writes a part of a streamed reply. A failure ends the request's context.
func (x *exchange) send(data []byte) {
	_, _ = x.w.Write(data)
	_ = http.NewResponseController(x.w).Flush()
}

// relay is how to pass a process's output on.
type relay struct {
	process  *machine.Process
	listener *machine.Listener
	output   func(machine.Chunk)
	// keepalive, if set, is called after each quiet interval.
	keepalive func()
	interval  time.Duration
	// expired, if set, ends the relay early.
	expired <-chan time.Time
}

// follow relays output until the process ends or the relay expires. It reports
// false if the stream was cut, and nothing more may be sent.
func (s *stream) follow(r relay, switches Switches) bool {
	defer r.listener.Close()
	var quiet <-chan time.Time
	heard := func() {}
	if interval := cmp.Or(switches.Keepalive, r.interval); interval > 0 && r.keepalive != nil {
		ticker := time.NewTicker(interval)
		defer ticker.Stop()
		quiet, heard = ticker.C, func() { ticker.Reset(interval) }
	}
	for s.trip(false); s.ctx.Err() == nil; {
		select {
		case chunk := <-r.listener.C:
			s.pass(chunk, r.output, switches.ChunkBytes)
			heard()
		case <-quiet:
			if !s.silent.Load() {
				r.keepalive()
			}
		case <-r.expired:
			r.listener.Close()
			return s.finish()
		case <-r.process.Done():
			return s.finish()
		case <-s.ctx.Done():
		}
	}
	return false
}

func (s *stream) pass(chunk machine.Chunk, output func(machine.Chunk), limit int) {
	for piece := range slices.Chunk(chunk.Data, capped(len(chunk.Data), limit)) {
		if s.silent.Load() || s.ctx.Err() != nil {
			return
		}
		if s.fault.CutStream || s.fault.SilenceStream {
			piece = piece[:min(len(piece), s.fault.AfterBytes-s.sent)]
		}
		output(machine.Chunk{Stream: chunk.Stream, Data: piece})
		s.sent += len(piece)
		s.trip(false)
	}
}

// trip applies the request's fault if its moment has come.
func (s *stream) trip(ending bool) {
	switch {
	case !ending && s.sent < s.fault.AfterBytes:
	case s.fault.CutStream:
		s.cut()
	case s.fault.SilenceStream:
		s.silent.Store(true)
	}
}

func (s *stream) finish() bool {
	if s.trip(true); s.silent.Load() {
		<-s.ctx.Done()
	}
	return s.ctx.Err() == nil
}
