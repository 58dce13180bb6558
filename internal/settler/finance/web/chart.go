package web

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
)

// The plot's edges, in pixels from the top. Across, it is laid out in percent,
// so that it fits any width without shrinking its text.
const plotTop, plotBottom = 10, 200

// chart is a month's daily spend as bars stacked by provider. It leaves out
// adjustments, since one credit can dwarf a month of usage.
type chart struct {
	Series []series
	Ticks  []tick
	Days   []day
}

type series struct {
	Provider string
	Amount   events.Micros
}

type tick struct {
	Y     float64
	Label string
}

type day struct {
	Date time.Time
	// X, Middle and Width are percentages.
	X, Middle, Width string
	Labelled         bool
	Bars             []bar
}

type bar struct {
	series
	Y, Height float64
	// top is where the bar reaches in the stack, which for a negative amount lies below zero.
	top events.Micros
}

func newChart(month finance.Period, spend []ledger.DaySpend) chart {
	var c chart
	count := int(month.End.Sub(month.Start).Hours() / 24)
	across := func(days float64) string { return fmt.Sprintf("%.2f%%", 100*days/float64(count)) }
	for i := range count {
		c.Days = append(c.Days, day{
			Date: month.Start.AddDate(0, 0, i), Labelled: i == 0 || i%5 == 4,
			X: across(float64(i) + 0.14), Middle: across(float64(i) + 0.5), Width: across(0.72),
		})
	}
	above, below := make([]events.Micros, count), make([]events.Micros, count)
	for _, s := range spend {
		i, amount := s.Day.UTC().Day()-1, s.Usage()
		if amount == 0 {
			continue
		}
		above[i] += max(amount, 0)
		top := above[i]
		if amount < 0 {
			top, below[i] = below[i], below[i]+amount
		}
		c.Days[i].Bars = append(c.Days[i].Bars, bar{series: series{s.Provider, amount}, top: top})
		c.addToSeries(s.Provider, amount)
	}
	c.scale(slices.Min(below), slices.Max(above))
	return c
}

func (c *chart) addToSeries(provider string, amount events.Micros) {
	i, found := slices.BinarySearchFunc(c.Series, provider, func(s series, p string) int { return cmp.Compare(s.Provider, p) })
	if !found {
		c.Series = slices.Insert(c.Series, i, series{Provider: provider})
	}
	c.Series[i].Amount += amount
}

// scale chooses round ticks that enclose low and high, and places the bars between them.
func (c *chart) scale(low, high events.Micros) {
	step := roundStep((high - low) / 5)
	low, high = (low-step+1)/step*step, max((high+step-1)/step, 1)*step
	y := func(m events.Micros) float64 {
		return plotBottom - (plotBottom-plotTop)*float64(m-low)/float64(high-low)
	}
	for i := range (high-low)/step + 1 {
		m := low + i*step
		label := money(m)
		if step >= 100*events.Cent {
			label = strings.TrimSuffix(label, ".00")
		}
		c.Ticks = append(c.Ticks, tick{y(m), label})
	}
	for _, d := range c.Days {
		for i, b := range d.Bars {
			d.Bars[i].Y = y(b.top)
			d.Bars[i].Height = max(y(b.top-max(b.Amount, -b.Amount))-y(b.top), 1)
		}
	}
}

// roundStep is the least of 1, 2, 5, 10, 20… that exceeds n.
func roundStep(n events.Micros) events.Micros {
	for power := events.Micros(1); ; power *= 10 {
		for _, step := range []events.Micros{power, 2 * power, 5 * power} {
			if step > n {
				return step
			}
		}
	}
}
