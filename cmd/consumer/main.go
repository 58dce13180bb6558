// Command consumer carries out sandbox commands from NATS JetStream, and meters the sandboxes.
package main

import (
	"os"
	"runtime/debug"

	"github.com/alecthomas/kong"

	"github.com/sandmeter/sandmeter/internal/consumer"
	"github.com/sandmeter/sandmeter/internal/ops"
)

func main() {
	var cli struct {
		ops.VersionFlag
		Config consumer.Config `embed:""`
		Log    ops.LogConfig   `embed:""`
	}
	ops.DropEmptyEnv()
	if os.Getenv("GOGC") == "" {
		// Thousands of followed commands are mostly stacks and buffers, which Go's default would let double.
		debug.SetGCPercent(50)
	}
	if os.Getenv("GOMEMLIMIT") == "" {
		// The commands in hand are bounded. This keeps their garbage from taking the process past 1 GiB.
		debug.SetMemoryLimit(900 << 20)
	}
	parsed := kong.Parse(&cli, kong.Name("consumer"), kong.Description("Runs agents' commands in sandboxes on MIOSA and E2B, and meters them."))
	ctx, stop := ops.UntilSignal()
	defer stop()
	parsed.FatalIfErrorf(consumer.Run(ctx, cli.Config, cli.Log.Logger(os.Stderr)))
}
