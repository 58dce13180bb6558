// Package finance is what an analyst does with the ledger: reports, credits,
// repricing and closing a month.
//
// It never writes to Postgres. An adjustment, a close and an acceptance are events
// in the usage stream, which the settler books and a replay keeps. They are posted
// all or none, and only in knowledge of every earlier posting; see [posting]. So
// any verb here can be killed, run again, or run twice at once.
// Days and months are UTC, whatever the process or the database is set to.
package finance
