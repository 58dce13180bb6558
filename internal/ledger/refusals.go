package ledger

import (
	"context"
	"errors"
	"fmt"
	"strings"
)

// oldestPostgres is the first version with multiranges.
const oldestPostgres = 14

// Remedy says what an operator can do about a refusal by Postgres, or by a pooler
// before it. It is empty for any other error. The error itself names the cause.
func Remedy(err error) string {
	switch state := sqlState(err); {
	case strings.HasPrefix(state, "28"):
		return "Correct the user and password in DATABASE_URL, or let them in by pg_hba.conf."
	case state == "3D000":
		return "Create the database with `createdb`, or correct its name in DATABASE_URL."
	case state == sqlInsufficientPrivilege:
		return "A settler's role must own the schema ledger, or be allowed to create it; a reader's needs deploy/finance-role.sql; a replay's also needs TEMPORARY on the database."
	case state == "25006":
		return "DATABASE_URL names a standby or a read-only role, and the settler and replay need to write."
	case state == "53300":
		return "Postgres has no connection to spare. Raise its limit, or lower pool_max_conns in DATABASE_URL."
	case state == "53100":
		return "Postgres's disk is full. Nothing is lost: the stream keeps the events until there is room."
	case state == "08P01":
		return "If that is a pooler's answer, check its user, its database and the parameters in DATABASE_URL. It must pool by session or by transaction."
	}
	return ""
}

// WithRemedy adds the [Remedy] to an error that has one.
func WithRemedy(err error) error {
	if remedy := Remedy(err); remedy != "" {
		return fmt.Errorf("%w. %s", err, remedy)
	}
	return err
}

// Forbidden reports whether err is Postgres refusing a role something for want of a privilege.
func Forbidden(err error) bool { return sqlState(err) == sqlInsufficientPrivilege }

// ErrCannotMigrate means that this role, on this server, cannot create the ledger or bring it up to date.
var ErrCannotMigrate = errors.New("the ledger cannot be migrated")

// CheckMigration changes nothing, and fails with [ErrCannotMigrate] if it can tell that [Ledger.Migrate] would be refused.
func (l *Ledger) CheckMigration(ctx context.Context) error {
	var role, database string
	var version int
	var readOnly, hasSchema, mayCreate bool
	err := l.pool.QueryRow(ctx, `
		SELECT quote_ident(current_user), quote_ident(current_database()), current_setting('server_version_num')::int / 10000,
		       current_setting('transaction_read_only')::boolean, ledger IS NOT NULL,
		       coalesce(has_schema_privilege(ledger, 'CREATE'), has_database_privilege(current_database(), 'CREATE'))
		FROM to_regnamespace('ledger') AS ledger`).Scan(&role, &database, &version, &readOnly, &hasSchema, &mayCreate)
	switch {
	case err != nil:
		return fmt.Errorf("query Postgres: %w", err)
	case version < oldestPostgres:
		return fmt.Errorf("%w: it needs Postgres %d or later, and this is %d", ErrCannotMigrate, oldestPostgres, version)
	case readOnly:
		return fmt.Errorf("%w: the server is a standby, or the role %s is read-only", ErrCannotMigrate, role)
	case !mayCreate && hasSchema:
		return fmt.Errorf(`%w: permission denied, since the role %s may not create tables in the schema ledger; have an administrator run "ALTER SCHEMA ledger OWNER TO %[2]s"`,
			ErrCannotMigrate, role)
	case !mayCreate:
		return fmt.Errorf(`%w: permission denied, since the role %s may not create a schema in the database %s; have an administrator run "CREATE SCHEMA ledger AUTHORIZATION %[2]s"`,
			ErrCannotMigrate, role, database)
	}
	return nil
}
