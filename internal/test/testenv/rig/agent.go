package rig

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// Publish stores a body on an op's subject, waiting out any outage of NATS.
func (r *Rig) Publish(op events.Op, body []byte) {
	r.t.Helper()
	testenv.Eventually(r.t, "the command to be accepted", func() bool {
		ctx, cancel := context.WithTimeout(context.Background(), 3*time.Second)
		defer cancel()
		_, err := r.JS.Publish(ctx, events.CommandSubject(op), body)
		return err == nil
	})
}

// Send publishes a command, giving it an ID if it has none, and returns the ID.
func (r *Rig) Send(c events.Command) string {
	r.t.Helper()
	if c.Head().ID == "" {
		c.Head().ID = rand.Text()
	}
	body, err := events.Marshal(c)
	if err != nil {
		r.t.Fatal(err)
	}
	r.Publish(c.Op(), body)
	return c.Head().ID
}

// Result waits for a command's stored result.
func (r *Rig) Result(id string) (result events.Result) {
	r.t.Helper()
	results := streams.Open(r.JS, events.StreamResults)
	testenv.Eventually(r.t, "the result of "+id, func() bool {
		msg, _ := results.Last(context.Background(), events.ResultSubject(id))
		if msg != nil {
			if err := json.Unmarshal(msg.Data, &result); err != nil {
				r.t.Fatal(err)
			}
		}
		return msg != nil
	})
	return result
}

// Do sends a command and waits for its result.
func (r *Rig) Do(c events.Command) events.Result {
	r.t.Helper()
	return r.Result(r.Send(c))
}

// OK is Do for a command that must succeed.
func (r *Rig) OK(c events.Command) events.Result {
	r.t.Helper()
	result := r.Do(c)
	if !result.OK {
		r.t.Fatalf("%s failed: %v", c.Op(), result.Error)
	}
	return result
}

// Messages gives what a stream holds on a subject, in order.
func (r *Rig) Messages(stream, subject string) (all []*jetstream.RawStreamMsg) {
	r.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
	defer cancel()
	s := streams.Open(r.JS, stream)
	for after := uint64(0); ; after = all[len(all)-1].Sequence {
		msg, err := streams.RetryForever(ctx, func() (*jetstream.RawStreamMsg, error) { return s.Next(ctx, subject, after) })
		if err != nil {
			r.t.Fatal(err)
		}
		if msg == nil {
			return all
		}
		all = append(all, msg)
	}
}

// Output gives a command's stored output so far. A hole or an overlap fails the test.
func (r *Rig) Output(id string) (stdout, stderr string) {
	r.t.Helper()
	got := map[events.OutputStream][]byte{}
	for _, msg := range r.Messages(events.StreamOutput, events.OutputSubject(id)) {
		stream := events.OutputStream(msg.Header.Get(events.HeaderStream))
		if offset := msg.Header.Get(events.HeaderOffset); offset != strconv.Itoa(len(got[stream])) {
			r.t.Fatalf("%s of %s goes on at %s after %d bytes", stream, id, offset, len(got[stream]))
		}
		got[stream] = append(got[stream], msg.Data...)
	}
	return string(got[events.Stdout]), string(got[events.Stderr])
}

// Watch collects what a plain subscriber sees on a subject from now on.
func (r *Rig) Watch(subject string) *nats.Subscription {
	r.t.Helper()
	sub, err := r.JS.Conn().SubscribeSync(subject)
	if err == nil {
		err = r.JS.Conn().Flush()
	}
	if err != nil {
		r.t.Fatal(err)
	}
	return sub
}

// Readings gives a sandbox's readings in the usage stream.
func (r *Rig) Readings(provider, sandboxID string) (all []events.Reading) {
	r.t.Helper()
	for _, msg := range r.Messages(events.StreamUsage, events.UsageSubject(provider, sandboxID)) {
		var event events.UsageEvent
		if err := json.Unmarshal(msg.Data, &event); err != nil {
			r.t.Fatal(err)
		}
		all = append(all, event.Data)
	}
	return all
}

// Session makes the commands of one session.
type Session struct{ UserID, ID string }

// In gives the fields that name the session.
func (s Session) In() events.InSession {
	return events.InSession{Header: events.Header{UserID: s.UserID}, SessionID: s.ID}
}

// Box is In for a command that works in a sandbox.
func (s Session) Box() events.InSandbox { return events.InSandbox{InSession: s.In()} }

// At is Box for a file command.
func (s Session) At(path string) events.AtPath { return events.AtPath{InSandbox: s.Box(), Path: path} }

// Acquire names a provider, or with "" leaves it to the rollout.
func (s Session) Acquire(provider string) *events.Acquire {
	return &events.Acquire{InSession: s.In(), Provider: provider}
}

func (s Session) Exec(command string) *events.Exec {
	return &events.Exec{InSandbox: s.Box(), Command: command}
}

func (s Session) Cancel(targetID string) *events.Cancel {
	return &events.Cancel{Header: events.Header{UserID: s.UserID}, TargetID: targetID}
}

func (s Session) Usage() *events.Usage     { return &events.Usage{Header: s.In().Header, SessionID: s.ID} }
func (s Session) Release() *events.Release { return &events.Release{InSession: s.In()} }

// TerminateAll destroys all the user's sandboxes.
func (s Session) TerminateAll() *events.Terminate {
	return &events.Terminate{Header: events.Header{UserID: s.UserID}}
}
