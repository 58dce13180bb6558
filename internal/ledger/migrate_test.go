package ledger_test

import (
	"errors"
	"io/fs"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/migrations"
)

func TestSettlersMigrateAtOnce(t *testing.T) {
	t.Parallel()
	b := open(t, testenv.Database(t))
	if err := b.Ready(t.Context()); !errors.Is(err, ledger.ErrNotMigrated) {
		t.Fatalf("before migrating: %v", err)
	}
	var settlers errgroup.Group
	for range 4 {
		settlers.Go(func() error { return b.Migrate(t.Context()) })
	}
	check(t, settlers.Wait())
	check(t, b.Ready(t.Context()))
}

func TestAFailedMigrationLeavesNothing(t *testing.T) {
	t.Parallel()
	b := open(t, testenv.Database(t))
	b.Rows(t, `CREATE SCHEMA ledger; CREATE TABLE ledger.gaps ()`)
	if err := b.Migrate(t.Context()); err == nil || len(err.Error()) > 300 {
		t.Fatalf("want a short error about the table in the way of a view, got %v", err)
	}
	b.Want(t, `SELECT tablename FROM pg_tables WHERE schemaname = 'ledger'`, "gaps")
	b.Rows(t, `DROP TABLE ledger.gaps`)
	check(t, b.Migrate(t.Context()))
}

func TestAnInterruptedMigrationNamesItsVersionAndAWayOutThatWorks(t *testing.T) {
	t.Parallel()
	b := setup(t)
	b.Rows(t, `UPDATE ledger.schema_migrations SET dirty = true`)
	version := b.Rows(t, `SELECT version FROM ledger.schema_migrations`)[0]
	err := b.Migrate(t.Context())
	if !errors.Is(err, ledger.ErrUnusable) || !strings.Contains(err.Error(), "version "+version) {
		t.Fatalf("got %v", err)
	}
	b.Rows(t, regexp.MustCompile(`"(.*?)"`).FindStringSubmatch(err.Error())[1])
	check(t, b.Migrate(t.Context()))

	b.Rows(t, `UPDATE ledger.schema_migrations SET version = version + 1`)
	if err := b.Migrate(t.Context()); !errors.Is(err, ledger.ErrUnusable) {
		t.Fatalf("on a newer schema: %v", err)
	}
}

func TestDownMigrationsUndoTheUps(t *testing.T) {
	t.Parallel()
	b := setup(t)
	downs, err := fs.Glob(migrations.Files, "*.down.sql")
	check(t, err)
	for _, name := range slices.Backward(downs) {
		sql, err := migrations.Files.ReadFile(name)
		check(t, err)
		b.Rows(t, string(sql))
	}
	b.Rows(t, `DELETE FROM ledger.schema_migrations`)
	check(t, b.Migrate(t.Context()))
}
