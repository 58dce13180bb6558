// Package cli is the verbs of the sandmeter program.
//
// Standard output is what was asked for: under run and shell, the sandbox's own
// output and nothing else; under mcp, the protocol. No verb dials an address that it was not given, or
// that a live stack did not announce.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/alecthomas/kong"

	"github.com/sandmeter/sandmeter/internal/ops"
	"github.com/sandmeter/sandmeter/internal/stack/demo"
)

type commandLine struct {
	ops.VersionFlag

	Demo     demoVerb     `cmd:"" help:"Watch a session fall back from MIOSA to E2B, and find both charges in the ledger. Needs no set-up."`
	Up       upVerb       `cmd:"" help:"Run the whole stack on this machine until Ctrl-C: on stand-ins, or on real providers if their keys are set."`
	Run      runVerb      `cmd:"" help:"Run a command in a sandbox, and print what it cost."`
	Shell    shellVerb    `cmd:"" help:"Open a terminal in a sandbox."`
	Cp       copyVerb     `cmd:"" help:"Copy a file or folder to or from a sandbox."`
	Ps       psVerb       `cmd:"" help:"Show the sandboxes, sessions and commands that are running now."`
	Limit    limitVerb    `cmd:"" help:"Show or set the most that a user may spend in a month."`
	MCP      mcpVerb      `cmd:"" name:"mcp" help:"Give an MCP host a sandbox, over standard input and output."`
	Doctor   doctorVerb   `cmd:"" help:"Check the settings, NATS, Postgres, the PostHog flag and the providers."`
	Provider providerVerb `cmd:"" help:"Keep new sessions away from a provider, or let them back."`
	Host     hostVerb     `cmd:"" name:"host-stack" hidden:""` // the name is stack.HostVerb
}

type demoVerb struct{}

func (demoVerb) Run(ctx context.Context) error { return demo.Run(ctx, os.Stdout) }

// exit ends the program with a code, after saying why if there is a cause.
type exit struct {
	code  int
	cause error
}

func (e exit) Error() string { return fmt.Sprint("exit status ", e.code) }

// Main runs the program, and gives its exit code.
func Main(args []string) int {
	ops.DropEmptyEnv()
	parser := kong.Must(&commandLine{}, kong.Name("sandmeter"), kong.PostBuild(fitSettings),
		kong.Description("Cloud sandboxes for agents, and a ledger of what they cost. New here? Try `sandmeter demo`."),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true}))
	if len(args) == 0 {
		args = []string{"--help"}
	}
	parsed, err := parser.Parse(args)
	if err != nil {
		note("%v; see `sandmeter --help`", err)
		return exitUsage
	}
	ctx, stop := untilSignal()
	defer stop()
	parsed.BindTo(ctx, (*context.Context)(nil))
	err = parsed.Run()
	ending, chosen := errors.AsType[exit](err)
	if !chosen && err != nil {
		ending = exit{1, err}
	}
	if sig, signalled := errors.AsType[signalError](context.Cause(ctx)); signalled && errors.Is(ending.cause, context.Canceled) {
		ending = exit{sig.exitCode(), sig}
	}
	if ending.cause != nil {
		note("%v", ending.cause)
	}
	return ending.code
}

// fitSettings adapts the consumer's settings, which several verbs take, to each of them.
func fitSettings(k *kong.Kong) error {
	return kong.Visit(k.Model, func(node kong.Visitable, next kong.Next) error {
		if verb, ok := node.(*kong.Node); ok {
			for _, flag := range verb.Flags {
				fitSetting(verb.Name, flag)
			}
		}
		return next(nil)
	})
}

// clientVerbs take the consumer's settings only for the stack that they may start, so their help leaves those out.
var clientVerbs = []string{"run", "shell", "cp", "ps", "limit", "mcp"}

func fitSetting(verb string, flag *kong.Flag) {
	startsStack := verb == "up" || slices.Contains(clientVerbs, verb)
	connects := slices.Contains([]string{"nats-url", "nats-creds", "nats-tls-ca", "nats-tls-cert", "nats-tls-key"}, flag.Name)
	undefault := func(placeholder, instead string) {
		flag.Default, flag.HasDefault, flag.PlaceHolder = "", false, placeholder
		flag.Help += " " + instead
	}
	switch {
	case flag.Name == "nats-url":
		undefault("URL", "By default a running `sandmeter up`.")
	case flag.Name == "deployment" && startsStack:
		undefault("NAME", "By default one generated for the data folder.")
	case flag.Name == "http-addr" && startsStack:
		undefault("ADDR", "By default a free loopback port.")
	}
	switch {
	case verb == "up":
		flag.Hidden = connects || flag.Name == "nats-replicas"
	case slices.Contains(clientVerbs, verb):
		flag.Hidden = !connects && flag.Name != "home" && (flag.Group == nil || flag.Group.Key != "Options")
	case verb == "provider":
		flag.Hidden = flag.Name == "nats-replicas"
	}
}

// note tells the person something, apart from the output that they asked for.
func note(format string, args ...any) {
	fmt.Fprintln(os.Stderr, "sandmeter:", strings.ReplaceAll(fmt.Sprintf(format, args...), "\n", "\n           "))
}
