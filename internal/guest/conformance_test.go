package guest_test

import (
	"testing"

	"github.com/sandmeter/sandmeter/internal/cli/doctor/conformance"
)

func TestConformanceWithoutPrivileges(t *testing.T) {
	s := setup(t)
	s.replaceTool("sudo", "exit 1")
	s.write(".profile", "echo welcome; echo warning >&2; PATH=/usr/bin:/bin VALUE=profile; cd /\n")
	s.unprivileged()
	facts, err := s.Probe(s.ctx)
	must(t, err)
	for _, check := range conformance.Checks() {
		t.Run(check.Name, func(t *testing.T) {
			t.Parallel()
			err := check.Run(s.ctx, s.Box, facts)
			if check.Name == "run as" || check.Name == "raw files" {
				is(t, err, conformance.ErrNotOffered)
			} else if err != nil {
				t.Error(err)
			}
		})
	}
}
