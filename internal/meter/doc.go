// Package meter turns a sandbox's running time into readings.
//
// Its arithmetic does no I/O and reads no clock. Amounts come from rounding the
// running total, so cutting a period into more readings never changes its cost.
package meter
