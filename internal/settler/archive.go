package settler

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"time"

	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
)

type archiveVerb struct{}

// Run needs no NATS, since losing it is one reason to make an archive.
func (archiveVerb) Run(ctx context.Context, cfg settle.Config) error {
	l, err := ledger.Open(ctx, cfg.DatabaseURL)
	if err != nil {
		return err
	}
	defer l.Close()
	// Asked first, so that a warning errs on the side of caution.
	var warnings []string
	err = l.Read(ctx, func(books *ledger.Books) (err error) {
		warnings, err = finance.Warnings(ctx, books, finance.AllTime(), nil, time.Now())
		return err
	})
	if err != nil {
		return err
	}
	count, err := settle.Archive(ctx, l, os.Stdout)
	if err != nil {
		return err
	}
	fmt.Fprintf(os.Stderr, "Archived %d events.\n", count)
	remark("warning", warnings)
	return nil
}

type importVerb struct {
	File string `arg:"" help:"What settler archive wrote, or - for standard input."`
}

func (v importVerb) Run(ctx context.Context, cfg settle.Config, log *slog.Logger) error {
	file, err := openArchive(v.File)
	if err != nil {
		return err
	}
	defer file.Close()
	result, err := settle.Import(ctx, cfg.NATS, file, log)
	switch {
	case err != nil:
		return err
	case result == settle.Imported{}:
		fmt.Println("Nothing to import: the archive is empty.")
	case result.Added == 0:
		fmt.Printf("Nothing to import: the stream already has all %d events.\n", result.Present)
	default:
		fmt.Printf("Imported %d events; the stream already had %d.\n", result.Added, result.Present)
	}
	if result.Rivals > 0 {
		remark("warning", []string{fmt.Sprintf("The stream has other events first under %d of the archive's keys. A ledger that has the archive's keeps them, "+
			"but a new one would settle the others. ledger.rejected_events shows those left out.", result.Rivals)})
	}
	return nil
}

// openArchive gives something that can be read twice, as an import does, even if name is a pipe.
func openArchive(name string) (io.ReadSeekCloser, error) {
	var file io.ReadSeekCloser = os.Stdin
	if name != "-" {
		var err error
		if file, err = os.Open(name); err != nil {
			return nil, err
		}
	}
	if offset, err := file.Seek(0, io.SeekCurrent); err == nil && offset == 0 {
		return file, nil
	}
	defer file.Close()
	copied, err := spool(file)
	if err != nil {
		return nil, fmt.Errorf("copy the archive to a temporary file: %w", err)
	}
	return copied, nil
}

// spool copies r to a file that is gone once it is closed.
func spool(r io.Reader) (*os.File, error) {
	file, err := os.CreateTemp("", "sandmeter-import-")
	if err != nil {
		return nil, err
	}
	_ = os.Remove(file.Name()) // where an open file cannot be removed, it stays in the temporary folder
	if _, err = io.Copy(file, r); err == nil {
		_, err = file.Seek(0, io.SeekStart)
	}
	if err != nil {
		_ = file.Close()
		return nil, err
	}
	return file, nil
}
