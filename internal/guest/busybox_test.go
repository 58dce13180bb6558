//go:build busybox

package guest_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
)

// E2B's Alpine templates have bash and util-linux, and BusyBox in place of coreutils.
func TestBusyBoxIsNamedAndNothingPretendsToWork(t *testing.T) {
	s := setupImage(t)
	busybox, err := exec.LookPath("busybox")
	must(t, err)
	s.probe()
	for _, tool := range neededTools {
		if tool != "setsid" {
			must(t, os.Remove(s.home+"/bin/"+tool))
			must(t, os.Symlink(busybox, s.home+"/bin/"+tool))
		}
	}
	_, err = s.Probe(s.ctx)
	is(t, err, guest.ErrUnfit)
	equal(t, fmt.Sprint(err, " names them"), strings.Contains(fmt.Sprint(err), "reduced base64, chmod, chown, dd, mv, realpath, stat, touch,"), true)

	// A session that was open already is not probed again.
	s.eachOperation("c", func(what string, err error, worked bool) {
		if _, refused := errors.AsType[*events.Error](err); refused == worked {
			t.Errorf("%s gave error %v, and its having worked is %t", what, err, worked)
		}
	})
}
