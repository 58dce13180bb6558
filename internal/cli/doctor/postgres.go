package doctor

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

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
	var standing ledger.Standing
	// Finance's role may read the views, but not the schema's version.
	if err = l.Ready(ctx); err == nil || sqlState(err) == insufficientPrivilege {
		standing, err = readStanding(ctx, l)
	}
	switch {
	case errors.Is(err, ledger.ErrNotMigrated):
		return []line{{warned, name, "it answers, but the ledger's schema is missing or out of date", "Start the settler, which migrates it."}}
	case err != nil:
		return []line{{failed, name, err.Error(), postgresRemedy(err)}}
	}
	lines := []line{{passed, name, "it answers, and has the ledger's schema", ""}}
	if warnings := finance.Warnings(standing, ledger.Selection{Basis: ledger.BasisUsage}, nil, time.Now()); len(warnings) > 0 {
		return append(lines, line{warned, "ledger", strings.Join(warnings, "\n"), "The settler's /readyz says what holds it up, and `settler replay --check` names what differs from the stream."})
	}
	detail := fmt.Sprintf("settled through %s UTC, with no gaps and no rejected events", standing.SettledThrough.UTC().Format(time.DateTime))
	return append(lines, line{passed, "ledger", detail, ""})
}

// readStanding gives a settler that has only just started the time to show itself.
func readStanding(ctx context.Context, l *ledger.Ledger) (standing ledger.Standing, err error) {
	for deadline := time.Now().Add(3 * time.Second); ; time.Sleep(100 * time.Millisecond) {
		err = l.Read(ctx, func(books *ledger.Books) error { standing = books.Standing; return nil })
		if err != nil || !standing.SettledThrough.IsZero() || time.Now().After(deadline) {
			return standing, err
		}
	}
}

const (
	insufficientPrivilege = "42501"
	invalidAuthorization  = "28"
	noSuchDatabase        = "3D000"
)

func sqlState(err error) string {
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok {
		return refusal.Code
	}
	return ""
}

func postgresRemedy(err error) string {
	switch state := sqlState(err); {
	case errors.Is(err, ledger.ErrUnusable):
		return "Do as that says; the settler will not start until then."
	case strings.HasPrefix(state, invalidAuthorization):
		return "Correct the user and password in DATABASE_URL, or let them in by pg_hba.conf."
	case state == noSuchDatabase:
		return "Create the database with `createdb`, or correct its name in DATABASE_URL."
	case state == insufficientPrivilege:
		return "Use the settler's role in DATABASE_URL, or grant this one the views in schema ledger."
	}
	return "Start Postgres, or correct the host, port and sslmode in DATABASE_URL."
}
