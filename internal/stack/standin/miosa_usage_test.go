package standin

import (
	"testing"
	"time"
)

func TestUsageFollowsThePublishedPrice(t *testing.T) {
	t.Parallel()
	ran := func(lengths ...int) *sandbox {
		sb, from := (*MIOSA)(nil).blank(), time.Now()
		for _, n := range lengths {
			sb.Runs = append(sb.Runs, Run{From: from, To: from.Add(seconds(n))})
		}
		miosaOf(sb).lastUsage = &usage{5, 6}
		return sb
	}
	for i, c := range []struct {
		sb       *sandbox
		switches MIOSASwitches
		want     usage
	}{
		{ran(403), MIOSASwitches{}, usage{403, 1}},
		{ran(400, 4), MIOSASwitches{}, usage{404, 2}},
		{ran(403), MIOSASwitches{UsageRoundsDown: true}, usage{403, 0}},
		{ran(36_000_000), MIOSASwitches{}, usage{36_000_000, 89262}},
		{ran(3600, 4), MIOSASwitches{Usage: UsageResets}, usage{4, 1}},
		{ran(3600), MIOSASwitches{Usage: UsageFrozen}, usage{5, 6}},
	} {
		if got := measure(c.sb, c.switches); got != c.want {
			t.Errorf("case %d: got %v, want %v", i, got, c.want)
		}
	}
}
