// Package meter turns a sandbox's running time into readings.
//
// A [Meter] holds what is believed (when the sandbox ran, and who held it) apart
// from what has been charged. Callers only edit the beliefs. [Meter.Advance]
// charges the difference: new time as ordinary readings, and a changed belief
// about time already charged as corrections. So readings can be put off for any
// length of time without loss.
//
// Its arithmetic does no I/O and reads no clock. Amounts come from rounding the
// running total, so cutting a period into more readings never changes its cost.
package meter
