package guest

import (
	"embed"
	"encoding/base64"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/sandmeter/sandmeter/client/shell"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest/wire"
)

//go:embed scripts/*.sh
var scripts embed.FS

// runProgram is the only script that a provider is given. The program travels
// in the environment, where a user's "pkill -f" does not match it.
const runProgram = `eval "$` + wire.Prefix + `PROGRAM"`

var (
	supervisor    = assemble("claim", "tree", "profile", "op_supervise")
	readProgram   = assemble("op_file")
	changeProgram = assemble("claim", "epoch", "find", "change", "op_file")
	programs      = map[string]string{
		wire.OpStart:        assemble("claim", "epoch", "find", "prepare", "follower", "op_start"),
		wire.OpFollow:       assemble("claim", "epoch", "find", "follower", "op_follow"),
		wire.OpStatus:       assemble("claim", "epoch", "find", "follower", "op_status"),
		wire.OpKill:         assemble("claim", "epoch", "find", "tree", "stopper", "op_kill"),
		wire.OpKillSession:  assemble("claim", "find", "tree", "stopper", "op_kill_session"),
		wire.OpStage:        assemble("claim", "prepare", "op_stage"),
		wire.OpTerminal:     assemble("claim", "tree", "profile", "op_terminal"),
		wire.OpLineMode:     assemble("claim", "op_line_mode"),
		wire.OpMend:         assemble("op_mend"),
		wire.OpScript:       assemble("choose", "op_script"),
		wire.OpProbe:        assemble("epoch", "choose", "profile", "op_probe"),
		wire.OpSample:       assemble("op_sample"),
		wire.OpRead:         readProgram,
		wire.OpList:         readProgram,
		wire.OpWrite:        changeProgram,
		wire.OpRemove:       changeProgram,
		wire.OpFollowChange: assemble("claim", "epoch", "find", "change", "op_follow_change"),
	}
)

// assemble joins scripts after base.sh, without comments and indentation.
func assemble(names ...string) string {
	var program strings.Builder
	for _, name := range append([]string{"base"}, names...) {
		text, err := scripts.ReadFile("scripts/" + name + ".sh")
		if err != nil {
			panic(err)
		}
		for line := range strings.Lines(string(text)) {
			if line = strings.TrimLeft(line, "\t"); line != "\n" && line[0] != '#' {
				program.WriteString(line)
			}
		}
	}
	return program.String()
}

// arguments are the variables that a program reads.
type arguments map[string]string

func (a arguments) set(name, value string) { a[wire.Prefix+name] = value }

func (a arguments) get(name string) string { return a[wire.Prefix+name] }

func (a arguments) setInt(name string, value int64) { a.set(name, fmt.Sprint(value)) }

func (a arguments) setFlag(name string, on bool) {
	if on {
		a.set(name, "1")
	}
}

func (a arguments) size() int { return events.Env(a).Size() }

// maxPiece stays under the kernel's 128 KiB for one variable.
const maxPiece = 96 << 10

// setPieces spreads value over variables whose names sort in order, and returns
// the shell's expression for the whole.
func (a arguments) setPieces(name, value string) string {
	var whole strings.Builder
	for i := 0; value != ""; i++ {
		n := min(len(value), maxPiece)
		// Each piece travels as a JSON string, so it must hold whole characters.
		for n < len(value) && n > maxPiece-utf8.UTFMax && !utf8.RuneStart(value[n]) {
			n--
		}
		piece := fmt.Sprintf("%s_%02d", name, i)
		a.set(piece, value[:n])
		whole.WriteString("$" + wire.Prefix + piece)
		value = value[n:]
	}
	return whole.String()
}

// setData sends bytes, for a program to decode from its DATA_ variables.
func (a arguments) setData(data []byte) { a.setPieces("DATA", base64.StdEncoding.EncodeToString(data)) }

// exports is a shell command that sets variables.
func exports(variables map[string]string) string {
	if len(variables) == 0 {
		return ":"
	}
	var line strings.Builder
	line.WriteString("builtin export --")
	for _, name := range slices.Sorted(maps.Keys(variables)) {
		line.WriteString(" " + shell.Quote(name+"="+variables[name]))
	}
	return line.String()
}
