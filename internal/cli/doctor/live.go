package doctor

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmeter/sandmeter/internal/cli/doctor/conformance"
	"github.com/sandmeter/sandmeter/internal/cli/doctor/livecheck"
	"github.com/sandmeter/sandmeter/internal/guest"
)

const (
	// checksAtOnce keeps a small sandbox, and a low rate limit, from failing a check.
	checksAtOnce = 3
	// visitLimit ends a visit before the provider would pause its sandbox.
	visitLimit = 8 * time.Minute
)

// visit tries a sandbox at every provider that was reached, all at once.
func (d *doctor) visit(ctx context.Context, sites []*site) {
	policy, err := d.Consumer.Policy()
	var jobs []func(context.Context) []line
	var headings, marks []string
	for _, s := range sites {
		if s.reached && err == nil {
			v := livecheck.NewVisit(s.provider, policy.Rates, policy.AcquireTimeout)
			jobs = append(jobs, func(ctx context.Context) []line { return s.visit(ctx, v) })
			headings, marks = append(headings, s.Title), append(marks, v.Spec.Mark.Deployment+" at "+s.Title)
		}
	}
	if len(jobs) == 0 {
		d.out.print(line{failed, "live", "no sandbox was tried", "--live needs valid settings, and a key that a provider accepts."})
		return
	}
	fmt.Fprintf(d.out.w, "\nTrying a sandbox, marked %s.\nThis takes up to two minutes. All that is made is destroyed, also after Ctrl-C.\n", strings.Join(marks, " and "))
	d.out.width = len("an ID without events")
	inOrder(ctx, jobs, func(lines []line) {
		fmt.Fprintf(d.out.w, "\n%s\n", headings[0])
		headings = headings[1:]
		d.out.print(lines...)
	})
	if d.out.counts[unseen] > 0 {
		fmt.Fprintf(d.out.w, "\n%q is how the provider behaved; %q could not be observed.\n", seen, unseen)
	}
}

func (s *site) visit(ctx context.Context, v *livecheck.Visit) (lines []line) {
	defer func() { lines = append(lines, s.cleanUp(ctx, v)) }()
	bounded, cancel := context.WithTimeout(ctx, visitLimit)
	defer cancel()
	lines = s.try(bounded, v)
	if ctx.Err() != nil {
		return nil // what failed was only interrupted
	}
	if bounded.Err() != nil {
		lines = append(lines, line{failed, "time", "not finished after " + visitLimit.String(), "Check the network and " + s.Title + "'s status."})
	}
	return lines
}

func (s *site) try(ctx context.Context, v *livecheck.Visit) []line {
	began := time.Now()
	if err := v.Open(ctx); err != nil {
		return []line{{failed, "create", err.Error(), s.remedy(err)}}
	}
	made := v.Sandbox
	lines := []line{{passed, "create", fmt.Sprintf("%s, with %d vCPUs and %d MiB, ready after %s", made.ID, made.VCPUs, made.MemoryMB, time.Since(began).Round(time.Millisecond)), ""}}
	lines = append(lines, s.conform(ctx, guest.Box{Provider: s.provider, ID: made.ID})...)
	lines = append(lines, s.review(ctx, made.ID)...)
	v.AskAll(ctx)
	for _, f := range v.Findings {
		l := line{seen, f.Question, f.Answer, f.Remedy}
		switch f.Kind {
		case livecheck.Unobserved:
			l.status = unseen
		case livecheck.Worrying:
			l.status = warned
		case livecheck.Failed:
			l.status, l.remedy = failed, "Sandmeter relies on this. Check the key's rights and "+s.Title+"'s status; if it fails again, report it to Sandmeter's maintainers."
		case livecheck.Observed:
		}
		lines = append(lines, l)
	}
	return lines
}

func (s *site) conform(ctx context.Context, box guest.Box) []line {
	facts, err := box.Probe(ctx)
	if err != nil {
		return []line{{failed, "probe", err.Error(), s.remedy(err)}}
	}
	checks := conformance.Checks()
	lines := make([]line, len(checks))
	var group errgroup.Group
	group.SetLimit(checksAtOnce)
	for i, check := range checks {
		group.Go(func() error {
			switch err := check.Run(ctx, box, facts); {
			case err == nil:
				lines[i] = line{passed, check.Name, "", ""}
			case errors.Is(err, conformance.ErrNotOffered):
				lines[i] = line{skipped, check.Name, err.Error(), ""}
			default:
				lines[i] = line{failed, check.Name, err.Error(), s.remedy(err)}
			}
			return nil
		})
	}
	_ = group.Wait() // each outcome is in its line
	return lines
}

func (s *site) cleanUp(ctx context.Context, v *livecheck.Visit) line {
	const name = "clean-up"
	destroyed, err := v.Close(ctx)
	remedy := fmt.Sprintf("In %s's console, destroy any sandbox whose metadata names %s. It pauses by itself after %s.", s.Title, v.Spec.Mark.Deployment, v.Spec.TTL)
	switch {
	case errors.Is(err, livecheck.ErrMayLand):
		return line{warned, name, err.Error(), remedy}
	case err != nil:
		return line{failed, name, err.Error(), remedy}
	case len(destroyed) == 0:
		return line{passed, name, "nothing was made", ""}
	}
	return line{passed, name, "destroyed " + strings.Join(destroyed, " and "), ""}
}
