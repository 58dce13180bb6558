// Package bench_test measures Sandmeter against baselines taken in the same run,
// with the same durability settings, and prints one table at the end:
//
//	go test ./internal/test/bench -run '^$' -bench . -benchtime 1x -timeout 60m
//
// docs/performance.md has the method. Add -scale 0.1 for a quick look at a tenth of each size.
package bench_test

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/jedib0t/go-pretty/v6/table"

	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

var scale = flag.Float64("scale", 1, "share of each benchmark's full size to run")

// scaled is a full size under -scale.
func scaled(n int) int { return max(1, int(float64(n)**scale)) }

func TestMain(m *testing.M) { testenv.Main(m) }

// comparison is one row of the table.
type comparison struct {
	work, baseline string
	// unit is that of both sets of samples, such as "/s", "ms" or "MB".
	unit         string
	ours, theirs []float64
	// target applies to the ratio of the medians, ours over theirs. The zero value is none.
	target target
}

func (c comparison) row() table.Row {
	ours, theirs := median(c.ours), median(c.theirs)
	return table.Row{c.work, figure(ours, c.unit), c.baseline, figure(theirs, c.unit), fmt.Sprintf("%.2fx", ours/theirs), c.target.judge(ours / theirs)}
}

type target struct{ least, most float64 }

func atLeast(ratio float64) target { return target{least: ratio} }
func atMost(ratio float64) target  { return target{most: ratio} }

func (t target) judge(ratio float64) string {
	switch {
	case t.least > 0 && ratio >= t.least:
		return fmt.Sprintf("at least %gx: met", t.least)
	case t.least > 0:
		return fmt.Sprintf("at least %gx: MISSED", t.least)
	case t.most > 0 && ratio <= t.most:
		return fmt.Sprintf("at most %gx: met", t.most)
	case t.most > 0:
		return fmt.Sprintf("at most %gx: MISSED", t.most)
	}
	return ""
}

// comparisons needs no lock, because benchmarks run one at a time.
var comparisons []comparison

// record adds a row to the table, and prints it at once in case the run goes no further.
func record(b *testing.B, c comparison) {
	b.Helper()
	if len(c.ours) == 0 || len(c.theirs) == 0 {
		b.Fatalf("%s: a side has no samples", c.work)
	}
	comparisons = append(comparisons, c)
	fmt.Printf("%s: %s; %s: %s; %s %s\n", c.row()...)
}

func printComparisons() {
	if len(comparisons) == 0 {
		return
	}
	t := table.NewWriter()
	t.AppendHeader(table.Row{"Work", "Median", "Baseline", "Its median", "Ratio", "Target"})
	for _, c := range comparisons {
		t.AppendRow(c.row())
	}
	fmt.Printf("\n%s\n", t.RenderMarkdown())
	if *scale != 1 {
		fmt.Printf("\nRun at %g of the full sizes, for which the targets are set.\n", *scale)
	}
}

func figure(v float64, unit string) string {
	if !strings.HasPrefix(unit, "/") {
		unit = " " + unit
	}
	if v >= 100 {
		return fmt.Sprintf("%.0f%s", v, unit)
	}
	return fmt.Sprintf("%.3g%s", v, unit)
}

func median(samples []float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[len(sorted)/2] + sorted[(len(sorted)-1)/2]) / 2
}

func perSecond(n int, since time.Time) float64 { return float64(n) / time.Since(since).Seconds() }

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

// peakMemoryMB is the most that a running process has had resident, or 0 once it has ended. It needs Linux.
func peakMemoryMB(pid int) float64 {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	kB, _, _ := strings.Cut(rest, "kB")
	n, _ := strconv.ParseFloat(strings.TrimSpace(kB), 64)
	return n / 1024
}

func must(b *testing.B, err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}
