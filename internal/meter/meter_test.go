package meter_test

import (
	"flag"
	"math/big"
	"os"
	"testing"
	"time"

	"github.com/shopspring/decimal"
	"pgregory.net/rapid"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/meter/metertest"
)

func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

const (
	second meter.Time = 1000
	hour              = 3600 * second
	// hourOfE2B is the published price of 2 vCPUs and 512 MiB.
	hourOfE2B meter.Micros = 108_900
)

var (
	midnight  = meter.At(time.Date(2026, 12, 1, 0, 0, 0, 0, time.UTC))
	noon      = midnight + 12*hour
	published = metertest.Rates()
)

func running(from meter.Time) *meter.Meter {
	m := meter.New(events.E2B, 2, 512, from)
	m.Runs = meter.Spans{{From: from, To: meter.Forever}}
	return &m
}

// paid sums readings by holder; idle time goes under 0.
func paid(readings []meter.Reading) (ms map[meter.Holder]int64, amount map[meter.Holder]meter.Micros) {
	ms, amount = map[meter.Holder]int64{}, map[meter.Holder]meter.Micros{}
	for _, r := range readings {
		for _, s := range r.Shares {
			if s.Idle {
				s.Holder = 0
			}
			ms[s.Holder] += s.RunningMS
			amount[s.Holder] += s.Amount
		}
	}
	return ms, amount
}

func TestOneSecondReadingsCostOneHour(t *testing.T) {
	m := running(noon)
	m.Join(1, noon)
	var readings []meter.Reading
	for i := range meter.Time(3600) {
		readings = append(readings, m.Advance(published, noon+(i+1)*second, meter.Unlimited)...)
	}
	if _, amount := paid(readings); len(readings) != 3600 || amount[1] != hourOfE2B {
		t.Fatalf("%d readings cost %d, want 3600 that cost %d", len(readings), amount[1], hourOfE2B)
	}
}

func TestRemainderGoesRoundTheHolders(t *testing.T) {
	m := running(noon)
	for h := range meter.Holder(7) {
		m.Join(h+1, noon)
	}
	var readings []meter.Reading
	for i := range meter.Time(3600) {
		readings = append(readings, m.Advance(published, noon+(i+1)*second, meter.Unlimited)...)
	}
	ms, amount := paid(readings)
	for h := range ms {
		if extra := amount[h] - hourOfE2B/7; extra < 0 || extra > 1 || ms[h]-int64(hour)/7 > 1 {
			t.Errorf("holder %d paid %d for %d ms, want a seventh of the hour", h, amount[h], ms[h])
		}
	}
}

func TestReadingsAreCutAtMidnightAndAtARateChange(t *testing.T) {
	usd := decimal.RequireFromString
	rates, err := meter.NewRates([]meter.Rate{
		{Provider: events.E2B, From: (midnight + hour).UTC(), VCPUHourUSD: usd("1")},
		{Provider: events.E2B, From: (midnight - 48*hour).UTC(), VCPUHourUSD: usd("0.5")},
	})
	if err != nil {
		t.Fatal(err)
	}
	readings := running(midnight-hour).Advance(rates, midnight+2*hour, meter.Unlimited)
	if len(readings) != 3 || readings[0].To != midnight || readings[1].To != midnight+hour ||
		readings[1].USDPerHour != "1" || readings[2].USDPerHour != "2" || readings[2].Total != 4_000_000 {
		t.Fatalf("got %+v", readings)
	}
}

func TestALongPauseIsOneReading(t *testing.T) {
	m := running(noon)
	woke := noon + 400*24*hour
	m.Runs = meter.Spans{{From: noon, To: noon + hour}, {From: woke, To: woke + hour}}
	readings := m.Advance(published, woke+2*hour, meter.Unlimited)
	if len(readings) != 3 || readings[1].State != events.StateRunning || readings[1].Shares != nil || m.Total() != 2*hourOfE2B {
		t.Fatalf("got %+v", readings)
	}
}

func TestCorrectionRepaysThoseWhoHeldItThen(t *testing.T) {
	m := running(noon)
	m.Join(1, noon)
	m.Leave(1, noon+2*hour)
	m.Join(2, noon+2*hour)
	readings := m.Advance(published, noon+3*hour, meter.Unlimited)
	m.Runs = meter.Spans{{From: noon, To: noon + hour}}
	corrections := m.Advance(published, noon+3*hour, meter.Unlimited)

	if _, back := paid(corrections); back[1] != -hourOfE2B || back[2] != -hourOfE2B || corrections[0].From != noon+hour || corrections[0].Shares[0].Kind != events.KindCorrection {
		t.Fatalf("got %+v", corrections)
	}
	if _, amount := paid(append(readings, corrections...)); amount[1] != hourOfE2B || amount[2] != 0 || m.State != events.StatePaused {
		t.Fatalf("in the end %v is paid and the state is %s", amount, m.State)
	}
}

func TestTrueUp(t *testing.T) {
	setup := func() *meter.Meter {
		m := running(noon)
		m.Runs = meter.Spans{{From: noon, To: noon + hour}}
		m.Join(1, noon)
		m.Leave(1, noon+hour)
		return m
	}
	for figure, want := range map[meter.Micros]meter.Micros{
		0: hourOfE2B, hourOfE2B + events.Cent: hourOfE2B, hourOfE2B + events.Cent + 1: hourOfE2B + events.Cent + 1,
	} {
		m := setup()
		readings := m.Report(published, noon+5*hour, figure)
		if _, amount := paid(readings); amount[1] != want || *readings[len(readings)-1].Reported != figure {
			t.Errorf("with a figure of %d the last holder paid %d, want %d", figure, amount[1], want)
		}
	}

	t.Run("is used up by time that it covered, and by no other", func(t *testing.T) {
		m := setup()
		m.Report(published, noon+5*hour, 3*hourOfE2B)
		for _, step := range []struct {
			found meter.Span
			total meter.Micros
		}{
			{meter.Span{From: noon + 6*hour, To: noon + 7*hour}, 4 * hourOfE2B},
			{meter.Span{From: noon + hour, To: noon + 2*hour}, 4 * hourOfE2B},
			{meter.Span{From: noon + 2*hour, To: noon + 4*hour}, 5 * hourOfE2B},
		} {
			m.Runs = m.Runs.With(step.found)
			if m.Advance(published, noon+8*hour, meter.Unlimited); m.Total() != step.total {
				t.Fatalf("after finding %v the total is %d, want %d", step.found, m.Total(), step.total)
			}
		}
	})
}

func TestManyHoldersAreSpreadOverReadings(t *testing.T) {
	m := running(noon)
	for h := range meter.Holder(events.MaxOpenSessions) {
		m.Join(h+1, noon)
	}
	readings, end := m.Advance(published, noon+256*second, meter.Unlimited), noon
	for _, r := range readings {
		if r.From != end || len(r.Shares) > 64 {
			t.Fatalf("a reading starts at %d, not %d, or has %d shares", r.From, end, len(r.Shares))
		}
		end = r.To
	}
	if ms, _ := paid(readings); len(ms) != 256 || ms[1] != 1000 || ms[256] != 1000 {
		t.Fatalf("got %v", ms)
	}
}

// The model here is a flag for each millisecond, which shares nothing with the meter's spans.
func TestEachRunningMillisecondIsChargedOnce(t *testing.T) {
	const length = 4000
	usd, start := decimal.RequireFromString, midnight-length/2
	rates, err := meter.NewRates([]meter.Rate{
		{Provider: events.E2B, VCPUHourUSD: usd("5.04"), GiBHourUSD: usd("1.62")},
		{Provider: events.E2B, From: (start + 3000).UTC(), VCPUHourUSD: usd("7.7777"), GiBHourUSD: usd("0.0001")},
	})
	if err != nil {
		t.Fatal(err)
	}
	rapid.Check(t, func(t *rapid.T) {
		m, now := new(meter.New(events.E2B, 2, 512, start)), start
		var ran [length]bool
		var readings []meter.Reading
		holder := rapid.Custom(func(t *rapid.T) meter.Holder { return meter.Holder(rapid.IntRange(1, 4).Draw(t, "holder")) })
		t.Repeat(map[string]func(*rapid.T){
			"wait":  func(t *rapid.T) { now = min(start+length, now+meter.Time(rapid.IntRange(0, 700).Draw(t, "ms"))) },
			"join":  func(t *rapid.T) { m.Join(holder.Draw(t, "who"), now) },
			"leave": func(t *rapid.T) { m.Leave(holder.Draw(t, "who"), now) },
			"believe": func(t *rapid.T) {
				from := rapid.IntRange(0, length).Draw(t, "from")
				to, on := rapid.IntRange(from, length).Draw(t, "to"), rapid.Bool().Draw(t, "ran")
				for i := from; i < to; i++ {
					ran[i] = on
				}
				if span := (meter.Span{From: start + meter.Time(from), To: start + meter.Time(to)}); on {
					m.Runs = m.Runs.With(span)
				} else {
					m.Runs = m.Runs.Without(span)
				}
			},
			"read on a skewed clock": func(t *rapid.T) {
				skew := meter.Time(rapid.IntRange(-500, 500).Draw(t, "skew"))
				readings = append(readings, m.Advance(rates, now+skew, rapid.IntRange(0, 9).Draw(t, "room"))...)
			},
		})
		readings = append(readings, m.Advance(rates, start+length, meter.Unlimited)...)

		var wantMS int64
		exact := new(big.Rat)
		for i, on := range ran {
			if perHour := int64(10_890_000); on {
				if wantMS++; i >= 3000 {
					perHour = 15_555_450
				}
				exact.Add(exact, big.NewRat(perHour, int64(hour)))
			}
		}
		var ms int64
		var total meter.Micros
		end := start
		for i, r := range readings {
			corrects := len(r.Shares) > 0 && r.Shares[0].Kind == events.KindCorrection
			if !corrects && (r.From < end || r.To < r.From) || r.From < midnight && r.To > midnight {
				t.Fatalf("reading %+v runs backwards from %d, or over midnight", r, end)
			}
			if !corrects {
				end = r.To
			}
			for _, s := range r.Shares {
				ms, total = ms+s.RunningMS, total+s.Amount
			}
			if r.Seq != int64(i+1) || r.TotalMS != ms || r.Total != total {
				t.Fatalf("reading %d is %+v, but its entries so far sum to %d ms and %d", i+1, r, ms, total)
			}
		}
		if want := usd(exact.FloatString(0)).IntPart(); ms != wantMS || int64(total) != want {
			t.Fatalf("charged %d for %d ms, want %d for %d ms", total, ms, want, wantMS)
		}
	})
}
