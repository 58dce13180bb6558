// Package settler is the settler's command line: each verb's flags, and what it
// prints. The work is done by the packages settle and finance.
package settler

import (
	"context"
	"log/slog"
	"os"
	"runtime/debug"

	"github.com/alecthomas/kong"

	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/ops"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
)

// cli is the command line. A verb's Run may take a context.Context, a settle.Config and a *slog.Logger.
type cli struct {
	ops.VersionFlag
	Config settle.Config `embed:""`
	Log    ops.LogConfig `embed:""`

	Settle  settleVerb  `cmd:"" default:"1" help:"Migrate the ledger and keep it up to date with the usage stream. This is the default."`
	Replay  replayVerb  `cmd:"" help:"Rebuild the ledger from the usage stream, or check it against the stream."`
	Archive archiveVerb `cmd:"" help:"Write every settled event to standard output, as JSON Lines."`
	Import  importVerb  `cmd:"" help:"Publish those events of an archive that the usage stream lacks."`

	Finance financeVerbs `embed:""`
}

type settleVerb struct{}

func (settleVerb) Run(ctx context.Context, cfg settle.Config, log *slog.Logger) error {
	holdMemory()
	return settle.Run(ctx, cfg, log)
}

// holdMemory is for verbs that work through the stream in batches. Those keep about
// 140 MB live at most, and Go's default would double whichever peak it happened to see.
func holdMemory() {
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(224 << 20)
	}
}

// Main runs the verb that the command line names, and exits if it fails.
func Main() {
	ops.DropEmptyEnv()
	var c cli
	parsed := kong.Parse(&c, kong.Name("settler"), kong.Description("Keeps Sandmeter's ledger: what each sandbox cost, and who is charged."))

	ctx, stop := ops.UntilSignal()
	defer stop()
	parsed.BindTo(ctx, (*context.Context)(nil))
	parsed.FatalIfErrorf(ledger.WithRemedy(parsed.Run(c.Config, c.Log.Logger(os.Stderr))))
}
