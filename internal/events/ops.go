package events

import (
	"reflect"
	"slices"
)

// Op is the kind of a command: the last token of its subject.
type Op string

// The ops.
const (
	OpAcquire    Op = "acquire"
	OpExec       Op = "exec"
	OpCancel     Op = "cancel"
	OpUsage      Op = "usage"
	OpRelease    Op = "release"
	OpTerminate  Op = "terminate"
	OpFileWrite  Op = "file_write"
	OpFileRead   Op = "file_read"
	OpFileList   Op = "file_list"
	OpFileRemove Op = "file_remove"
	OpMetrics    Op = "metrics"
	OpTerminal   Op = "terminal"
	OpAdopt      Op = "adopt"
	OpStatus     Op = "status"
	OpList       Op = "list"
	OpPort       Op = "port"
	OpCheckpoint Op = "checkpoint"
	OpSetLimit   Op = "set_limit"
)

// opRow is what the wire format says of one op.
type opRow struct {
	op Op
	// command is an empty value of the op's type.
	command Command
	urgent  bool
	summary string
}

// ops is the one list of ops. The decoder, the queue's filters and the schemas under api are made from it.
var ops = []opRow{
	{op: OpAcquire, command: &Acquire{}, summary: "Opens a session on the sandbox of one of the user's workspaces, or renews it."},
	{op: OpExec, command: &Exec{}, summary: "Runs a command line in a bash login shell."},
	{op: OpCancel, command: &Cancel{}, urgent: true, summary: "Ends an exec or terminal of the same user."},
	{op: OpUsage, command: &Usage{}, summary: "Gives a session's cost so far, or the user's for this month."},
	{op: OpRelease, command: &Release{}, urgent: true, summary: "Cancels a session's commands, closes it, and gives its cost. Files stay."},
	{op: OpTerminate, command: &Terminate{}, urgent: true, summary: "Destroys sandboxes, and closes the sessions that held them."},
	{op: OpFileWrite, command: &FileWrite{}, summary: "Writes up to 512 KiB, making parent folders."},
	{op: OpFileRead, command: &FileRead{}, summary: "Reads up to 512 KiB."},
	{op: OpFileList, command: &FileList{}, summary: "Lists a folder."},
	{op: OpFileRemove, command: &FileRemove{}, summary: "Removes a file, or a folder with all that is in it."},
	{op: OpMetrics, command: &Metrics{}, summary: "Samples the sandbox's CPU, memory and disk."},
	{op: OpTerminal, command: &Terminal{}, summary: "Opens an interactive shell. Its result comes when it ends."},
	{op: OpAdopt, command: &Adopt{}, summary: "Takes over a sandbox made elsewhere, charging only from now."},
	{op: OpStatus, command: &GetStatus{}, summary: "Says how another command of the same user stands, and can wait for its end. It starts and cancels nothing."},
	{op: OpList, command: &List{}, summary: "Lists the user's sandboxes, open sessions and running commands."},
	{op: OpPort, command: &Port{}, summary: "Gives a URL for a port in the session's sandbox."},
	{op: OpCheckpoint, command: &Checkpoint{}, summary: "Copies the workspace's files out of the sandbox, and answers once they are stored."},
	{op: OpSetLimit, command: &SetLimit{}, summary: "Sets the most that the user may spend in a UTC month."},
}

// Commands returns an empty command of every op.
func Commands() []Command {
	all := make([]Command, len(ops))
	for i, row := range ops {
		all[i] = row.newCommand()
	}
	return all
}

func (r opRow) newCommand() Command {
	command, _ := reflect.TypeAssert[Command](reflect.New(reflect.TypeOf(r.command).Elem()))
	return command
}

// row is empty for an op that does not exist.
func (op Op) row() opRow {
	if i := slices.IndexFunc(ops, func(r opRow) bool { return r.op == op }); i >= 0 {
		return ops[i]
	}
	return opRow{}
}

// Known reports whether the op exists.
func (op Op) Known() bool { return op.row().command != nil }

// Urgent reports whether the op stops work. Such commands never expire and
// never wait behind others.
func (op Op) Urgent() bool { return op.row().urgent }

// Summary says in a sentence or two what the op does.
func (op Op) Summary() string { return op.row().summary }

func (*Acquire) Op() Op    { return OpAcquire }
func (*Exec) Op() Op       { return OpExec }
func (*Cancel) Op() Op     { return OpCancel }
func (*Usage) Op() Op      { return OpUsage }
func (*Release) Op() Op    { return OpRelease }
func (*Terminate) Op() Op  { return OpTerminate }
func (*FileWrite) Op() Op  { return OpFileWrite }
func (*FileRead) Op() Op   { return OpFileRead }
func (*FileList) Op() Op   { return OpFileList }
func (*FileRemove) Op() Op { return OpFileRemove }
func (*Metrics) Op() Op    { return OpMetrics }
func (*Terminal) Op() Op   { return OpTerminal }
func (*Adopt) Op() Op      { return OpAdopt }
func (*GetStatus) Op() Op  { return OpStatus }
func (*List) Op() Op       { return OpList }
func (*Port) Op() Op       { return OpPort }
func (*Checkpoint) Op() Op { return OpCheckpoint }
func (*SetLimit) Op() Op   { return OpSetLimit }
