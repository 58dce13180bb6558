package doctor

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/consumer"
	"github.com/sandmeter/sandmeter/internal/consumer/commands"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ops"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// checkSpace says how COMMAND_STORE_BYTES stands, and names the safeguards that older streams or permissions lack.
func checkSpace(ctx context.Context, js jetstream.JetStream, cfg consumer.Config) []line {
	const name = "command store"
	space, err := streams.MeasureSpace(ctx, js, cfg.CommandStore, cfg.NATS.Replicas)
	if err != nil {
		return []line{{failed, name, err.Error(), "Check the server's log, and that this user has the consumer's permissions."}}
	}
	if err := commands.ResultsFull(space.Results); err != nil {
		return []line{{failed, name, err.Error(), "Only cancel, release and terminate work until then, or until results expire."}}
	}
	of := func(use streams.Use) string {
		return ops.Size(use.Bytes).About() + " of " + ops.Size(use.Limit).About()
	}
	lines := []line{{passed, name, fmt.Sprintf("results and journal %s; output %s; dead letters %s", of(space.Results), of(space.Output), of(space.Dead)), ""}}
	if len(space.Uncapped) > 0 {
		lines = append(lines, line{
			warned, name, "max_bytes lets " + strings.Join(space.Uncapped, " and ") + " grow past COMMAND_STORE_BYTES",
			fmt.Sprintf("With `nats stream edit --max-bytes`, give %s %d and %s %d.", events.StreamOutput, space.Output.Limit, events.StreamDead, space.Dead.Limit),
		})
	}
	// No command has this subject, so nothing is removed. A request that is not permitted gets no answer.
	asking, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	if streams.Open(js, events.StreamOutput).Purge(asking, events.OutputSubject("~"), 1) != nil {
		lines = append(lines, line{
			warned, name, "the consumer may not purge " + events.StreamOutput + ", so one user's output can push out everybody's",
			"Let it publish to $JS.API.STREAM.PURGE." + events.StreamOutput + ", as deploy/nats-access.conf does.",
		})
	}
	return lines
}
