package mcpserver

import (
	"context"
	"sync"

	"github.com/sandmeter/sandmeter/client"
)

// jobs are the commands that this server started and that still run. Their
// output is followed, so that status can show the latest without replaying it all.
type jobs struct {
	running sync.WaitGroup
	byID    sync.Map
}

type job struct {
	id             string
	stdout, stderr tail
	// done is closed once result and err are set.
	done   chan struct{}
	result *client.Result
	err    error
}

// follow calls wait beside the tools, until the command ends or ctx does.
func (js *jobs) follow(ctx context.Context, id string, keep int, wait func(context.Context, client.Output) (*client.Result, error)) *job {
	j := &job{id: id, stdout: tail{keep: keep}, stderr: tail{keep: keep}, done: make(chan struct{})}
	js.byID.Store(id, j)
	js.running.Go(func() {
		defer close(j.done)
		defer js.byID.Delete(id)
		j.result, j.err = wait(ctx, client.Output{Stdout: &j.stdout, Stderr: &j.stderr})
	})
	return j
}

// followBackground also renews the session's lease, which a background command does not.
func (js *jobs) followBackground(ctx context.Context, session *client.Session, id string, keep int) {
	js.follow(ctx, id, keep, func(ctx context.Context, to client.Output) (*client.Result, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		js.running.Go(func() { _ = session.KeepAlive(ctx, lease) }) // a session that closes ends the command, as status then says
		return session.Wait(ctx, id, to)
	})
}

// find gives nil for a command that is not being followed.
func (js *jobs) find(id string) *job {
	found, _ := js.byID.Load(id)
	j, _ := found.(*job)
	return j
}

// tail is a writer that keeps only the end.
type tail struct {
	keep int

	mu   sync.Mutex
	end  []byte
	size int64
}

func (t *tail) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.size += int64(len(p))
	t.end = append(t.end, p[max(0, len(p)-t.keep):]...)
	t.end = t.end[max(0, len(t.end)-t.keep):]
	return len(p), nil
}

// read gives the end, and the size of all that was written.
func (t *tail) read() (string, int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return string(t.end), t.size
}
