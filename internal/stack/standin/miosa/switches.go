package miosa

import (
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
)

// Switches select among the behaviours that MIOSA's sources describe.
type Switches struct {
	standin.Switches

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
