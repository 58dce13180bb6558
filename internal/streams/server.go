package streams

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
)

// The durable consumers of the command queue.
const (
	DurableWork   = "sandmeter-work"
	DurableUrgent = "sandmeter-urgent"
)

// CheckVersion refuses a server older than 2.10, which is the first to let a consumer filter on several subjects.
func CheckVersion(version string) error {
	var major, minor int
	if n, _ := fmt.Sscanf(version, "%d.%d", &major, &minor); n == 2 && (major < 2 || major == 2 && minor < 10) {
		return fmt.Errorf("NATS %s is too old; Sandmeter needs 2.10 or later", version)
	}
	return nil
}

// PullBytes bounds what a reader of consumer fetches ahead. A pull by bytes asks for a million
// messages, which a server with max_request_batch refuses, so there the bound is a count.
func PullBytes(consumer jetstream.Consumer, bytes int) jetstream.PullMessagesOpt {
	if info := consumer.CachedInfo(); info != nil && info.Config.MaxRequestBatch > 0 {
		return PullMessages(consumer, 256)
	}
	return jetstream.PullMaxBytes(bytes)
}

// PullMessages fetches that many messages ahead, or as many as the server allows.
func PullMessages(consumer jetstream.Consumer, count int) jetstream.PullMessagesOpt {
	if allowed := consumer.CachedInfo().Config.MaxRequestBatch; allowed > 0 {
		count = min(count, allowed)
	}
	return jetstream.PullMaxMessages(count)
}

// ExplainAttach adds the cause to a failure to make one of our durables, if that is somebody else's consumer.
func ExplainAttach(ctx context.Context, js jetstream.JetStream, err error) error {
	if hasCode(err, codeWorkQueueOverlap, codeWorkQueueUnfiltered) {
		if cause := CheckQueue(ctx, js); cause != nil {
			return cause
		}
	}
	return err
}

// CheckQueue says whether the command queue has a consumer that is not ours. A work queue
// gives each subject to one consumer only, so such a one keeps ours from being made.
func CheckQueue(ctx context.Context, js jetstream.JetStream) error {
	ctx, cancel := context.WithTimeout(ctx, CallTimeout)
	defer cancel()
	queue, err := js.Stream(ctx, events.StreamCommands)
	if err != nil {
		return fmt.Errorf("open %s: %w", events.StreamCommands, err)
	}
	ours := []string{DurableWork, DurableUrgent}
	foreign := queue.CachedInfo().State.Consumers
	for _, name := range ours {
		if _, err := queue.Consumer(ctx, name); err == nil {
			foreign--
		}
	}
	if foreign <= 0 {
		return nil
	}
	// The consumer's permissions do not cover this request, and a request that is not permitted gets no answer.
	listing, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	var names []string
	for name := range queue.ConsumerNames(listing).Name() {
		if !slices.Contains(ours, name) {
			names = append(names, name)
		}
	}
	if names == nil {
		names = []string{"`nats consumer ls " + events.StreamCommands + "` shows it"}
	}
	return fmt.Errorf("%s has a consumer that is not Sandmeter's (%s), which takes commands away from ours; delete it",
		events.StreamCommands, strings.Join(names, ", "))
}
