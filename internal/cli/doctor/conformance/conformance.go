// Package conformance checks that a running sandbox does everything that
// Sandmeter promises of one, whichever provider it is at.
//
// It does not use the testing package, because the same checks run against
// stand-ins in tests and against a real sandbox in "sandmeter doctor --live".
// Checks are independent and may run at once. Each works in a folder of its own
// under the home, and removes it and ends its processes afterwards.
package conformance

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
)

// ErrNotOffered means that a check could not be made, because the sandbox
// truthfully says that it lacks the capability.
var ErrNotOffered = errors.New("not offered by this sandbox")

const (
	checkLimit   = time.Minute
	cleanupLimit = 15 * time.Second
)

// Check is one named promise.
type Check struct {
	Name string
	run  func(context.Context, *trial) error
}

// Checks gives the whole suite.
func Checks() []Check {
	return []Check{
		{"probe", checkProbe},
		{"binary output", checkBinaryOutput},
		{"split character", checkSplitCharacter},
		{"line ends", checkLineEnds},
		{"late output", checkLateOutput},
		{"re-attach", checkReattach},
		{"text stays text", checkText},
		{"largest command", checkLargest},
		{"missing cwd", checkMissingCwd},
		{"cancel", checkCancel},
		{"timeout", checkTimeout},
		{"start twice", checkStartTwice},
		{"tombstone", checkTombstone},
		{"background", checkBackground},
		{"run as", checkRunAs},
		{"files", checkFiles},
		{"file errors", checkFileErrors},
		{"raw files", checkRawFiles},
		{"metrics", checkMetrics},
		{"terminal", checkTerminal},
		{"terminal close", checkTerminalClose},
	}
}

// Run makes the check in box, of which facts is the probe. It gives nil,
// [ErrNotOffered], or what went wrong.
func (c Check) Run(ctx context.Context, box guest.Box, facts guest.Facts) error {
	ctx, cancel := context.WithTimeout(ctx, checkLimit)
	defer cancel()
	t := &trial{Box: box, facts: facts, name: "check-" + randomTag()}
	t.dir = facts.Home + "/" + t.name
	if _, err := box.WriteFile(ctx, t.dir+"/.keep", nil, nil); err != nil {
		return fmt.Errorf("make a folder to work in: %w", err)
	}
	err := c.run(ctx, t)

	ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), cleanupLimit)
	defer cancel()
	if cleanup := errors.Join(box.KillSession(ctx, t.name, events.StatusCancelled), box.RemoveFile(ctx, t.dir)); cleanup != nil && err == nil {
		return fmt.Errorf("clean up: %w", cleanup)
	}
	return err
}

func randomTag() string { return strings.ToLower(rand.Text()[:12]) }
