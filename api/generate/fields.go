package main

import (
	"encoding/base64"
	"fmt"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers/registry"
)

type limit func(*jsonschema.Schema)

type field struct {
	text   string
	limits []limit
}

func is(text string, limits ...limit) *field { return &field{text, limits} }

func from(least int64) limit { return func(s *jsonschema.Schema) { s.Minimum = new(float64(least)) } }
func upTo(most int64) limit  { return func(s *jsonschema.Schema) { s.Maximum = new(float64(most)) } }
func pairs(most int) limit   { return func(s *jsonschema.Schema) { s.MaxProperties = &most } }
func like(re string) limit   { return func(s *jsonschema.Schema) { s.Pattern = re } }

// long counts characters, where Sandmeter counts bytes, so it passes some text that is too long.
func long(least, most int) limit {
	return func(s *jsonschema.Schema) {
		if s.MaxLength = &most; least > 0 {
			s.MinLength = &least
		}
	}
}

func oneOf(values ...any) limit { return func(s *jsonschema.Schema) { s.Enum = values } }

func items(most int, limits ...limit) limit {
	return func(s *jsonschema.Schema) { s.MaxItems, s.Items = &most, text(limits...) }
}

func keys(limits ...limit) limit {
	return func(s *jsonschema.Schema) { s.PropertyNames = text(limits...) }
}

func values(limits ...limit) limit {
	return func(s *jsonschema.Schema) { s.AdditionalProperties = text(limits...) }
}

func text(limits ...limit) *jsonschema.Schema {
	s := &jsonschema.Schema{Type: "string"}
	for _, limit := range limits {
		limit(s)
	}
	return s
}

var (
	anID     = like(fmt.Sprintf(`^[A-Za-z0-9_-]{1,%d}$`, events.MaxIDLength))
	plain    = like(`^[^\x00-\x1f\x7f-\x9f]*$`)
	noNUL    = like(`^[^\x00]*$`)
	provider = oneOf(providerNames()...)
	chunk    = long(0, base64.StdEncoding.EncodedLen(events.MaxFileChunk))
)

func providerNames() (names []any) {
	for _, name := range registry.Names() {
		names = append(names, name)
	}
	return names
}

// fields is keyed by "GoType.json_name", or else by the JSON name alone.
var fields = map[string]*field{
	// Commands.
	"id":                   is("The command's ID, unique across the deployment. The same command under it runs once.", anID),
	"user_id":              is("Whose sandbox it is, and who pays. At most 256 bytes.", long(1, events.MaxUserIDBytes), plain),
	"session_id":           is("The session, unique within its user.", anID),
	"Cancel.session_id":    is("Only echoed in the result.", anID),
	"Terminate.session_id": is("Picks that session's sandbox. Without it or workspace, all of the user's are destroyed.", anID),
	"Terminate.workspace":  is("Picks the sandboxes of that workspace. Beside session_id it has no effect.", anID),
	"Usage.session_id":     is("The session. Without it, the result has the user's cost for this month.", anID),
	"GetStatus.session_id": is("Only echoed in the result.", anID),
	"GetStatus.target_id":  is("The ID of the command that is asked about.", anID),
	"wait_ms":              is("How long to wait for the command's end; by default not at all.", from(0), upTo(events.MaxStatusWait.Milliseconds())),
	"Acquire.workspace":    is("The set of the user's files to work on, which is fixed at opening. Without it, the one named default.", anID),
	"fresh":                is("Asks for a new sandbox of today's template, with the same files. The old one is paused and kept."),
	"lease_ms":             is("How long the session stays open without a command; by default the deployment's lease.", from(events.MinLease.Milliseconds()), upTo(events.MaxLease.Milliseconds())),
	"Acquire.tools":        is("More programs to look for, for capabilities.tools.", items(events.MaxTools, long(1, events.MaxToolNameBytes), like(`^[A-Za-z0-9_][A-Za-z0-9_.+-]*$`))),
	"stdin_base64":         is("Up to 512 KiB of standard input, which then ends, in padded standard base64.", long(0, base64.StdEncoding.EncodedLen(events.MaxStdinBytes))),
	"excerpt_bytes":        is("A lower cap on each of the result's stdout and stderr.", from(events.MinExcerptBytes), upTo(events.MaxInlineOutput)),
	"mode":                 is("The file's permissions as octal text, such as 755.", like(`^[0-7]{1,4}$`)),
	"Port.port":            is("The TCP port in the sandbox.", from(1), upTo(events.MaxPort)),
	"monthly_micros":       is("The limit in millionths of a US dollar, or null for the deployment's default.", from(0)),
	"start_within_ms":      is("How long the command may wait in the queue; 5 minutes by default.", from(1), upTo(events.Retention.Milliseconds())),
	"expect_sandbox":       is("Nothing runs unless this is the sandbox's identity.", long(1, 2*events.MaxIDLength), noNUL),
	"Acquire.provider":     is("Overrides the rollout.", provider),
	"Adopt.provider":       is("Where the sandbox is.", provider),
	"Adopt.sandbox_id":     is("The provider's ID for it.", anID),
	"keep_workspace":       is("Forbids any sandbox but the one where the user last worked."),
	"budget_micros":        is("Caps the session's cost over all its sandboxes, in millionths of a US dollar.", from(0)),
	"env":                  is("Environment variables, at most 64 KiB in all. A command's are laid over its session's.", keys(like(`^[A-Za-z_][A-Za-z0-9_]*$`)), values(long(0, events.MaxEnvBytes), noNUL)),
	"Acquire.labels":       is("Go on the session's ledger entries, and are fixed at opening.", pairs(events.MaxLabels), keys(long(1, events.MaxLabelBytes), plain), values(long(0, events.MaxLabelBytes), plain)),
	"flag_properties":      is("Person properties for the rollout flag, at most 64 KiB in all.", pairs(events.MaxFlagProperties)),
	"command":              is("The command line, at most 64 KiB.", long(1, events.MaxCommandBytes), noNUL),
	"cwd":                  is("The working directory; home by default. A relative one starts there.", long(0, events.MaxPathBytes), noNUL),
	"timeout_ms":           is("By default 10 minutes for an exec, and 1 hour for a terminal.", from(1), upTo(events.MaxTimeout.Milliseconds())),
	"run_as":               is("The account to run under; user by default."),
	"background":           is("Answers as soon as the command has started."),
	"cols":                 is("The width. A terminal opens with 80 by default.", from(1), upTo(events.MaxTerminalSide)),
	"rows":                 is("The height. A terminal opens with 24 by default.", from(1), upTo(events.MaxTerminalSide)),
	"target_id":            is("The ID of the exec or terminal.", anID),
	"path":                 is("A relative path starts at home.", long(1, events.MaxPathBytes), noNUL),
	"content_base64":       is("Up to 512 KiB, in padded standard base64.", chunk),
	"FileWrite.offset":     is("Writes into the file at this byte. Without it the file is replaced.", from(0)),
	"FileRead.offset":      is("The first byte to read.", from(0)),
	"length":               is("How many bytes to read; 512 KiB by default.", from(0), upTo(events.MaxFileChunk)),

	// Results.
	"op":                          is("The last token of the command's subject."),
	"ok":                          is("True if it is known what happened. A non-zero exit is ok."),
	"error":                       is("Why ok is false."),
	"code":                        is("The kind of failure."),
	"message":                     is("What went wrong, for people."),
	"retryable":                   is("True if nothing ran, and a new ID may succeed."),
	"sandbox":                     is("The sandbox in use."),
	"provider":                    is("The provider, such as miosa or e2b."),
	"Sandbox.id":                  is("The provider's ID for the sandbox."),
	"sandbox_id":                  is("The provider's ID for the sandbox."),
	"TerminateFailure.sandbox_id": is("Empty if the provider could not list the user's sandboxes."),
	"identity":                    is("What expect_sandbox is compared with."),
	"boot":                        is("How the session came by the sandbox."),
	"selection_reason":            is("Why a provider was preferred."),
	"fallback_from":               is("The preferred provider, if it could not deliver."),
	"left_behind":                 is("The identity of the sandbox where the user last worked, if this is another."),
	"capabilities":                is("What was found in the sandbox. Only an acquire gives it."),
	"terminal":                    is("Whether a terminal can be opened."),
	"root":                        is("Whether run_as root works."),
	"home":                        is("The home folder."),
	"template":                    is("The provider's template."),
	"vcpus":                       is("Virtual CPUs.", from(0)),
	"memory_mb":                   is("Memory in MiB.", from(0)),
	"tools":                       is("Each program that was found, and its version."),
	"exec":                        is("The outcome of an exec or terminal."),
	"ExecResult.status":           is("How it ended; running for a background command."),
	"exit_code":                   is("Only with the status exited."),
	"pid":                         is("A background command's process ID.", from(1)),
	"stdout":                      is("Up to 64 KiB as text: the head and the tail.", long(0, events.MaxInlineOutput)),
	"stderr":                      is("Up to 64 KiB as text: the head and the tail.", long(0, events.MaxInlineOutput)),
	"stdout_bytes":                is("The size of all of stdout.", from(0)),
	"stderr_bytes":                is("The size of all of stderr.", from(0)),
	"truncated":                   is("True if stdout or stderr leaves out a middle part."),
	"duration_ms":                 is("How long it ran."),
	"output_dir":                  is("The folder in the sandbox that holds the full output."),
	"cancel":                      is("The outcome of a cancel."),
	"CancelResult.status":         is("What the cancel found. After not_started the target never starts."),
	"terminated":                  is("The outcome of a terminate."),
	"total":                       is("Sandboxes that were to be destroyed.", from(0)),
	"killed":                      is("Those that were destroyed now.", from(0)),
	"already_gone":                is("Those that no longer existed.", from(0)),
	"failed":                      is("What may still exist."),
	"file":                        is("The outcome of a file_read or file_write."),
	"size":                        is("The whole file's size in bytes.", from(0)),
	"files":                       is("A folder's entries."),
	"files_truncated":             is("True if the folder has more entries than fit."),
	"name":                        is("The entry's name."),
	"FileInfo.type":               is("The kind of entry."),
	"modified_at":                 is("When it last changed."),
	"metrics":                     is("The sandbox's load, or null if sampling failed."),
	"cpu_percent":                 is("CPU in use.", from(0), upTo(100)),
	"memory_percent":              is("Memory in use.", from(0), upTo(100)),
	"disk_percent":                is("Disk in use.", from(0), upTo(100)),
	"warnings":                    is("What is above 95% CPU, or 90% memory or disk."),
	"cost":                        is("The session's cost so far, without idle time."),
	"Cost.total_micros":           is("In millionths of a US dollar."),
	"by_sandbox":                  is("The session's share of each sandbox."),
	"running_ms":                  is("Running time. A correction's may be negative."),
	"amount_micros":               is("In millionths of a US dollar; negative for a credit."),
	"workspace":                   is("The name of the set of the user's files."),
	"restored":                    is("Present if the sandbox's files were brought up to date from a checkpoint."),
	"Restored.from":               is("The identity of the sandbox that the checkpoint was taken of."),
	"checkpoint_at":               is("When the checkpoint was taken."),
	"complete":                    is("True if none of those files can have changed since."),
	"conflicts":                   is("The paths, from home, of the versions that were set aside."),
	"rolled_back_to":              is("Present if the provider lost the sandbox's latest run. Its files are as they were at this time, its last pause."),
	"checkpoint_error":            is("Why checkpoints are failing, for as long as they are."),
	"checkpoint":                  is("The outcome of a checkpoint."),
	"at":                          is("When the checkpoint was taken."),
	"CheckpointResult.files":      is("How many files it holds.", from(0)),
	"bytes":                       is("The size of those files.", from(0)),
	"stored_bytes":                is("What this checkpoint added to the store.", from(0)),
	"Result.status":               is("The outcome of a status. Once its target has ended, exec is the target's."),
	"CommandStatus.state":         is("How far the command has come. One that is not_started may still start."),
	"CommandStatus.error":         is("The command's failure, if it ended with one."),
	"list":                        is("The outcome of a list."),
	"sandboxes":                   is("The user's sandboxes."),
	"ListedSandbox.id":            is("The provider's ID for the sandbox."),
	"ListedSandbox.state":         is("A word such as running or paused."),
	"sessions":                    is("The user's open sessions."),
	"commands":                    is("The user's running commands, background ones too. One begun in the last 2 seconds may be missing."),
	"commands_truncated":          is("True if more commands are running than the oldest 1,500, which are listed."),
	"started_at":                  is("When the command began."),
	"Result.port":                 is("The outcome of a port."),
	"url":                         is("Where the port can be reached."),
	"headers":                     is("Headers that every request needs."),
	"public":                      is("True if anybody can reach the port."),
	"expires_at":                  is("When the URL or the headers stop working, if they do."),
	"user_cost":                   is("What the user has spent in this month over all workspaces, with idle time and without finance's adjustments."),
	"month":                       is("The UTC month, such as 2026-12.", like(`^[0-9]{4}-[0-9]{2}$`)),
	"UserCost.total_micros":       is("In millionths of a US dollar."),
	"limit_micros":                is("The user's monthly limit, or null if there is none.", from(0)),

	// The usage stream.
	"specversion":          is("The version of CloudEvents.", oneOf("1.0")),
	"UsageEvent.type":      is("The kind of event, and its version.", oneOf(events.TypeUsage)),
	"AdjustmentEvent.type": is("The kind of event, and its version.", oneOf(events.TypeAdjustment)),
	"source":               is("sandmeter/ and then the provider, or finance."),
	"UsageEvent.id":        is("The sandbox's ID, a colon, and seq."),
	"AdjustmentEvent.id":   is("The adjustment's ID."),
	"time":                 is("When the event was made."),
	"subject":              is("The user's ID."),
	"UsageEvent.data":      is("The reading."),
	"AdjustmentEvent.data": is("The adjustment."),
	"seq":                  is("Counts from 1 for each sandbox.", from(1)),
	"state":                is("The sandbox's state at the end of the period."),
	"from":                 is("The start of the period."),
	"to":                   is("The end of the period. A reading stays within one UTC day."),
	"usd_per_hour":         is("The whole sandbox's rate, as an exact decimal.", like(`^[0-9]+(\.[0-9]+)?$`)),
	"entries":              is("Who is charged what. It may be empty."),
	"kind":                 is("What is charged for.", oneOf("compute", "idle", "correction", "true_up")),
	"labels":               is("The session's labels."),
	"total_running_ms":     is("The sandbox's running time, up to and including this reading."),
	"Reading.total_micros": is("The sandbox's cost, up to and including this reading."),
	"reported_micros":      is("The provider's own latest figure, or null if it has given none."),
	"Adjustment.id":        is("The ledger takes one adjustment under each ID. Without an author, it is of letters, digits, _ and - only.", long(1, events.MaxUserIDBytes), plain),
	"author":               is("Who posted it.", long(1, events.MaxUserIDBytes), plain),
	"through_seq":          is("The sandbox's last reading that a repricing took into account."),

	// Closes, acceptances and commits.
	"CloseEvent.type":         is("The kind of event, and its version.", oneOf(events.TypeClose)),
	"CloseEvent.id":           is("The close's ID, a colon, and part."),
	"CloseEvent.subject":      is("The month."),
	"CloseEvent.data":         is("One part of the close. All say the same but for part, members and opening."),
	"Close.id":                is("Tells this close's parts from a rival's.", anID),
	"closed_at":               is("When the month was closed."),
	"Close.entries":           is("How many entries the whole statement has."),
	"Close.amount_micros":     is("Their sum, in millionths of a US dollar."),
	"Close.digest":            is("A SHA-256 of them."),
	"Close.part":              is("Counts from 1.", from(1)),
	"Close.parts":             is("How many parts there are.", from(1)),
	"members":                 is("Some of the events that the statement takes."),
	"opening":                 is("In a ledger's first close, some of the events that had been booked in earlier months."),
	"Member.provider":         is("The sandbox's provider. An adjustment has none."),
	"Member.id":               is("The sandbox's ID, or the adjustment's."),
	"Member.first_seq":        is("The first of a run of the sandbox's readings.", from(1)),
	"Member.last_seq":         is("The last of them.", from(1)),
	"AcceptanceEvent.type":    is("The kind of event, and its version.", oneOf(events.TypeAcceptance)),
	"AcceptanceEvent.id":      is("The acceptance's ID."),
	"AcceptanceEvent.subject": is("Its author."),
	"AcceptanceEvent.data":    is("The acceptance."),
	"Acceptance.id":           is("The ledger takes one acceptance under each ID.", anID),
	"accepted_at":             is("When the warnings were accepted."),
	"Acceptance.warnings":     is("Their IDs in ledger.warnings."),
	"CommitEvent.type":        is("The kind of event, and its version.", oneOf(events.TypeCommit)),
	"CommitEvent.id":          is("The batch."),
	"CommitEvent.subject":     is("The batch."),
	"CommitEvent.data":        is("The commit."),
	"Commit.batch":            is("The value of the header Sandmeter-Batch on the events that it posts."),
	"Commit.first_seq":        is("The stream sequence of the first of them.", from(1)),
	"Commit.events":           is("How many there are.", from(1)),

	"reason": is("Why it was posted.", long(1, events.MaxReasonBytes)),
	"origin": is("What posted it; manual by default."),
}
