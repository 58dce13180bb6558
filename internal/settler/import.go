package settler

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
)

type importVerb struct {
	File    string `arg:"" help:"What settler archive wrote, or - for standard input."`
	Partial bool   `help:"Import an archive that was cut short. The ledger then warns of an unfinished import."`
}

func (v importVerb) Run(ctx context.Context, cfg settle.Config, log *slog.Logger) (err error) {
	file := os.Stdin
	if v.File != "-" {
		if file, err = os.Open(v.File); err != nil {
			return err
		}
		defer func() { _ = file.Close() }()
	}
	result, err := settle.Import(ctx, cfg.NATS, file, settle.ImportOptions{Partial: v.Partial, Progress: showImportProgress()}, log)
	switch {
	case err != nil:
		return err
	case result.Added+result.Present == 0:
		fmt.Println("Nothing to import: the archive is empty.")
	case result.Added == 0:
		fmt.Printf("Nothing to import: the stream already has all %d events.\n", result.Present)
	default:
		fmt.Printf("Imported %d events; the stream already had %d.\n", result.Added, result.Present)
	}
	for _, m := range result.Months {
		fmt.Printf("Changed the past month %s by %s.", m.Month, finance.Dollars(m.Amount))
		if m.Closed {
			fmt.Print(" It is closed, so what was invoiced stays, and the next statement takes what is new.")
		}
		fmt.Println()
	}
	remark("warning", importWarnings(result))
	return nil
}

func importWarnings(result settle.Imported) (warnings []string) {
	for _, gap := range result.Gaps {
		warnings = append(warnings, fmt.Sprintf("line %d: sandbox %s: %s.", gap.Line, gap.Sandbox, gap.Problem))
	}
	if result.GapCount > 0 {
		warnings = append(warnings, fmt.Sprintf(`Gaps in the readings: %d. They are in ledger.gaps, and keep their months from being closed until they are mended or accepted.`, result.GapCount))
	}
	if result.Rivals > 0 {
		warnings = append(warnings, fmt.Sprintf("The stream has other events first under %d of the archive's keys. A ledger that has the archive's keeps them, "+
			"but a new one would settle the others. ledger.rejected_events shows those left out.", result.Rivals))
	}
	switch {
	case result.Unfinished:
		warnings = append(warnings, fmt.Sprintf(`The archive was cut short, and lacks %d of its events. Import the whole of it, or run "settler accept --import".`, result.Missing))
	case result.Missing > 0:
		warnings = append(warnings, fmt.Sprintf("The archive lacks %d of the events that it was written with.", result.Missing))
	}
	return warnings
}

// showImportProgress writes whole lines, at most one a second and one at the end, so that it reads the same in a log.
func showImportProgress() func(settle.ImportStage, uint64, uint64) {
	formats := map[settle.ImportStage]string{
		settle.StageChecking: "checked %s events", settle.StageComparing: "compared with %s messages in the stream", settle.StagePublishing: "published %s events",
	}
	shown := time.Now()
	return func(stage settle.ImportStage, done, total uint64) {
		if finished := stage == settle.StagePublishing && done == total; !finished && time.Since(shown) < time.Second {
			return
		}
		if shown = time.Now(); done > total {
			fmt.Fprintf(os.Stderr, formats[stage]+"\n", fmt.Sprint(done))
		} else {
			fmt.Fprintf(os.Stderr, formats[stage]+" (%d%%)\n", fmt.Sprintf("%d of %d", done, total), 100*done/max(total, 1))
		}
	}
}
