package miosa_test

import (
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
)

func TestEnvArrivesWholeAndTheScriptRunsOnce(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		set      switches
		requests int
	}{
		"taken":   {switches{}, 2},
		"dropped": {switches{DropEnv: true}, 3},
		"refused": {switches{MaxEnvValue: 4096}, 3},
		"cut":     {switches{MaxEnvValue: 4096, CutEnvValues: true}, 3},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, client, cloud := setupStandIn(t, c.set)
			created, err := client.Create(ctx, spec)
			must(t, err)
			_, err = client.WaitReady(ctx, created.ID)
			must(t, err)
			value := strings.Repeat("it's ж $(x)\n", 500)
			for range 2 {
				var out strings.Builder
				command := providers.Command{Script: `echo >>~/runs; printf %s "$A" | wc -c; exit 1`, Env: map[string]string{"A": value}, Stdout: &out}
				code, err := client.Exec(ctx, created.ID, command)
				if err != nil || code != 1 || strings.TrimSpace(out.String()) != "6500" {
					t.Fatalf("got %q, code %d, %v", out.String(), code, err)
				}
			}
			runs, _ := os.ReadFile(cloud.Home(created.ID) + "/runs")
			if requests := cloud.Count(standin.CallExec); len(runs) != 2 || requests != c.requests {
				t.Errorf("2 execs made %d runs in %d requests, want %d requests", len(runs), requests, c.requests)
			}

			// What fits neither way is a certain refusal, after which the caller can upload it.
			large := strings.Repeat("x", 100<<10)
			_, err = client.Exec(ctx, created.ID, providers.Command{Script: "true", Env: map[string]string{"A": large, "B": large}})
			if refused := errors.Is(err, providers.ErrInvalid) && providers.Refused(err); refused != (name != "taken") {
				t.Errorf("a large env gave %v", err)
			}
		})
	}
}
