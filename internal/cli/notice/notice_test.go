package notice

import (
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
)

func TestEachPieceOfNewsIsToldOnce(t *testing.T) {
	at := time.Date(2026, 12, 1, 10, 30, 0, 0, time.UTC)
	for want, sandbox := range map[string]events.Sandbox{
		"the files of miosa:a are not here":       {LeftBehind: "miosa:a"},
		"from miosa:a, and are up to date":        {Restored: &events.Restored{From: "miosa:a", Complete: true}},
		"as they were at 2026-12-01 10:30:00":     {LeftBehind: "miosa:a", Restored: &events.Restored{From: "miosa:a", CheckpointAt: at}},
		`are kept as "a", "\x1b[2J"`:              {Restored: &events.Restored{Conflicts: []string{"a", "\x1b[2J"}}},
		"loss of this sandbox: the store is full": {CheckpointError: "the store is full"},
		"went back to 2026-12-01 10:30:00":        {RolledBackTo: at},
	} {
		var once Once
		result := &events.Result{Op: events.OpExec, Sandbox: &sandbox}
		if got := strings.Join(once.Of(result), "\n"); !strings.Contains(got, want) {
			t.Errorf("%q is not in %q", want, got)
		}
		if again := once.Of(result); len(again) > 0 {
			t.Errorf("told again: %q", again)
		}
	}
}
