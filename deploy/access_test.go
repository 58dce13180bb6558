package deploy_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

var (
	command    = events.CommandSubject("exec")
	result     = events.ResultSubject("c1")
	output     = events.OutputSubject("c1")
	dead       = events.DeadPrefix + "exec"
	reading    = events.UsageSubject(events.E2B, "i1")
	adjustment = events.AdjustmentSubject("a1")
	userKey    = streams.BucketPrefix(streams.BucketUsers) + "u1"
)

func TestShippedServerSyncsEveryWrite(t *testing.T) {
	t.Parallel()
	opts, err := server.ProcessConfigFile("nats.conf")
	check(t, err)
	if !opts.JetStream || !opts.SyncAlways {
		t.Fatalf("JetStream is %t and sync_interval: always is %t", opts.JetStream, opts.SyncAlways)
	}
}

func TestNobodyConnectsWithoutAPassword(t *testing.T) {
	t.Parallel()
	url := shipped(t)
	for _, login := range []nats.Option{nats.Name("anonymous"), nats.UserInfo("agent", ""), nats.UserInfo("consumer", password("agent"))} {
		nc, err := nats.Connect(url, login)
		nc.Close()
		if !errors.Is(err, nats.ErrAuthorization) {
			t.Errorf("got %v, want an authorization error", err)
		}
	}
}

func TestAgentAndConsumerCarryACommand(t *testing.T) {
	t.Parallel()
	url, consumer := withStreams(t)
	agent := login(t, url, "agent")

	queue, err := consumer.js.CreateOrUpdateConsumer(consumer.ctx, events.StreamCommands,
		jetstream.ConsumerConfig{Durable: "work", FilterSubject: command})
	check(t, err)
	agent.store(command, "first")
	second := agent.store(command, "second")
	consumer.reads(events.StreamCommands, command, "second")
	check(t, consumer.stream(events.StreamCommands).DeleteMsg(consumer.ctx, second))
	msg, err := queue.Next(jetstream.FetchContext(consumer.ctx))
	check(t, err)
	if string(msg.Data()) != "first" {
		t.Errorf("the consumer got %q", msg.Data())
	}
	check(t, msg.DoubleAck(consumer.ctx))

	for stream, subject := range map[string]string{events.StreamResults: result, events.StreamOutput: output, events.StreamDead: dead} {
		sub := agent.subscribe(subject)
		consumer.store(subject, "answer")
		if got := agent.receive(sub); string(got.Data) != "answer" {
			t.Errorf("the agent got %q on %s", got.Data, subject)
		}
		agent.reads(stream, subject, "answer")
		consumer.reads(stream, subject, "answer")
	}
	if _, err := agent.stream(events.StreamResults).GetLastMsgForSubject(agent.ctx, events.ResultSubject("c2")); !errors.Is(err, jetstream.ErrMsgNotFound) {
		t.Errorf("a result that is not there gave %v", err)
	}
}

// Replicated streams are read through their leader, which may be on another node than the asker.
func TestAccountsReachReplicatedStreams(t *testing.T) {
	t.Parallel()
	cluster := testenv.Cluster(t, testenv.ConfigFile("nats.conf"))
	consumer := login(t, cluster.Nodes[0].URL(), "consumer")
	check(t, streams.Ensure(consumer.ctx, consumer.js, 3, streams.All()...))
	consumer.store(result, "answer")
	consumer.store(reading, "reading")
	for _, node := range cluster.Nodes {
		agent, finance := login(t, node.URL(), "agent"), login(t, node.URL(), "finance")
		agent.store(command, "command")
		agent.reads(events.StreamResults, result, "answer")
		finance.store(adjustment, "credit")
		finance.follows(events.StreamUsage, reading, adjustment)
	}
}

func TestConsumerAnswersTerminalRequests(t *testing.T) {
	t.Parallel()
	url, consumer := withStreams(t)
	agent := login(t, url, "agent")
	requests, inbox := consumer.subscribe(events.TerminalPrefix+"t1.*"), agent.subscribe(agent.nc.NewInbox())
	for _, subject := range []string{events.TerminalInputSubject("t1"), events.TerminalResizeSubject("t1")} {
		check(t, agent.nc.PublishRequest(subject, inbox.Subject, nil))
		request := consumer.receive(requests)
		check(t, request.Respond([]byte(request.Subject)))
		if got := agent.receive(inbox); string(got.Data) != subject {
			t.Errorf("the answer to %s is %q", subject, got.Data)
		}
	}
	if _, err := agent.nc.RequestWithContext(agent.ctx, events.TerminalInputSubject("t2"), nil); !errors.Is(err, nats.ErrNoResponders) {
		t.Errorf("a terminal that is not there gave %v", err)
	}
}

func TestConsumerKeepsItsState(t *testing.T) {
	t.Parallel()
	_, consumer := withStreams(t)
	for _, bucket := range []string{streams.BucketUsers, streams.BucketJournal, streams.BucketSessions, streams.BucketIndex, streams.BucketPresence} {
		key := streams.BucketPrefix(bucket) + "a.b"
		consumer.store(key, "record")
		consumer.reads(streams.BucketStream(bucket), key, "record")
		consumer.follows(streams.BucketStream(bucket), key)
	}
}

func TestUsageReachesThoseWhoSettleIt(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"settler", "finance", "importer"} {
		url := shipped(t)
		reader := login(t, url, name)
		check(t, streams.Ensure(reader.ctx, reader.js, 1, streams.Usage()))
		login(t, url, "consumer").store(reading, "reading")
		login(t, url, "finance").store(adjustment, "credit")
		importer := login(t, url, "importer")
		importer.store(reading, "old reading")
		importer.store(adjustment, "old credit")

		reader.reads(events.StreamUsage, reading, "old reading")
		reader.follows(events.StreamUsage, reading, adjustment, reading, adjustment)
	}
}

// readsOf is every subject through which a stream's messages can be had.
func readsOf(names ...string) (subjects []string) {
	for _, name := range names {
		subjects = append(subjects, "$JS.API.STREAM.MSG.GET."+name, "$JS.API.DIRECT.GET."+name, "$JS.API.DIRECT.GET."+name+".key")
	}
	return append(subjects, consumersOn(names...)...)
}

func consumersOn(names ...string) (subjects []string) {
	for _, name := range names {
		subjects = append(subjects, "$JS.API.CONSUMER.CREATE."+name, "$JS.API.CONSUMER.CREATE."+name+".c",
			"$JS.API.CONSUMER.DURABLE.CREATE."+name+".c", "$JS.API.CONSUMER.MSG.NEXT."+name+".c", "$JS.API.CONSUMER.DELETE."+name+".c")
	}
	return subjects
}

func TestWhatEachUserMayNotPublish(t *testing.T) {
	t.Parallel()
	url, _ := withStreams(t)
	var destructive, private []string
	for _, stream := range streams.All() {
		for _, verb := range []string{"DELETE", "PURGE", "UPDATE", "RESTORE", "SNAPSHOT"} {
			subject := "$JS.API.STREAM." + verb + "." + stream.Name
			if verb == "PURGE" && stream.Name == events.StreamOutput {
				private = append(private, subject) // the consumer's alone
			} else {
				destructive = append(destructive, subject)
			}
		}
		if stream.Name != events.StreamCommands {
			destructive = append(destructive, "$JS.API.STREAM.MSG.DELETE."+stream.Name)
		}
		if !slices.Contains([]string{events.StreamResults, events.StreamOutput, events.StreamDead, events.StreamUsage}, stream.Name) {
			private = append(private, readsOf(stream.Name)...)
		}
	}
	private = append(private, result, output, dead, userKey, "$JS.API.STREAM.CREATE.COPY", "$JS.API.STREAM.MSG.DELETE."+events.StreamCommands)
	answers := []string{events.StreamResults, events.StreamOutput, events.StreamDead}
	agentsOwn := append(readsOf(answers...), command, events.TerminalInputSubject("t1"))

	for name, subjects := range map[string][]string{
		"agent":    slices.Concat(private, readsOf(events.StreamUsage), consumersOn(answers...), []string{reading, adjustment}),
		"consumer": {command, adjustment},
		"settler":  slices.Concat(private, agentsOwn, []string{reading, adjustment}),
		"finance":  slices.Concat(private, agentsOwn, []string{reading}),
		"importer": slices.Concat(private, agentsOwn),
	} {
		u := login(t, url, name)
		for _, subject := range slices.Concat(subjects, destructive) {
			check(t, u.nc.Publish(subject, nil))
			u.refused("Publish", subject)
		}
	}
}

func TestWhatEachUserMayNotHear(t *testing.T) {
	t.Parallel()
	url := shipped(t)
	for name, subjects := range map[string][]string{
		"agent":    {"_INBOX_consumer.>", "_INBOX_settler.>", "_INBOX_finance.>", "sandbox.terminal.>"},
		"consumer": {"_INBOX_settler.>"},
		"settler":  {"_INBOX_consumer.>", "sandbox.terminal.>", result, output},
		"finance":  {"_INBOX_consumer.>", "sandbox.terminal.>", result, output},
		"importer": {"_INBOX_consumer.>", "sandbox.terminal.>", result, output},
	} {
		u := login(t, url, name)
		for _, subject := range append(subjects, ">", command, userKey, reading) {
			u.subscribe(subject)
			u.refused("Subscription", subject)
		}
	}
}

// An agent chooses the bytes of its output, and finance those of an adjustment. Neither
// may get them stored elsewhere by naming another subject as the reply to a read.
func TestAReplySubjectWritesNothing(t *testing.T) {
	t.Parallel()
	for name, own := range map[string]struct {
		writer, stream, subject string
		targets                 map[string]string
	}{
		"agent": {"consumer", events.StreamOutput, output, map[string]string{
			events.StreamUsage: reading, events.StreamResults: result, streams.BucketStream(streams.BucketUsers): userKey,
		}},
		"finance": {"finance", events.StreamUsage, adjustment, map[string]string{
			events.StreamCommands: command, events.StreamResults: result, streams.BucketStream(streams.BucketUsers): userKey,
		}},
	} {
		url, consumer := withStreams(t)
		login(t, url, own.writer).store(own.subject, "chosen bytes")
		u := login(t, url, name)
		for _, target := range own.targets {
			check(t, u.nc.PublishRequest("$JS.API.DIRECT.GET."+own.stream+"."+own.subject, target, nil))
			check(t, u.nc.PublishRequest("$JS.API.STREAM.INFO."+own.stream, target, nil))
		}
		// These answers queue behind the ones above, as the marker does behind anything that those wrote.
		u.reads(own.stream, own.subject, "chosen bytes")
		for stream, target := range own.targets {
			writer := consumer
			if target == command {
				writer = login(t, url, "agent")
			}
			if seq := writer.store(target+"marker", ""); seq != 1 {
				t.Errorf("%s got %d messages into %s", name, seq-1, stream)
			}
		}
	}
}
