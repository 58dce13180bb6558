package guest_test

import (
	"context"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/guest/wire"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// setupTools gives a sandbox whose login shell finds only the tools under ~/tools.
func setupTools(t *testing.T) *sandbox {
	s := setup(t)
	s.replaceTool("sudo", "exit 1")
	s.write(".profile", "echo hello; PATH=~/tools\n")
	return s
}

func (s *sandbox) probe() guest.Facts {
	s.t.Helper()
	facts, err := s.Probe(s.ctx)
	must(s.t, err)
	return facts
}

func TestProbeAsksEachToolOnceUntilItChanges(t *testing.T) {
	s := setupTools(t)
	s.write("tools/node", "#!/bin/sh\necho >>asked; echo v20.1.2")
	s.write("tools/git", "#!/bin/sh\necho >>asked; echo needs libc 2.40; exit 1")
	for range 2 {
		facts := s.probe()
		equal(t, "tools", len(facts.Tools), 1)
		equal(t, "node", facts.Tools["node"], "20.1.2")
		equal(t, "home", facts.Home, s.home)
	}
	equal(t, "questions", s.read("asked"), "\n\n")
	s.write("tools/node", "#!/bin/sh\necho v22.0.0")
	equal(t, "node", s.probe().Tools["node"], "22.0.0")
}

func TestProbeDoesNotWaitForAToolThatHangs(t *testing.T) {
	s := setupTools(t)
	// It is found whether or not the profile answers in so short a time.
	s.write(".profile", "PATH=~/bin\n")
	s.write("bin/hangs", "#!/bin/sh\necho 1.0; exec /bin/sleep 300")
	s.args["ANSWER_WITHIN"] = "0.5"
	facts, err := s.ProbeTools(s.ctx, []string{"hangs"})
	must(t, err)
	equal(t, "its version", facts.Tools["hangs"], "unknown")
}

func TestProbeFitsItsWaitsIntoItsDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var within string
		box := guest.Box{Provider: &local{before: func(c *providers.Command) error {
			within = c.Env[wire.Prefix+"ANSWER_WITHIN"]
			return errLeave
		}}}
		ctx, cancel := context.WithTimeout(t.Context(), 9*time.Second)
		defer cancel()
		_, err := box.Probe(ctx)
		is(t, err, errLeave)
		equal(t, "seconds for each wait", within, "3.000")
	})
}

func TestProbeRenewsARemovedOrUnusableSpool(t *testing.T) {
	s := setupTools(t)
	equal(t, "epoch", s.probe().Epoch, s.epoch)
	must(t, os.RemoveAll(s.spool))
	s.write("../spool", "in the way")
	job := s.job("c", "true")
	job.Epoch = s.probe().Epoch
	_, err := s.follow(job)
	is(t, err, guest.ErrNotStarted)
	_, err = s.follow(s.job("d", "true"))
	is(t, err, guest.ErrLost)
}

func TestProbeRemovesOnlyOldSpools(t *testing.T) {
	s := setupTools(t)
	for _, id := range []string{"old", "young", "followed"} {
		s.run(s.job(id, "true"))
	}
	for path, hours := range map[string]int{
		spooled + "old": 50, claims + "old.a": 50, spooled + "young": 47, claims + "young.a": 47, spooled + "followed": 50, claims + "epoch": 50,
	} {
		then := time.Now().Add(-time.Duration(hours) * time.Hour)
		must(t, os.Chtimes(s.home+"/"+path, then, then))
	}
	s.probe()
	for path, want := range map[string]bool{
		spooled + "old": false, claims + "old.a": false, spooled + "young": true, claims + "young.a": true, spooled + "followed": true, claims + "epoch": true,
	} {
		equal(t, path+" exists", s.exists(path), want)
	}
}

func BenchmarkProbe(b *testing.B) {
	s := setup(b)
	b.Run("first", func(b *testing.B) {
		for b.Loop() {
			must(b, os.RemoveAll(s.spool))
			s.probe()
		}
	})
	b.Run("again", func(b *testing.B) {
		for b.Loop() {
			s.probe()
		}
	})
}
