package miosa

import (
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/cloud"
)

func TestUsageFollowsThePublishedPrice(t *testing.T) {
	t.Parallel()
	ran := func(lengths ...int) *sandbox {
		sb, from := (*Server)(nil).Blank(), time.Now()
		for _, n := range lengths {
			sb.Runs = append(sb.Runs, standin.Run{From: from, To: from.Add(cloud.Seconds(n))})
		}
		own(sb).lastUsage = &usage{5, 6}
		return sb
	}
	for i, c := range []struct {
		sb       *sandbox
		switches Switches
		want     usage
	}{
		{ran(403), Switches{}, usage{403, 1}},
		{ran(400, 4), Switches{}, usage{404, 2}},
		{ran(403), Switches{UsageRoundsDown: true}, usage{403, 0}},
		{ran(36_000_000), Switches{}, usage{36_000_000, 89262}},
		{ran(3600, 4), Switches{Usage: UsageResets}, usage{4, 1}},
		{ran(3600), Switches{Usage: UsageFrozen}, usage{5, 6}},
	} {
		if got := measure(c.sb, c.switches); got != c.want {
			t.Errorf("case %d: got %v, want %v", i, got, c.want)
		}
	}
}
