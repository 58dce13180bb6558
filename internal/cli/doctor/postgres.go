package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
)

func (d *doctor) checkPostgres(ctx context.Context) []line {
	const name = "Postgres"
	if d.DatabaseURL == "" {
		return []line{{skipped, name, "DATABASE_URL is not set; only the settler needs it", ""}}
	}
	l, err := ledger.Open(ctx, d.DatabaseURL)
	if err != nil {
		return []line{{failed, name, err.Error(), "Correct DATABASE_URL. Special characters in a password need percent-encoding."}}
	}
	defer l.Close()
	var state ledger.State
	var warnings []string
	// Finance's role may read the views, but not the schema's version.
	if err = l.Ready(ctx); err == nil || ledger.Forbidden(err) {
		state, warnings, err = readState(ctx, l)
	}
	if errors.Is(err, ledger.ErrNotMigrated) || errors.Is(err, ledger.ErrOutdated) {
		if err = l.CheckMigration(ctx); err == nil {
			return []line{{warned, name, "it answers, but the ledger's schema is missing or out of date", "Start the settler, which migrates it."}}
		}
	}
	if err != nil {
		return []line{{failed, name, err.Error(), postgresRemedy(err)}}
	}
	lines := []line{{passed, name, "it answers, and has the ledger's schema", ""}}
	if len(warnings) > 0 {
		return append(lines, line{warned, "ledger", strings.Join(warnings, "\n"), "The settler's /readyz says what holds it up, and `settler replay --check` names what differs from the stream."})
	}
	detail := fmt.Sprintf("settled through %s UTC, with no gaps and no rejected events", state.SettledThrough.UTC().Format(time.DateTime))
	return append(lines, line{passed, "ledger", detail, ""})
}

// readState gives a settler that has only just started the time to show itself.
func readState(ctx context.Context, l *ledger.Ledger) (state ledger.State, warnings []string, err error) {
	for deadline := time.Now().Add(3 * time.Second); ; time.Sleep(100 * time.Millisecond) {
		err = l.Read(ctx, func(snapshot *ledger.Snapshot) (err error) {
			state = snapshot.State
			warnings, err = finance.Warnings(ctx, snapshot, finance.AllTime(), nil, time.Now())
			return err
		})
		if err != nil || !state.SettledThrough.IsZero() || time.Now().After(deadline) {
			return state, warnings, err
		}
	}
}

func postgresRemedy(err error) string {
	if errors.Is(err, ledger.ErrUnusable) || errors.Is(err, ledger.ErrCannotMigrate) {
		return "Do as that says; the settler will not work until then."
	}
	return cmp.Or(ledger.Remedy(err), "Start Postgres, or correct the host, port and sslmode in DATABASE_URL.")
}
