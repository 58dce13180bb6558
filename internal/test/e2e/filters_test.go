package e2e

import (
	"slices"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// A consumer of an older release sets the queue's filters to the ops that it knows.
func TestOpThatAnOlderConsumerFilteredOutIsAnswered(t *testing.T) {
	w := setup(t)
	narrow := func() jetstream.Consumer {
		lane, err := w.JS.Consumer(t.Context(), events.StreamCommands, streams.DurableWork)
		w.must(err)
		config := lane.CachedInfo().Config
		config.FilterSubjects = slices.DeleteFunc(config.FilterSubjects, func(s string) bool { return s == events.CommandSubject(events.OpList) })
		lane, err = w.JS.UpdateConsumer(t.Context(), events.StreamCommands, config)
		w.must(err)
		return lane
	}
	list := func() string { return w.Send(&events.List{Header: s1.In().Header}) }
	narrow()
	equal(t, "a list beside a running consumer is ok", w.Result(list()).OK, true)

	// The older one takes a later command, and with that the queue has passed the list for good.
	w.consumer.Kill()
	lane, passed := narrow(), list()
	w.Send(s1.Usage())
	testenv.Eventually(t, "the later command to be delivered", func() bool {
		msg, err := lane.Next()
		return err == nil && msg.Subject() == events.CommandSubject(events.OpUsage) && msg.DoubleAck(t.Context()) == nil
	})
	w.Consumer()
	equal(t, "the list that was passed is ok", w.Result(passed).OK, true)
}
