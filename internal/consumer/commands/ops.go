package commands

import (
	"context"

	"github.com/sandmeter/sandmeter/internal/events"
)

// opRow is all that the command loop knows of one op.
type opRow struct {
	handle handlerFunc
	// needsSession keeps the lease of the command's session alive while it runs.
	needsSession bool
	// urgent gives it a durable consumer and handlers of its own. It never expires, and no provider's pace holds it back.
	urgent bool
	// journalled records its start before anything is done, so that it cannot expire half done.
	journalled bool
	// repeatable means that whoever takes it over carries it out again. The handler of an op that
	// is not repeatable goes through [handler.attempts], which journals each start.
	repeatable bool
	// process means that it starts one, which cancel can end and list shows.
	process bool
	// uncounted leaves it out of MAX_RUNNING, because it runs nothing in a sandbox. So is every urgent op.
	uncounted bool
	// memory is what it needs beyond [commandWeight] and its own body, if that is known beforehand.
	memory int64
}

// opTable has a row for every op of the wire format. It is filled in init, because handlers read it.
var opTable map[events.Op]opRow

func init() {
	opTable = map[events.Op]opRow{
		events.OpExec:       {handle: takes((*handler).exec), needsSession: true, journalled: true, process: true},
		events.OpTerminal:   {handle: takes((*handler).terminal), needsSession: true, journalled: true, process: true, memory: chunkWeight},
		events.OpFileWrite:  {handle: takes((*handler).writeFile), needsSession: true, journalled: true},
		events.OpFileRemove: {handle: takes((*handler).removeFile), needsSession: true, journalled: true},

		events.OpFileRead: {handle: takes((*handler).readFile), needsSession: true, repeatable: true},
		events.OpFileList: {handle: takes((*handler).listFiles), needsSession: true, repeatable: true},
		events.OpMetrics:  {handle: takes((*handler).sample), needsSession: true, repeatable: true},

		events.OpAcquire: {handle: takes((*handler).acquire), journalled: true, repeatable: true},
		events.OpAdopt:   {handle: takes((*handler).adopt), journalled: true, repeatable: true},
		events.OpUsage:   {handle: takes((*handler).usage), repeatable: true, uncounted: true},

		events.OpCancel:    {handle: takes((*handler).cancel), urgent: true, journalled: true, repeatable: true},
		events.OpRelease:   {handle: takes((*handler).release), urgent: true, journalled: true, repeatable: true},
		events.OpTerminate: {handle: takes((*handler).terminate), urgent: true, journalled: true, repeatable: true},

		events.OpStatus: {handle: takes((*handler).status), repeatable: true, uncounted: true, memory: 2 * excerptsWeight},

		events.OpList: {handle: takes((*handler).list), repeatable: true, uncounted: true},

		events.OpSetLimit: {handle: takes((*handler).setLimit), journalled: true, repeatable: true, uncounted: true},

		events.OpPort: {handle: takes((*handler).port), needsSession: true, repeatable: true},

		events.OpCheckpoint: {handle: takes((*handler).checkpoint), needsSession: true, repeatable: true},
	}
}

// handlerFunc carries a command out, and fills in the result's own fields. An *events.Error
// becomes the result's error, and any other is reported as a fault of ours.
type handlerFunc func(*handler, context.Context) (events.Result, error)

// takes gives a handler its command as the op's own type.
func takes[C events.Command](handle func(*handler, context.Context, C) (events.Result, error)) handlerFunc {
	return func(h *handler, ctx context.Context) (events.Result, error) { return handle(h, ctx, h.command.(C)) }
}
