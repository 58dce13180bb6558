//go:build slow

package main

import (
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

func TestBreakAndMendAStandIn(t *testing.T) {
	d := setup(t).with(onMIOSA)
	d.shows(d.do(1, "provider", "break", "miosa").Stderr(), "no `sandmeter up` is running")
	up := d.up()
	d.shows(d.do(2, "provider", "break", "modal").Stderr(), "miosa or e2b")
	d.shows(d.do(0, "run", "true").Stderr(), "on miosa:")

	for range 2 {
		d.shows(d.do(0, "provider", "break", "MIOSA").Stdout(), "^Broke miosa")
	}
	d.shows(d.do(0, "run", "true").Stderr(), "on e2b:", "miosa could not deliver")

	d.shows(d.do(0, "provider", "mend", "miosa").Stdout(), "^Mended miosa")
	testenv.Eventually(t, "sessions to go back", func() bool { return strings.Contains(d.do(0, "run", "true").Stderr(), "on miosa:") })
	d.stop(up)
	d.nothingIsLeft()
}
