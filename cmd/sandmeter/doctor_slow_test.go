//go:build slow

package main

import (
	"testing"
	"time"

	e2bstandin "github.com/sandmeter/sandmeter/internal/stack/standin/e2b"
	miosastandin "github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
)

func TestLiveDoctorWithEverySwitchTheOtherWay(t *testing.T) {
	d, miosa, e2b := setup(t).providers()
	miosa.Set(func(s *miosastandin.Switches) {
		s.Envelope, s.StreamKey, s.StripNewlines, s.MaxExecTimeout, s.SmallUSDPerHour = miosastandin.EnvelopeWrapped, "text", true, 300, "0.15"
		s.HangUpKills, s.RateLimit = true, 30000
		s.DuplicateName422, s.KeepDestroyedNames, s.NotFoundAfterDestroy, s.NullRuntime, s.Usage = true, true, true, true, miosastandin.UsageResets
	})
	e2b.Set(func(s *e2bstandin.Switches) {
		s.IgnoreIdempotency, s.NoEventsAsNotFound, s.SnapshotTime, s.EventDelay = true, true, 2*time.Second, 3*time.Second
	})
	d.shows(d.do(0, "doctor", "--live").Stdout(),
		`record form +wrapped.*rate limit is 30000`, `dropped stream +the command is ended`, `keys \["text"\]; newlines are stripped`, `long exec timeout +refused`, `duplicate name +refused with HTTP 422`,
		`^warn +price +small costs \$0.150000 .*\n +To mend: .*RATES_FILE`, `usage, resumed +the counters start again`,
		`usage, destroyed +HTTP 404`, `gives no total_runtime_sec`, `record, destroyed +HTTP 404`, `destroyed name +refused`,
		`idempotency key +ignored`, `without events +HTTP 404`, `pause event +came within`, `execution_time +2s longer`)
	d.allDestroyed(miosa.Sandboxes(), e2b.Sandboxes())
}
