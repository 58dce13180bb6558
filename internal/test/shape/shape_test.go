// Package shape_test holds the tree to the layout that CONTRIBUTING.md describes.
package shape_test

import (
	"os/exec"
	"path"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/sandmeter/sandmeter/"

type side string

const (
	outer    side = "outer"
	consumer side = "the consumer's side"
	settler  side = "the settler's side"
	shared   side = "shared"
)

type layer struct {
	folder string
	side   side
}

// layers is the order of imports: a package may import its own layer and those below it.
// A package belongs to the longest folder that holds it.
var layers = []layer{
	{"cmd", outer},
	{"api", outer},
	{"deploy", outer},
	{"examples", outer},
	{"internal/test", outer},
	{"internal/cli", outer},
	{"internal/stack", outer},

	{"internal/consumer", consumer},
	{"internal/consumer/commands", consumer},
	{"internal/consumer/sessions", consumer},
	{"internal/consumer/reconcile", consumer},
	{"internal/consumer/workspace", consumer},
	{"internal/consumer/sandboxes", consumer},
	{"internal/consumer/rollout", consumer},
	{"internal/consumer/placement", consumer},
	{"internal/consumer/store", consumer},
	{"internal/consumer/state", consumer},
	{"internal/guest", consumer},
	{"internal/providers", consumer},

	{"internal/settler", settler},
	{"internal/ledger", settler},
	{"migrations", settler},

	{"client", shared},
	{"internal/meter", shared},
	{"internal/sheet", shared},
	{"internal/streams", shared},
	{"internal/clock", shared},
	{"internal/ops", shared},
	{"internal/wait", shared},
	{"internal/events", shared},
}

func within(pkg, folder string) bool { return pkg == folder || strings.HasPrefix(pkg, folder+"/") }

func layerOf(t *testing.T, pkg string) int {
	t.Helper()
	found := -1
	for i, l := range layers {
		if within(pkg, l.folder) && (found < 0 || len(l.folder) > len(layers[found].folder)) {
			found = i
		}
	}
	if found < 0 {
		t.Fatalf("%s is in no layer; add it to this test and to CONTRIBUTING.md", pkg)
	}
	return found
}

// forTests reports whether only tests may import a package.
func forTests(pkg string) bool {
	return within(pkg, "internal/test") || strings.HasSuffix(path.Base(pkg), "test") || path.Base(pkg) == "scripted"
}

// list gives one of go list's fields, Imports or Deps, for each of our packages. Tests' own imports are not among them.
func list(t *testing.T, field string) map[string][]string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), "go", "list", "-f", `{{.ImportPath}} {{join .`+field+` " "}}`, module+"...").Output()
	if err != nil {
		t.Fatal(err)
	}
	packages := map[string][]string{}
	for line := range strings.Lines(string(out)) {
		names := strings.Fields(line)
		packages[strings.TrimPrefix(names[0], module)] = names[1:]
	}
	return packages
}

func ours(imports []string) (own []string) {
	for _, pkg := range imports {
		if rest, found := strings.CutPrefix(pkg, module); found {
			own = append(own, rest)
		}
	}
	return own
}

func TestImportsGoDownAndTheTwoSidesStayApart(t *testing.T) {
	t.Parallel()
	for pkg, imports := range list(t, "Imports") {
		if forTests(pkg) {
			continue
		}
		for _, imported := range ours(imports) {
			from, to := layerOf(t, pkg), layerOf(t, imported)
			switch own, other := layers[from].side, layers[to].side; {
			case forTests(imported):
				t.Errorf("%s imports %s, which is for tests", pkg, imported)
			case to < from:
				t.Errorf("%s imports %s, which is above it", pkg, imported)
			case own != outer && other != shared && own != other:
				t.Errorf("%s is on %s, and imports %s from %s", pkg, own, imported, other)
			}
		}
	}
}

func TestEachServerLinksOnlyItsOwnSide(t *testing.T) {
	t.Parallel()
	deps := list(t, "Deps")
	for program, own := range map[string]side{"cmd/consumer": consumer, "cmd/settler": settler} {
		if len(deps[program]) == 0 {
			t.Fatalf("there is no %s", program)
		}
		for _, pkg := range ours(deps[program]) {
			if s := layers[layerOf(t, pkg)].side; (s != own && s != shared) || forTests(pkg) {
				t.Errorf("%s links %s", program, pkg)
			}
		}
		for _, pkg := range []string{"testing", "net/http/httptest", "github.com/nats-io/nats-server/v2/server"} {
			if slices.Contains(deps[program], pkg) {
				t.Errorf("%s links %s", program, pkg)
			}
		}
	}
}

func TestDecisionsDoNoInputOrOutput(t *testing.T) {
	t.Parallel()
	imports := list(t, "Imports")
	for _, pkg := range []string{"internal/consumer/state", "internal/consumer/placement", "internal/meter"} {
		if len(imports[pkg]) == 0 {
			t.Fatalf("there is no %s", pkg)
		}
		for _, imported := range imports[pkg] {
			for _, impure := range []string{"os", "net", "log", "github.com/nats-io", "github.com/jackc", module + "internal/streams"} {
				if within(imported, impure) {
					t.Errorf("%s imports %s", pkg, imported)
				}
			}
		}
	}
}

func TestOnlyTheRegistryKnowsWhichProvidersThereAre(t *testing.T) {
	t.Parallel()
	for pkg, imports := range list(t, "Imports") {
		if layers[layerOf(t, pkg)].side == outer || within(pkg, "internal/providers") {
			continue
		}
		for _, imported := range ours(imports) {
			if within(imported, "internal/providers/miosa") || within(imported, "internal/providers/e2b") {
				t.Errorf("%s imports %s", pkg, imported)
			}
		}
	}
}
