// Package finance is what an analyst does with the ledger: reports, credits and
// repricing.
//
// It never writes to Postgres. A change to what somebody owes is an adjustment
// in the usage stream, which the settler books and a replay keeps. Each has an
// ID that is used once, so any verb here can be run again, or twice at once.
// Days and months are UTC, whatever the process or the database is set to.
package finance
