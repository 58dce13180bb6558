// Package migrations holds the ledger's schema, as golang-migrate files.
//
// A released file never changes. Each runs inside one transaction, and alters
// a view with CREATE OR REPLACE so that grants and views built on it survive.
package migrations

import "embed"

// Files are the migrations.
//
//go:embed *.sql
var Files embed.FS
