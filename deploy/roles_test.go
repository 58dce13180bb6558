package deploy_test

import (
	"context"
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// inboxes maps each shipped user to the role that it connects as.
var inboxes = map[string]streams.Role{
	"agent": streams.RoleAgent, "consumer": streams.RoleConsumer, "settler": streams.RoleSettler,
	"finance": streams.RoleFinance, "importer": streams.RoleFinance,
}

// password would be misread as a number if it reached the server unquoted.
func password(user string) string { return "12k3" + user }

func TestMain(m *testing.M) {
	for user := range inboxes {
		// Quoted as docker-compose.yaml quotes it.
		if err := os.Setenv("NATS_"+strings.ToUpper(user)+"_PASSWORD", `"`+password(user)+`"`); err != nil {
			panic(err)
		}
	}
	testenv.Main(m)
}

// user is one connection to a server that runs the shipped configuration.
type user struct {
	t   *testing.T
	ctx context.Context
	nc  *nats.Conn
	js  jetstream.JetStream
}

func shipped(t *testing.T) string {
	t.Helper()
	return testenv.NATS(t, testenv.ConfigFile("nats.conf")).URL()
}

// withStreams is a server on which a consumer has started, and that consumer.
func withStreams(t *testing.T) (string, user) {
	t.Helper()
	url := shipped(t)
	consumer := login(t, url, "consumer")
	check(t, streams.Ensure(consumer.ctx, consumer.js, 1, streams.All()...))
	return url, consumer
}

func login(t *testing.T, url, name string) user {
	t.Helper()
	cfg := streams.Config{URL: strings.ReplaceAll(url, "//", "//"+name+":"+password(name)+"@")}
	nc, err := streams.Connect(cfg, inboxes[name], testenv.Logger(t), nats.Timeout(testenv.Patience))
	check(t, err)
	t.Cleanup(nc.Close)
	js, err := jetstream.New(nc)
	check(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	t.Cleanup(cancel)
	return user{t: t, ctx: ctx, nc: nc, js: js}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (u user) store(subject, body string) uint64 {
	u.t.Helper()
	ack, err := u.js.Publish(u.ctx, subject, []byte(body))
	check(u.t, err)
	return ack.Sequence
}

func (u user) stream(name string) jetstream.Stream {
	u.t.Helper()
	stream, err := u.js.Stream(u.ctx, name)
	check(u.t, err)
	return stream
}

func (u user) subscribe(subject string) *nats.Subscription {
	u.t.Helper()
	sub, err := u.nc.SubscribeSync(subject)
	check(u.t, errors.Join(err, u.nc.FlushWithContext(u.ctx)))
	return sub
}

func (u user) receive(sub *nats.Subscription) *nats.Msg {
	u.t.Helper()
	msg, err := sub.NextMsgWithContext(u.ctx)
	check(u.t, err)
	return msg
}

// reads gets the last message of a subject in each way that a client may.
func (u user) reads(name, subject, want string) {
	u.t.Helper()
	stream := u.stream(name)
	last, err := stream.GetLastMsgForSubject(u.ctx, subject)
	check(u.t, err)
	next, err := stream.GetMsg(u.ctx, last.Sequence, jetstream.WithGetMsgSubject(subject))
	check(u.t, err)
	// A replicated stream has no direct reads, and is asked like this.
	stream.CachedInfo().Config.AllowDirect = false
	fromLeader, err := stream.GetLastMsgForSubject(u.ctx, subject)
	check(u.t, err)
	for _, got := range []*jetstream.RawStreamMsg{last, next, fromLeader} {
		if string(got.Data) != want || got.Subject != subject {
			u.t.Errorf("read %q on %s, want %q on %s", got.Data, got.Subject, want, subject)
		}
	}
}

// follows reads a stream from its start with an ordered consumer.
func (u user) follows(name string, subjects ...string) {
	u.t.Helper()
	ordered, err := u.js.OrderedConsumer(u.ctx, name, jetstream.OrderedConsumerConfig{})
	check(u.t, err)
	msgs, err := ordered.Messages()
	check(u.t, err)
	defer msgs.Stop()
	for i, subject := range subjects {
		msg, err := msgs.Next(jetstream.NextContext(u.ctx))
		check(u.t, err)
		meta, err := msg.Metadata()
		check(u.t, err)
		if msg.Subject() != subject || meta.Sequence.Stream != uint64(i+1) {
			u.t.Errorf("message %d is %d on %s, want it on %s", i+1, meta.Sequence.Stream, msg.Subject(), subject)
		}
	}
	check(u.t, u.js.DeleteConsumer(u.ctx, name, ordered.CachedInfo().Name))
}

// refused fails unless the server's answer to what was just sent names the subject in a violation.
func (u user) refused(what, subject string) {
	u.t.Helper()
	check(u.t, u.nc.FlushWithContext(u.ctx))
	if err := u.nc.LastError(); !errors.Is(err, nats.ErrPermissionViolation) || !strings.Contains(err.Error(), what+` to "`+subject+`"`) {
		u.t.Errorf("%s to %s was not refused (last error: %v)", what, subject, err)
	}
}
