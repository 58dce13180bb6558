package guest

import (
	"cmp"
	"context"
	"encoding/hex"
	"fmt"
	"io"
	"maps"
	"strconv"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/guest/wire"
)

// Script is a bash program of the consumer's own. It runs in the home, as the
// ordinary account, with no profile, no standard input and no claim. $SPOOL is
// a private folder outside the home that survives a restart, in which names
// that begin with a dot are never swept. $STAGING is where transfers are staged.
type Script struct {
	Text string
	// Env holds its arguments, of up to 128 KiB each.
	Env map[string]string
	// Stdout, if set, gets exactly the bytes that it printed, once it has ended.
	Stdout io.Writer
	// Timeout is how long it is waited for. The default is two minutes. A sandbox that goes silent is given up on sooner.
	Timeout time.Duration
}

// ScriptError is a script's exit with a code other than 0.
type ScriptError struct {
	Code int
	// Stderr is the end of what it wrote there.
	Stderr string
}

func (e *ScriptError) Error() string {
	return fmt.Sprintf("a script in the sandbox ended with code %d: %s", e.Code, e.Stderr)
}

// RunScript runs a script once. After an error other than *[ScriptError] or
// [ErrNotStarted], it may still be running.
func (b Box) RunScript(ctx context.Context, script Script) error {
	c := b.newBeatingCall(wire.OpScript, false)
	maps.Copy(c.args, script.Env)
	c.args.set("SCRIPT", script.Text)
	c.limit = cmp.Or(script.Timeout, briefLimit)
	c.data = func(_ wire.Kind, data []byte) (err error) {
		if script.Stdout != nil {
			_, err = script.Stdout.Write(data)
		}
		return err
	}
	a, err := b.run(ctx, c)
	if err != nil {
		return unstarted(err)
	}
	if a.kind != wire.Done || len(a.fields) != 2 {
		return a.failure("the home")
	}
	code, codeErr := strconv.Atoi(a.fields[0])
	stderr, hexErr := hex.DecodeString(a.fields[1])
	switch {
	case codeErr != nil || hexErr != nil:
		return wire.ErrDamaged
	case code != 0:
		return &ScriptError{Code: code, Stderr: strings.ToValidUTF8(strings.TrimSpace(string(stderr)), "?")}
	}
	return nil
}
