// Package wire is the framing between a guest program and its caller.
//
// A frame is "@", the call's nonce, ":", a kind, a body and ";". It is ASCII
// without spaces, and line ends mean nothing anywhere, so it survives a
// provider that re-chunks, strips or adds newlines, or mangles other bytes.
// Whatever lies between frames, such as a profile's chatter, is ignored.
//
// The body of a data frame is base64 of any length, padded wherever its writer
// paused. Any other body is a short list of fields, each after a comma.
package wire

import (
	"encoding/base64"
	"strings"
)

// Kind says what a frame is.
type Kind byte

// The kinds, with their fields. Paths are in hex.
const (
	Stdout     Kind = 'o' // data
	Stderr     Kind = 'e' // data
	Heartbeat  Kind = 'h'
	Started    Kind = 's' // pid, output folder
	Tool       Kind = 't' // name, version
	Ended      Kind = 'x' // status, exit code, milliseconds; for OpStatus also the size of each stream
	NotStarted Kind = 'n'
	Lost       Kind = 'l' // what is amiss
	Refused    Kind = 'r' // why, or several
	Killed     Kind = 'k' // cancel status, then as Ended if the command ran
	Survived   Kind = 'u'
	Probed     Kind = 'p' // home, root, terminal, epoch
	Sampled    Kind = 'm' // used and total of CPU, memory and disk
	Done       Kind = 'd' // the operation's own, if it has any
)

// Prefix starts the name of every variable that carries an argument.
const Prefix = "SMGUEST_"

// The operations, as found in the variable Prefix+"OP".
const (
	OpStart        = "start"
	OpFollow       = "follow"
	OpStatus       = "status"
	OpKill         = "kill"
	OpKillSession  = "kill_session"
	OpStage        = "stage"
	OpTerminal     = "terminal"
	OpLineMode     = "line_mode"
	OpMend         = "mend"
	OpScript       = "script"
	OpProbe        = "probe"
	OpSample       = "sample"
	OpWrite        = "file_write"
	OpRead         = "file_read"
	OpList         = "file_list"
	OpRemove       = "file_remove"
	OpFollowChange = "follow_change"
)

// Frame encodes a frame that has fields.
func Frame(nonce string, kind Kind, fields ...string) string {
	return "@" + nonce + ":" + strings.Join(append([]string{string(kind)}, fields...), ",") + ";\n"
}

// DataFrame encodes a Stdout or Stderr frame.
func DataFrame(nonce string, kind Kind, data []byte) string {
	return "@" + nonce + ":" + string(kind) + base64.StdEncoding.EncodeToString(data) + ";\n"
}
