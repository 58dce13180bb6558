// Package guesttest plays the guest's side of [providers.Provider.Exec] without
// running a process, for load tests and benchmarks.
//
// A command that begins with "sleep" lasts until it is killed or times out.
// Any other exits with 0 at once and prints nothing. Files and terminals are
// not played.
package guesttest

import (
	"cmp"
	"context"
	"encoding/hex"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest/wire"
	"github.com/sandmeter/sandmeter/internal/providers"
)

const (
	home  = "/home/user"
	epoch = "var-played"
)

// Guest is the inside of one sandbox. The zero value is ready, and it is safe
// for concurrent use. It remembers every claim.
type Guest struct {
	mu sync.Mutex
	// claims holds nil for an attempt that was called off.
	claims map[string]*claim
	closed map[string]bool
}

type claim struct {
	session         string
	began, deadline time.Time
	// status and took are set before done is closed.
	status events.Status
	took   time.Duration
	done   chan struct{}
}

// request is one call of a guest program.
type request struct{ providers.Command }

func (r request) arg(name string) string { return r.Env[wire.Prefix+name] }

func (r request) key() string { return r.arg("ID") + "." + r.arg("ATTEMPT") }

func (r request) millis(name string) time.Duration {
	ms, _ := strconv.Atoi(r.arg(name))
	return time.Duration(ms) * time.Millisecond
}

func (r request) send(kind wire.Kind, fields ...string) error {
	_, err := io.WriteString(r.Stdout, wire.Frame(r.arg("NONCE"), kind, fields...))
	return err
}

func (r request) announce() error {
	return r.send(wire.Started, "2", hex.EncodeToString([]byte("/var/tmp/sandmeter-home-user/"+r.arg("ID"))))
}

// Exec answers a command from package guest, as a provider's Exec would.
func (g *Guest) Exec(ctx context.Context, command providers.Command) (exitCode int, err error) {
	r := request{command}
	switch op := r.arg("OP"); op {
	case wire.OpProbe:
		return 0, r.send(wire.Probed, hex.EncodeToString([]byte(home)), "1", "0", epoch)
	case wire.OpSample:
		return 0, r.send(wire.Sampled, "1", "100", "1", "100", "1", "100")
	case wire.OpStart, wire.OpFollow:
		return 0, g.follow(ctx, r, g.claim(r, op == wire.OpStart))
	case wire.OpStatus:
		return 0, g.status(ctx, r)
	case wire.OpKill:
		return 0, r.send(wire.Killed, string(g.stop(g.claim(r, false), events.Status(r.arg("REASON")))))
	case wire.OpKillSession:
		for _, c := range g.close(r.arg("SESSION")) {
			g.stop(c, events.Status(r.arg("REASON")))
		}
		return 0, r.send(wire.Killed, string(events.CancelCancelled))
	default:
		return 0, fmt.Errorf("guesttest does not play %q", op)
	}
}

// claim finds the attempt. One that is new is started or called off.
func (g *Guest) claim(r request, start bool) *claim {
	g.mu.Lock()
	defer g.mu.Unlock()
	c, known := g.claims[r.key()]
	if known {
		return c
	}
	if start && !g.closed[r.arg("SESSION")] {
		now := time.Now()
		c = &claim{session: r.arg("SESSION"), began: now, deadline: now.Add(r.millis("TIMEOUT")), done: make(chan struct{})}
		if !strings.HasPrefix(r.arg("COMMAND"), "sleep") {
			c.status = events.StatusExited
			close(c.done)
		}
	}
	if g.claims == nil {
		g.claims = map[string]*claim{}
	}
	g.claims[r.key()] = c
	return c
}

func (g *Guest) close(session string) (claims []*claim) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed == nil {
		g.closed = map[string]bool{}
	}
	g.closed[session] = true
	for _, c := range g.claims {
		if c != nil && c.session == session {
			claims = append(claims, c)
		}
	}
	return claims
}

func (g *Guest) stop(c *claim, reason events.Status) events.CancelStatus {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case c == nil:
		return events.CancelNotStarted
	case c.status != "":
		return events.CancelAlreadyEnded
	}
	c.status, c.took = reason, time.Since(c.began)
	close(c.done)
	return events.CancelCancelled
}

func (g *Guest) follow(ctx context.Context, r request, c *claim) error {
	if c == nil {
		return r.send(wire.NotStarted)
	}
	if err := r.announce(); err != nil {
		return err
	}
	if r.arg("BACKGROUND") != "" {
		return r.send(wire.Ended, string(events.StatusRunning), "0", "0")
	}
	beats, timeout := time.Tick(r.millis("BEAT")), time.After(time.Until(c.deadline))
	for {
		select {
		case <-c.done:
			return r.send(wire.Ended, string(c.status), "0", strconv.FormatInt(c.took.Milliseconds(), 10))
		case <-timeout:
			g.stop(c, events.StatusTimedOut)
		case <-ctx.Done():
			return ctx.Err()
		case <-beats:
			if err := r.send(wire.Heartbeat); err != nil {
				return err
			}
		}
	}
}

func (g *Guest) status(ctx context.Context, r request) error {
	g.mu.Lock()
	c := g.claims[r.key()]
	g.mu.Unlock()
	if c == nil {
		return r.send(wire.NotStarted)
	}
	select {
	case <-c.done:
	case <-time.After(r.millis("WAIT")):
	case <-ctx.Done():
		return ctx.Err()
	}
	g.mu.Lock()
	status, took := cmp.Or(c.status, events.StatusRunning), c.took
	g.mu.Unlock()
	if err := r.announce(); err != nil {
		return err
	}
	return r.send(wire.Ended, string(status), "0", strconv.FormatInt(took.Milliseconds(), 10), "0", "0")
}
