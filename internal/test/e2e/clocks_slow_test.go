//go:build slow

package e2e

import (
	"testing"
	"time"
)

func TestChargesHoldAtEachOffsetOfEachClock(t *testing.T) {
	var cases []clockSkews
	for _, skew := range []time.Duration{2 * time.Second, 30 * time.Second, 10 * time.Minute} {
		cases = append(cases, clockSkews{providers: skew}, clockSkews{providers: -skew}, clockSkews{nats: skew}, clockSkews{nats: -skew})
	}
	checkClockSkews(t, cases...)
}
