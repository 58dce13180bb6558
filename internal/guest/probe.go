package guest

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest/wire"
)

const (
	maxTools   = 64
	maxVersion = 64
	// answerTimeout is how long the login profile, and then the tools, get to answer.
	answerTimeout = 4 * time.Second
)

// Facts are what was found in a sandbox.
type Facts struct {
	Home           string
	Root, Terminal bool
	// Tools maps the common programs that a login shell finds to their versions.
	Tools map[string]string
	// Epoch names the spool and the boot; see [Ref.Epoch]. If the disk is too
	// full to make one, it names the spool and matches nothing in it.
	Epoch string
}

// Probe checks that the sandbox can run commands, describes it, and removes old
// spools. A tool too slow for the deadline of ctx is left out.
func (b Box) Probe(ctx context.Context) (Facts, error) { return b.ProbeTools(ctx, nil) }

// ProbeTools is Probe, looking also for the programs that an acquire names. One
// that is there and tells no version has the version "unknown".
func (b Box) ProbeTools(ctx context.Context, names []string) (Facts, error) {
	facts := Facts{Tools: map[string]string{}}
	c := b.newCall(wire.OpProbe, false)
	c.args.set("TOOLS", strings.Join(names, " "))
	maxWait := answerTimeout
	if deadline, ok := ctx.Deadline(); ok {
		maxWait = max(min(maxWait, time.Until(deadline)/3), 10*time.Millisecond)
	}
	c.args.set("ANSWER_WITHIN", fmt.Sprintf("%.3f", maxWait.Seconds()))
	c.note = func(kind wire.Kind, f []string) error {
		if kind != wire.Tool || len(f) != 2 || len(facts.Tools) == maxTools || len(f[0]) > events.MaxToolNameBytes || len(f[1]) > maxVersion {
			return wire.ErrDamaged
		}
		facts.Tools[f[0]] = f[1]
		return nil
	}
	a, err := b.run(ctx, c)
	switch {
	case errors.Is(err, errNoBash):
		return Facts{}, unfit([]string{"needs_bash"})
	case err != nil:
		return Facts{}, err
	case a.kind == wire.Refused:
		return Facts{}, unfit(a.fields)
	}
	if a.kind != wire.Probed || len(a.fields) != 4 {
		return Facts{}, wire.ErrDamaged
	}
	home, err := hex.DecodeString(a.fields[0])
	if err != nil {
		return Facts{}, wire.ErrDamaged
	}
	facts.Home, facts.Root, facts.Terminal = string(home), a.fields[1] == "1", a.fields[2] == "1"
	if validTag(a.fields[3], 100) {
		facts.Epoch = a.fields[3]
	}
	return facts, nil
}

// Sample measures the sandbox's load over 200 ms. Disk is that of the home.
func (b Box) Sample(ctx context.Context) (events.Sample, error) {
	a, err := b.run(ctx, b.newCall(wire.OpSample, false))
	if err != nil {
		return events.Sample{}, unread(err)
	}
	if a.kind != wire.Sampled || len(a.fields) != 6 {
		return events.Sample{}, wire.ErrDamaged
	}
	s := events.Sample{Warnings: []string{}}
	for i, gauge := range []struct {
		name    string
		percent *float64
		limit   float64
	}{{"cpu", &s.CPUPercent, 95}, {"memory", &s.MemoryPercent, 90}, {"disk", &s.DiskPercent, 90}} {
		used, usedErr := strconv.ParseInt(a.fields[2*i], 10, 64)
		total, totalErr := strconv.ParseInt(a.fields[2*i+1], 10, 64)
		if usedErr != nil || totalErr != nil || total <= 0 {
			return events.Sample{}, fmt.Errorf("the sandbox gives no figure for %s", gauge.name)
		}
		*gauge.percent = math.Round(1000*float64(min(max(used, 0), total))/float64(total)) / 10
		if *gauge.percent > gauge.limit {
			s.Warnings = append(s.Warnings, fmt.Sprintf("%s is above %g%%", gauge.name, gauge.limit))
		}
	}
	return s, nil
}
