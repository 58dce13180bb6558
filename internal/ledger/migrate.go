package ledger

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"

	"github.com/golang-migrate/migrate/v4"
	"github.com/golang-migrate/migrate/v4/database"
	"github.com/golang-migrate/migrate/v4/source/iofs"
	"github.com/jackc/pgx/v5"

	"github.com/sandmeter/sandmeter/migrations"
)

var (
	// ErrNotMigrated means that the database has no ledger yet, or an older one.
	ErrNotMigrated = errors.New("the ledger's schema is missing or out of date; start settler, which migrates it")
	// ErrOutdated means that the ledger is an older settler's, which would misread what this program posts.
	ErrOutdated = errors.New("the ledger's schema is out of date; start this version of settler, which migrates it")
	// ErrUnusable means that the database needs an operator. Trying again will not help.
	ErrUnusable = errors.New("the database cannot hold the ledger")
)

// migrationLock is the advisory lock of whoever migrates. It spells "sandmetr".
const migrationLock = 0x73616e646d657472

// latestVersion relies on migrations being numbered from 1 without holes.
func latestVersion() int {
	files, _ := fs.Glob(migrations.Files, "*.up.sql") // fails only on a malformed pattern
	return len(files)
}

// Ready returns nil if Postgres answers and has the schema that this program was built for.
func (l *Ledger) Ready(ctx context.Context) error {
	var version int
	var dirty bool
	err := l.pool.QueryRow(ctx, `SELECT version, dirty FROM ledger.schema_migrations`).Scan(&version, &dirty)
	switch state := sqlState(err); {
	case errors.Is(err, pgx.ErrNoRows), state == sqlUndefinedTable, state == sqlUndefinedSchema:
		return ErrNotMigrated
	case err != nil:
		return fmt.Errorf("query Postgres: %w", err)
	case dirty:
		return fmt.Errorf("%w: migration version %d was interrupted and is marked dirty. If its changes are all there, run "+
			`"UPDATE ledger.schema_migrations SET dirty = false"; if none is, run "%s" (as migrate force does); then start again`,
			ErrUnusable, version, undoVersion(version))
	case version > latestVersion():
		return fmt.Errorf("%w: its schema is version %d and this settler knows only %d; run a newer settler", ErrUnusable, version, latestVersion())
	case version < latestVersion():
		return ErrNotMigrated
	}
	return nil
}

func undoVersion(version int) string {
	if version <= 1 {
		return "DELETE FROM ledger.schema_migrations"
	}
	return fmt.Sprintf("UPDATE ledger.schema_migrations SET version = %d, dirty = false", version-1)
}

// Migrate brings the schema up to date, wholly or not at all. Several programs may call it at once.
func (l *Ledger) Migrate(ctx context.Context) error {
	if err := l.Ready(ctx); !errors.Is(err, ErrNotMigrated) {
		return err
	}
	if err := l.CheckMigration(ctx); err != nil {
		return err
	}
	tx, err := l.beginLocked(ctx, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, `SELECT pg_advisory_xact_lock($1)`, int64(migrationLock))
		return err
	})
	if err != nil {
		return fmt.Errorf("migrate the ledger: %w", err)
	}
	defer rollback(ctx, tx)
	if err := migrateIn(ctx, tx); err != nil {
		return fmt.Errorf("migrate the ledger: %w", err)
	}
	if err := tx.Commit(ctx); err != nil {
		return fmt.Errorf("migrate the ledger: %w", err)
	}
	return nil
}

func migrateIn(ctx context.Context, tx pgx.Tx) error {
	if encoding := tx.Conn().PgConn().ParameterStatus("server_encoding"); encoding != "UTF8" && encoding != "SQL_ASCII" {
		return fmt.Errorf("%w: its encoding is %s, which not every user ID fits; create it with ENCODING 'UTF8'", ErrUnusable, encoding)
	}
	// Even with IF NOT EXISTS, creating a schema takes a right that its owner may lack.
	_, err := tx.Exec(ctx, `
		SET LOCAL statement_timeout = 0;
		DO $$ BEGIN IF to_regnamespace('ledger') IS NULL THEN CREATE SCHEMA ledger; END IF; END $$;
		CREATE TABLE IF NOT EXISTS ledger.schema_migrations (version bigint PRIMARY KEY, dirty boolean NOT NULL)`)
	if err != nil {
		return err
	}
	driver := txDriver{ctx: ctx, tx: tx}
	before, _, err := driver.Version()
	if err != nil {
		return err
	}
	source, err := iofs.New(migrations.Files, ".")
	if err != nil {
		return err
	}
	m, err := migrate.NewWithInstance("iofs", source, "ledger", driver)
	if err != nil {
		return err
	}
	// One at a time: after a failure, Up leaves behind a goroutine for each later file.
	for version := max(before, 0); version < latestVersion(); version++ {
		if err := m.Steps(1); err != nil {
			return err
		}
	}
	if before < statementsVersion {
		return backfill(ctx, tx)
	}
	return nil
}

// txDriver lets golang-migrate work inside our transaction. Its own Postgres
// driver commits the dirty mark first, so that a settler killed while migrating
// would stop every other until an operator came. The version table is the same.
type txDriver struct {
	ctx context.Context
	tx  pgx.Tx
}

func (txDriver) Open(string) (database.Driver, error) { return nil, errors.ErrUnsupported }
func (txDriver) Drop() error                          { return errors.ErrUnsupported }

// The transaction's owner holds the lock and the connection.
func (txDriver) Lock() error   { return nil }
func (txDriver) Unlock() error { return nil }
func (txDriver) Close() error  { return nil }

func (d txDriver) Run(migration io.Reader) error {
	sql, err := io.ReadAll(migration)
	if err != nil {
		return err
	}
	// The schema is there by now, and the first migration may not be edited.
	_, err = d.tx.Exec(d.ctx, strings.Replace(string(sql), "CREATE SCHEMA IF NOT EXISTS ledger;", "", 1))
	return err
}

func (d txDriver) SetVersion(version int, dirty bool) error {
	if _, err := d.tx.Exec(d.ctx, `DELETE FROM ledger.schema_migrations`); err != nil {
		return err
	}
	_, err := d.tx.Exec(d.ctx, `INSERT INTO ledger.schema_migrations VALUES ($1, $2)`, version, dirty)
	return err
}

func (d txDriver) Version() (version int, dirty bool, err error) {
	err = d.tx.QueryRow(d.ctx, `SELECT version, dirty FROM ledger.schema_migrations`).Scan(&version, &dirty)
	if errors.Is(err, pgx.ErrNoRows) {
		return database.NilVersion, false, nil
	}
	return version, dirty, err
}
