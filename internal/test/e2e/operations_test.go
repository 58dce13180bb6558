package e2e

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// names gives every match of pattern in the repository's files.
func (w *world) names(pattern string, files ...string) (all []string) {
	w.t.Helper()
	for _, file := range files {
		text, err := os.ReadFile("../../../" + file)
		w.must(err)
		found := regexp.MustCompile(pattern).FindAllString(string(text), -1)
		if found == nil {
			w.t.Fatalf("%s has nothing like %s", file, pattern)
		}
		all = append(all, found...)
	}
	return all
}

func TestAlertsAndRunbookNameRealMetrics(t *testing.T) {
	w := setup(t)
	settler := w.Settler()
	w.OK(s1.Acquire(""))
	names := w.names(`sandmeter_[a-z0-9_]*_[a-z0-9]+`, "deploy/alerts.yml", "docs/runbook.md")
	missing := ""
	defer func() { t.Log("last missing:", missing) }()
	testenv.Eventually(t, "every metric to be served", func() bool {
		_, served := w.consumer.Get("/metrics")
		_, more := settler.Get("/metrics")
		for _, missing = range names {
			if !strings.Contains(served+more, "\n"+missing) {
				return false
			}
		}
		return true
	})
}

func TestEverySettingIsDocumented(t *testing.T) {
	w := setup(t)
	documented := strings.Join(w.names("`[A-Z][A-Z0-9_]+`", "docs/settings.md"), "")
	for _, program := range []string{"consumer", "settler"} {
		p := testenv.Start(t, testenv.Build(t, program), nil, "--help")
		p.Wait()
		settings := regexp.MustCompile(`\(\$([A-Z0-9_]+)\)`).FindAllStringSubmatch(p.Output(), -1)
		equal(t, program+" having settings", len(settings) > 5, true)
		for _, setting := range settings {
			equal(t, setting[1]+" being documented", strings.Contains(documented, "`"+setting[1]+"`"), true)
		}
	}
}
