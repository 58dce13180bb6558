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

// MIOSASwitches select among the behaviours that MIOSA's sources describe.
type MIOSASwitches struct {
	Switches

	Envelope   Envelope
	ErrorShape ErrorShape
	// RetryHintInBody sends retry_after_ms without the Retry-After header.
	RetryHintInBody bool
	Paging          Paging
	// SparseReplies answers lifecycle calls with only an id and a state.
	SparseReplies bool
	// ServerMetadata adds keys to metadata whose values are not strings.
	ServerMetadata bool

	// NoCredit refuses creates and resumes with 402.
	NoCredit bool
	// Reconciling answers the first create under each key with 503, having made the sandbox.
	Reconciling bool
	// DuplicateName422 refuses a name in use with 422 instead of 409.
	DuplicateName422 bool
	// BootState is another name for "provisioning".
	BootState string
	// BootFails ends a boot in state error.
	BootFails bool
	// ReadinessByStatus says "status":"ready" instead of "ready":true.
	ReadinessByStatus bool
	// ResumeRace resumes a sandbox but answers SANDBOX_NOT_PAUSED, as if another caller won.
	ResumeRace bool
	// SnapshotMissing, if set, is the status (409 or 422) with which an unrestorable
	// sandbox gives SNAPSHOT_MISSING in place of SANDBOX_NOT_RESTORABLE.
	SnapshotMissing int
	// SOMAByDefault refuses with 422 a persistent sandbox that does not ask for the standard runtime.
	SOMAByDefault bool
	// IdleStops makes a timeout end in stopped, without processes, instead of paused.
	IdleStops bool
	// TimeoutFromActivity counts timeout_sec from the last activity.
	TimeoutFromActivity bool
	// NoWakeOnExec refuses an exec or a file call on a paused sandbox instead of waking it.
	NoWakeOnExec bool

	// ListDestroyed puts destroyed sandboxes in an unfiltered list.
	ListDestroyed bool
	// KeepDestroyedNames leaves a destroyed sandbox its name, and finds it by that.
	KeepDestroyedNames bool
	// NotFoundAfterDestroy answers 404 for a destroyed sandbox instead of its record.
	NotFoundAfterDestroy bool
	// NullRuntime leaves total_runtime_sec null.
	NullRuntime bool

	// StreamKey is the key of output in an event: "line" (default), "text" or "data".
	StreamKey string
	// StripNewlines sends whole lines without their newline, instead of raw chunks.
	StripNewlines bool
	// OutputEvents sends "output" and "timeout" events, as for desktop computers.
	OutputEvents bool
	StreamEnd    StreamEnd
	// MaxExecTimeout is the largest timeout accepted, in seconds. The default is 86400.
	MaxExecTimeout int
	// ExecTimeout504 answers a blocking exec that timed out with 504.
	ExecTimeout504 bool
	IgnoreCwd      bool
	// DropEnv runs an exec without its env, and says nothing.
	DropEnv bool
	// MaxEnvValue refuses with 400 an exec that has a longer value in its env.
	// With CutEnvValues, the exec runs with the value cut short.
	MaxEnvValue  int
	CutEnvValues bool
	// HangUpKills kills a streamed exec whose caller leaves, but not its children.
	HangUpKills bool
	// OneExec refuses a second exec at once in a sandbox with SANDBOX_BUSY.
	OneExec bool

	TerminalAuth TerminalAuth
	// BareTerminalURL leaves session_id out of ws_url, for the caller to add.
	BareTerminalURL bool
	// TerminalExpiryAsText sends stream_auth_expires_at instead of expires_at.
	TerminalExpiryAsText bool
	// CloseEndsTerminal removes a terminal when its socket closes, without a DELETE.
	CloseEndsTerminal bool
	// NoTerminalExit closes the socket without an exit frame.
	NoTerminalExit bool
	// MaxTerminals caps the account's terminals, by close code 4013.
	MaxTerminals int

	// NoParents refuses to write a file whose folder is missing.
	NoParents bool
	// MaxUpload is the largest file accepted. The default is 10 MB.
	MaxUpload int
	// MissingFileAsNotFound uses the code of a missing sandbox for a missing file.
	MissingFileAsNotFound bool

	Usage UsageMode
	// UsageExtraCents is added to the cost that is reported.
	UsageExtraCents int64
	// UsageDelay is waited before usage is read.
	UsageDelay time.Duration
	// UsageRoundsDown rounds to whole cents downwards instead of upwards.
	UsageRoundsDown bool
	// NoUsageAfterDestroy answers 404 for the usage of a destroyed sandbox.
	NoUsageAfterDestroy bool
	// SmallUSDPerHour replaces the price of size small in the price list, and nowhere else.
	SmallUSDPerHour string
	// PricingPlansOnly leaves the sizes out of the price list.
	PricingPlansOnly bool
}

// Envelope is whether MIOSA puts an object inside {"data":…}.
type Envelope int

// The envelopes.
const (
	// EnvelopeMixed leaves sandbox records and terminals bare, and wraps the rest.
	EnvelopeMixed Envelope = iota
	EnvelopeBare
	EnvelopeWrapped
)

// ErrorShape is the form of MIOSA's error bodies.
type ErrorShape int

// The shapes. The last three carry no code.
const (
	ErrorsNested  ErrorShape = iota // {"ok":false,"error":{"code","message",…}}
	ErrorsFlat                      // {"code","error"}
	ErrorsTyped                     // {"error":{"type","code"}}, in lower case
	ErrorsText                      // {"error":"…"}
	ErrorsMessage                   // {"message":"…"}
	ErrorsHTML
)

// Paging is the form of MIOSA's lists.
type Paging int

// The forms. The last three do not say whether more pages follow.
const (
	PagingMeta      Paging = iota // takes limit; {"data","meta"}
	PagingPageSize                // takes page_size; {"data","page"}
	PagingArray                   // […]
	PagingSandboxes               // {"sandboxes"}
	PagingItems                   // {"items"}
)

// StreamEnd is how MIOSA ends an exec's stream, after all of its output.
type StreamEnd int

// The endings.
const (
	EndExit       StreamEnd = iota
	EndTimedOut             // exit code -1
	EndBroken               // exit code -2
	EndErrorEvent           // an error event
	EndNothing              // a clean close with no event
)

// TerminalAuth is the credential that MIOSA's terminal socket accepts.
type TerminalAuth int

// The credentials.
const (
	TerminalAuthAny    TerminalAuth = iota
	TerminalAuthBearer              // Authorization: Bearer <stream_auth>
	TerminalAuthKey                 // Authorization: Bearer <API key>
	TerminalAuthQuery               // ?token=<stream_auth>
)

// UsageMode is how MIOSA's usage counters behave.
type UsageMode int

// The modes.
const (
	UsageTrue UsageMode = iota
	// UsageFlat always reports zero.
	UsageFlat
	// UsageFrozen repeats the last reading or, failing one, the next.
	UsageFrozen
	// UsageResets counts the latest run only.
	UsageResets
	UsageFails
	// UsageHangs answers nothing until the caller leaves.
	UsageHangs
)

// E2BSwitches select among the behaviours that E2B's sources describe.
type E2BSwitches struct {
	Switches

	// MaxRun is the plan's longest run. The default is 24 hours.
	MaxRun time.Duration
	// PauseRunsAt ends every run at this length, as MaxRun does, but refuses no
	// timeout. So a test can meet the longest run without waiting an hour.
	PauseRunsAt time.Duration
	// Blocked refuses create, connect, timeout and pause with 403.
	Blocked bool
	// BootFails ends a create with 500 and no sandbox.
	BootFails bool
	// FalseNotFound and FalsePaused are how many of the next reads of a running
	// sandbox wrongly say so. Each such read takes one off.
	FalseNotFound, FalsePaused int
	// RoutingFault makes the proxy say that a running sandbox was not found.
	RoutingFault bool

	// KeepSnapshots copies a sandbox's disk at each pause. LoseHost and a failed
	// pause go back to that copy, and without one they lose the whole sandbox.
	KeepSnapshots bool
	// PauseFails ends the run, answers 500 and goes back to the pause before.
	// The sandbox then shows this run's startedAt with that pause's endAt.
	PauseFails bool
	// HangUpFailsPause does the same to a pause whose caller leaves during PauseDelay.
	HangUpFailsPause bool
	// PauseRace answers a pause with 409, as when the sandbox was paused and has been resumed since.
	PauseRace bool

	// Workdir is the template's WORKDIR, as a folder under home that new sandboxes are given.
	// A process that names no folder starts there, or not at all if it has been removed.
	Workdir string
	// RootOwnsTerminal forbids an ordinary account's terminal to open its own device, as /dev/stderr does.
	RootOwnsTerminal bool

	// EventDelay hides events until they are this old.
	EventDelay time.Duration
	// DropEvents loses for good the events of what happens while it is set.
	DropEvents bool
	// NoEventsAsNotFound answers 404 instead of [] for a sandbox without events.
	NoEventsAsNotFound bool
	// SnapshotTime is added to the execution_time of a run that ends in a pause.
	SnapshotTime time.Duration

	// ExitMemory is how long envd remembers an ended process. The default is 30 s.
	ExitMemory time.Duration
}
