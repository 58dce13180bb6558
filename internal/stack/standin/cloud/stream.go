package cloud

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/machine"
)

// Stream is a long reply from inside a sandbox, which can be cut or silenced.
type Stream struct {
	Ctx    context.Context
	Cut    context.CancelFunc
	silent atomic.Bool
	fault  standin.Fault
	sent   int
}

// CutStreams breaks every open exec and terminal stream. Their commands run on.
func (c *Cloud) CutStreams() { c.eachStream(func(s *Stream) { s.Cut() }) }

// Unplug is an outage of the whole provider, until Plug: every connection breaks, and
// new ones are refused. The sandboxes run on.
func (c *Cloud) Unplug() {
	c.Server.Unplug()
	c.CutStreams()
}

// SilenceStreams leaves every open stream open with nothing more to come, not
// even keepalives or its end. Their commands run on, and new streams work.
func (c *Cloud) SilenceStreams() { c.eachStream(func(s *Stream) { s.silent.Store(true) }) }

// OpenStreams is the number of exec and terminal streams now open.
func (c *Cloud) OpenStreams() (n int) {
	c.eachStream(func(*Stream) { n++ })
	return n
}

func (c *Cloud) eachStream(visit func(*Stream)) {
	c.Mu.Lock()
	defer c.Mu.Unlock()
	for _, sb := range c.index[ListKey{state: standin.StateRunning}] {
		for s := range sb.streams {
			visit(s)
		}
	}
}

func (sb *Record) CutStreams() {
	for s := range sb.streams {
		s.Cut()
	}
}

// OpenStream ties a reply to a sandbox. A cut calls interrupt, which must make
// a blocked write fail. The caller must call release.
func (c *Cloud) OpenStream(x *Exchange, sb *Record, interrupt func()) (s *Stream, release func()) {
	ctx, cut := context.WithCancel(x.R.Context())
	s = &Stream{Ctx: ctx, Cut: cut, fault: x.fault}
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		interrupt()
		close(interrupted)
	})
	c.Mu.Lock()
	defer c.Mu.Unlock()
	if sb.streams == nil {
		sb.streams = map[*Stream]struct{}{}
	}
	sb.streams[s] = struct{}{}
	if sb.State != standin.StateRunning || sb.AgentDown {
		cut()
	}
	return s, func() {
		if !stop() {
			<-interrupted
		}
		cut()
		c.Mu.Lock()
		defer c.Mu.Unlock()
		delete(sb.streams, s)
	}
}

// Interrupt fails every write from now on, so net/http closes the connection
// without ending the reply properly.
func (x *Exchange) Interrupt() {
	_ = http.NewResponseController(x.W).SetWriteDeadline(time.Unix(1, 0))
}

// Send writes a part of a streamed reply. A failure ends the request's context.
func (x *Exchange) Send(data []byte) {
	_, _ = x.W.Write(data)
	_ = http.NewResponseController(x.W).Flush()
}

// Relay is how to pass a process's output on.
type Relay struct {
	Process  *machine.Process
	Listener *machine.Listener
	Output   func(machine.Chunk)
	// Keepalive, if set, is called after each quiet interval.
	Keepalive func()
	Interval  time.Duration
	// Expired, if set, ends the relay early.
	Expired <-chan time.Time
}

// Follow relays output until the process ends or the relay expires. It reports
// false if the stream was cut, and nothing more may be sent.
func (s *Stream) Follow(r Relay, switches standin.Switches) bool {
	defer r.Listener.Close()
	var quiet <-chan time.Time
	heard := func() {}
	if interval := cmp.Or(switches.Keepalive, r.Interval); interval > 0 && r.Keepalive != nil {
		ticker := time.NewTicker(interval)
		defer ticker.Stop()
		quiet, heard = ticker.C, func() { ticker.Reset(interval) }
	}
	for s.trip(false); s.Ctx.Err() == nil; {
		select {
		case chunk := <-r.Listener.C:
			s.pass(chunk, r.Output, switches.ChunkBytes)
			heard()
		case <-quiet:
			if !s.silent.Load() {
				r.Keepalive()
			}
		case <-r.Expired:
			r.Listener.Close()
			return s.finish()
		case <-r.Process.Done():
			return s.finish()
		case <-s.Ctx.Done():
		}
	}
	return false
}

func (s *Stream) pass(chunk machine.Chunk, output func(machine.Chunk), limit int) {
	for piece := range slices.Chunk(chunk.Data, Capped(len(chunk.Data), limit)) {
		if s.silent.Load() || s.Ctx.Err() != nil {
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
func (s *Stream) trip(ending bool) {
	switch {
	case !ending && s.sent < s.fault.AfterBytes:
	case s.fault.CutStream:
		s.Cut()
	case s.fault.SilenceStream:
		s.silent.Store(true)
	}
}

func (s *Stream) finish() bool {
	if s.trip(true); s.silent.Load() {
		<-s.Ctx.Done()
	}
	return s.Ctx.Err() == nil
}
