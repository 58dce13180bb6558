// Package faulttest runs a whole deployment of real processes under a seeded
// workload and a seeded schedule of faults. docs/faults.md gives the method.
//
// It judges only from outside: by the streams and the ledger's views, held
// against the stand-ins' own record and the marks that commands leave on disk.
// It never reads a consumer's records, and never computes with the meter's code.
package faulttest
