package inprocess

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sandmeter/sandmeter/internal/guest/guesttest"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Call is a request to a Provider. ID is "" if it names no sandbox.
type Call struct{ Name, ID string }

// Provider keeps its sandboxes in memory, gives no times, and fails as it is told to.
// What a consumer's core never calls is left to the nil interface within.
type Provider struct {
	providers.Provider
	name string

	mu    sync.Mutex
	boxes map[string]*sandbox
	calls []Call
	hook  func(context.Context, Call) error
}

type sandbox struct {
	seen  providers.Sandbox
	guest guesttest.Guest
}

// Before installs a hook that is asked about every call, or with nil removes it. An error from it is the call's.
func (p *Provider) Before(hook func(context.Context, Call) error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.hook = hook
}

// Refusal is a provider's error of the given kind, which it says not to repeat.
func Refusal(kind error) error {
	return &providers.Error{Provider: "test", Call: "call", Kind: kind, NoEffect: true, Permanent: true}
}

// Count is the number of calls of one name so far.
func (p *Provider) Count(name string) (n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, c := range p.calls {
		if c.Name == name {
			n++
		}
	}
	return n
}

// State is a sandbox's true state.
func (p *Provider) State(id string) providers.State {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.boxes[id].seen.State
}

// SetState changes a sandbox behind the consumer's back.
func (p *Provider) SetState(id string, state providers.State) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.boxes[id].seen.State = state
}

// Seed adds a sandbox without a call.
func (p *Provider) Seed(mark providers.Mark, state providers.State) providers.Sandbox {
	p.mu.Lock()
	defer p.mu.Unlock()
	id := fmt.Sprint(p.name, len(p.boxes)+1)
	p.boxes[id] = &sandbox{seen: providers.Sandbox{ID: id, State: state, Mark: mark, VCPUs: 2, MemoryMB: 512}}
	return p.boxes[id].seen
}

func (p *Provider) begin(ctx context.Context, name, id string) error {
	p.mu.Lock()
	call, hook := Call{Name: name, ID: id}, p.hook
	p.calls = append(p.calls, call)
	p.mu.Unlock()
	if _, limited := ctx.Deadline(); !limited {
		panic("a call to a provider has no deadline: " + name)
	}
	if hook != nil {
		return hook(ctx, call)
	}
	return nil
}

// move is a call that leaves a sandbox in a state, or with "" as it is.
func (p *Provider) move(ctx context.Context, name, id string, to providers.State) (providers.Sandbox, error) {
	if err := p.begin(ctx, name, id); err != nil {
		return providers.Sandbox{}, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	box := p.boxes[id]
	if to != "" && box.seen.State == providers.Gone {
		return providers.Sandbox{}, Refusal(providers.ErrNotFound)
	}
	if to != "" {
		box.seen.State = to
	}
	return box.seen, nil
}

func (p *Provider) Name() string { return p.name }

func (p *Provider) Traits() providers.Traits {
	return providers.Traits{VCPUs: 2, MemoryMB: 512, MaxTTL: 24 * time.Hour, SelectsUser: true}
}

func (p *Provider) Create(ctx context.Context, spec providers.Spec) (providers.Sandbox, error) {
	if err := p.begin(ctx, "create", ""); err != nil {
		return providers.Sandbox{}, err
	}
	return p.Seed(spec.Mark, providers.Running), nil
}

func (p *Provider) Find(ctx context.Context, mark providers.Mark) (providers.Sandbox, error) {
	page, err := p.List(ctx, providers.Filter{}, "")
	if err != nil {
		return providers.Sandbox{}, err
	}
	if i := slices.IndexFunc(page.Sandboxes, func(s providers.Sandbox) bool { return s.Mark == mark }); i >= 0 {
		return page.Sandboxes[i], nil
	}
	return providers.Sandbox{}, Refusal(providers.ErrNotFound)
}

func (p *Provider) List(ctx context.Context, filter providers.Filter, _ string) (page providers.Page, err error) {
	if err := p.begin(ctx, "list", ""); err != nil {
		return page, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, id := range slices.Sorted(maps.Keys(p.boxes)) {
		if seen := p.boxes[id].seen; seen.State == providers.Running || (!filter.RunningOnly && seen.State != providers.Gone) {
			page.Sandboxes = append(page.Sandboxes, seen)
		}
	}
	return page, nil
}

func (p *Provider) Get(ctx context.Context, id string) (providers.Sandbox, error) {
	return p.move(ctx, "get", id, "")
}

func (p *Provider) WaitReady(ctx context.Context, id string) (providers.Sandbox, error) {
	return p.move(ctx, "ready", id, "")
}

func (p *Provider) Destroy(ctx context.Context, id string) (providers.Sandbox, error) {
	return p.move(ctx, "destroy", id, providers.Gone)
}

func (p *Provider) Resume(ctx context.Context, id string, _ time.Duration) error {
	_, err := p.move(ctx, "resume", id, providers.Running)
	return err
}

func (p *Provider) Pause(ctx context.Context, id string) error {
	_, err := p.move(ctx, "pause", id, providers.Paused)
	return err
}

func (p *Provider) Renew(ctx context.Context, id string, _ time.Duration) error {
	return p.begin(ctx, "renew", id)
}

func (p *Provider) Restart(ctx context.Context, id string) error { return p.begin(ctx, "restart", id) }

func (p *Provider) Exec(ctx context.Context, id string, command providers.Command) (int, error) {
	seen, err := p.move(ctx, "exec", id, "")
	if err != nil {
		return 0, err
	}
	if seen.State != providers.Running {
		return 0, Refusal(providers.ErrNotRunning)
	}
	p.mu.Lock()
	box := p.boxes[id]
	p.mu.Unlock()
	return box.guest.Exec(ctx, command)
}
