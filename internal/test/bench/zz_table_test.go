package bench_test

import "testing"

// BenchmarkTable prints what the others recorded. It runs last, because this file's name sorts last.
func BenchmarkTable(b *testing.B) {
	printComparisons()
	b.SkipNow()
}
