package standin

import (
	"context"
	"io"
	"time"
)

// Options are fixed for the life of a stand-in provider.
type Options struct {
	// Dir holds a folder for each provider, so both may be given the same one.
	// The default is a temporary folder, which Close removes.
	Dir string
	// Persist keeps the sandboxes, their files and the key in Dir, for the next
	// stand-in that is started there. Processes are not kept.
	Persist bool
	// Exec, if set, is called in place of every process. Sandboxes then have no
	// folder, and uploads are thrown away.
	Exec ExecFunc
	// Profile, if set, is the .bash_profile that each new sandbox's template has.
	Profile string
}

// ExecFunc plays a command. It must return once ctx ends, which happens when
// the command is killed, not when its caller hangs up.
type ExecFunc func(ctx context.Context, command Command) (exitCode int)

// Command is what an [ExecFunc] is asked to run.
type Command struct {
	Sandbox string
	// Script is the argument of the shell's -c. A shell line of the form
	// bash -c '…' is unquoted, so that it is the same on both providers.
	Script         string
	Env            map[string]string
	Stdout, Stderr io.Writer
}

// Switches are those that both providers have. Zero values are the usual behaviour.
type Switches struct {
	// PageSize caps a page of a list or of events, whatever the caller asks for.
	PageSize int
	// RateLimit is the number of requests allowed in each RateWindow (default
	// one minute); the rest get 429. E2B counts only its control plane.
	RateLimit  int
	RateWindow time.Duration
	// MaxRunning caps the sandboxes that are running or about to.
	MaxRunning int
	// BootDelay, ResumeDelay and PauseDelay are spent between states, unbilled.
	BootDelay, ResumeDelay, PauseDelay time.Duration
	// IgnoreIdempotency makes a sandbox for every create, whatever its key.
	IgnoreIdempotency bool
	// ChunkBytes caps the output in one event of a stream.
	ChunkBytes int
	// Keepalive replaces the interval of keepalives; a negative one sends none.
	Keepalive time.Duration
	// ClockSkew is how far the provider's clock is ahead of the true one. It
	// moves the Date header and every time that the API states, past ones too,
	// so set it before the first sandbox.
	ClockSkew time.Duration
}
