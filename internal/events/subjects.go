// Package events is Sandmeter's wire format: subjects, commands, results and
// usage events, with their validation.
//
// Everything here is a promise to programs we do not control. Fields may be
// added; none is renamed, retyped or removed. The package imports nothing else
// of ours, so that the public client can alias its types.
package events

// The streams that carry the subjects below.
const (
	StreamCommands = "SANDBOX_COMMANDS"
	StreamResults  = "SANDBOX_RESULTS"
	StreamOutput   = "SANDBOX_OUTPUT"
	StreamUsage    = "SANDBOX_USAGE"
	StreamDead     = "SANDBOX_DEAD"
)

// Subject prefixes. Each is followed by tokens that [ValidID] accepts.
const (
	CommandPrefix  = "sandbox.cmd."
	ResultPrefix   = "sandbox.result."
	OutputPrefix   = "sandbox.output."
	UsagePrefix    = "sandbox.usage."
	DeadPrefix     = "sandbox.dead."
	TerminalPrefix = "sandbox.terminal."
)

// Message headers.
const (
	// HeaderStream names the [OutputStream] that an output message belongs to.
	HeaderStream = "Sandmeter-Stream"
	// HeaderOffset is the position of an output message's first byte in its stream.
	HeaderOffset = "Sandmeter-Offset"
	// HeaderReason says why a dead letter was refused.
	HeaderReason = "Sandmeter-Reason"
	// HeaderCode holds a dead letter's [DeadCode].
	HeaderCode = "Sandmeter-Code"
	// HeaderTruncated holds the original size of a dead letter that was cut to fit.
	HeaderTruncated = "Sandmeter-Truncated"
)

// DeadCode is why a command became a dead letter, for a program to go by.
type DeadCode string

// The causes of a dead letter. After DeadInvalid and DeadUnknownOp the command also has an invalid_command result.
const (
	DeadInvalid   DeadCode = "invalid_command"
	DeadUnknownOp DeadCode = "unknown_op"
	DeadNoID      DeadCode = "no_id"
	DeadIDInUse   DeadCode = "id_in_use"
)

// OutputStream is a value of [HeaderStream].
type OutputStream string

// Ready marks the one empty message after which a terminal takes input.
const (
	Stdout OutputStream = "stdout"
	Stderr OutputStream = "stderr"
	Ready  OutputStream = "ready"
)

// The providers that a command may name.
const (
	MIOSA = "miosa"
	E2B   = "e2b"
)

// CommandSubject is where commands of one op are published.
func CommandSubject(op Op) string { return CommandPrefix + string(op) }

// ResultSubject holds the one result of a command.
func ResultSubject(id string) string { return ResultPrefix + id }

// OutputSubject holds the output of an exec or terminal.
func OutputSubject(id string) string { return OutputPrefix + id }

// UsageSubject holds the readings of one sandbox.
func UsageSubject(provider, sandboxID string) string {
	return UsagePrefix + provider + "." + sandboxID
}

// TerminalInputSubject takes raw input for a terminal, as requests.
func TerminalInputSubject(id string) string { return TerminalPrefix + id + ".input" }

// TerminalResizeSubject takes a [TerminalSize], as requests.
func TerminalResizeSubject(id string) string { return TerminalPrefix + id + ".resize" }

// Identity names a sandbox across providers.
func Identity(provider, sandboxID string) string { return provider + ":" + sandboxID }
