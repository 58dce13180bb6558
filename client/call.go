package client

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/internal/events"
)

// A subscription misses messages without saying so. While nothing arrives, the
// streams are looked at after firstLook, and then less and less often.
const (
	firstLook = 500 * time.Millisecond
	maxLook   = 5 * time.Second
)

// call is one command, from sending it to its result.
type call struct {
	*Client
	id, userID string
	// op, body and digest are empty for a command that was sent earlier.
	op     Op
	body   []byte
	digest string
	// known means that the caller chose the ID, so it may have been used before.
	known bool
	// within is the longest that the command can take if a consumer is there.
	within time.Duration
	// out is nil for a command without output.
	out *output
	// owned is set once the ID is known to be this user's. Only a call without a digest needs that.
	owned atomic.Bool
	// cancelling is set once a cancel is on its way.
	cancelling bool

	results chan *nats.Msg
	refused chan struct{}
}

// newCall checks a command that runs for at most the given time, giving it an ID if it has none.
func (c *Client) newCall(command events.Command, runs time.Duration) (*call, error) {
	head := command.Head()
	known := head.ID != ""
	if !known {
		head.ID = NewID()
	}
	// Besides saving a round trip, this keeps encoding from repairing invalid UTF-8 into another command.
	if err := events.Validate(command); err != nil {
		return nil, err
	}
	body, err := events.Marshal(command)
	if err != nil {
		return nil, events.Errorf(events.CodeInvalidCommand, "flag_properties must hold JSON values")
	}
	return &call{
		Client: c, id: head.ID, userID: head.UserID, op: command.Op(), body: body,
		digest: events.Digest(command.Op(), body), known: known, within: head.StartWithin() + runs,
	}, nil
}

// do runs a command that has no output and cannot be cancelled.
func (c *Client) do(ctx context.Context, command events.Command) (*Result, error) {
	k, err := c.newCall(command, 0)
	if err != nil {
		return nil, err
	}
	return k.run(ctx, ctx, func() {})
}

// run sends the command and waits for its result, for as long as life lasts.
func (k *call) run(ctx, life context.Context, accepted func()) (*Result, error) {
	sent := k.body == nil
	unsubscribe, err := k.subscribe()
	defer unsubscribe()
	if err == nil && !sent {
		sent, err = k.publish(ctx, life, k.op, k.body)
	}
	var result *Result
	if err == nil {
		accepted()
		result, err = k.await(life)
	}
	switch {
	case errors.Is(err, ErrIDInUse):
		return nil, fmt.Errorf("command %s: %w", k.id, err)
	case result == nil:
		return nil, &NoResultError{ID: k.id, Sent: sent, Err: err}
	}
	k.observe(result)
	if k.out != nil {
		err = k.out.finish(life, result.Exec)
	}
	if result.Error != nil {
		err = errors.Join(result.Error, err)
	}
	return result, err
}

// subscribe never lets a handler block: a slow consumer would be an error on the caller's connection.
func (k *call) subscribe() (unsubscribe func(), err error) {
	k.results, k.refused = make(chan *nats.Msg, 1), make(chan struct{})
	handlers := map[string]nats.MsgHandler{events.ResultSubject(k.id): func(msg *nats.Msg) {
		select {
		case k.results <- msg:
		default: // only the same bytes are ever published again
		}
	}}
	if k.out != nil {
		handlers[events.OutputSubject(k.id)] = k.out.offer
	}
	if k.known && k.body != nil {
		refuse := sync.OnceFunc(func() { close(k.refused) })
		handlers[events.DeadPrefix+string(k.op)] = func(msg *nats.Msg) {
			// A consumer from before dead letters had codes says it only in words.
			inUse := events.DeadCode(msg.Header.Get(events.HeaderCode)) == events.DeadIDInUse ||
				strings.Contains(msg.Header.Get(events.HeaderReason), "already used")
			if inUse && bytes.Equal(msg.Data, k.body) {
				refuse()
			}
		}
	}
	var subs []*nats.Subscription
	unsubscribe = func() {
		for _, sub := range subs {
			_ = sub.Unsubscribe() // fails only once the connection is closed
		}
	}
	for subject, handler := range handlers {
		sub, err := k.nc.Subscribe(subject, handler)
		if err != nil {
			return unsubscribe, err
		}
		subs = append(subs, sub)
	}
	return unsubscribe, nil
}

// await passes on output until the result is there.
func (k *call) await(ctx context.Context) (*Result, error) {
	var live chan *nats.Msg
	if k.out != nil {
		live = k.out.live
	}
	overdue, interval := time.Now().Add(k.within+k.giveUpAfter), firstLook
	look := time.NewTimer(interval)
	defer look.Stop()
	if k.known {
		look.Reset(0)
	}
	for {
		select {
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-k.refused:
			return nil, ErrIDInUse
		case msg := <-k.results:
			return k.decode(msg)
		case msg := <-live:
			if err := k.out.takeLive(ctx, msg); err != nil {
				return nil, err
			}
			interval = firstLook
		case <-look.C:
			if result, err := k.look(ctx, overdue); result != nil || err != nil {
				return result, err
			}
			interval = min(interval*3/2, maxLook)
		}
		look.Reset(interval)
	}
}

// look reads from the streams whatever the subscriptions have missed.
func (k *call) look(ctx context.Context, overdue time.Time) (*Result, error) {
	late := time.Now().After(overdue)
	msg, _, err := k.read(ctx, events.StreamResults, query{Last: events.ResultSubject(k.id)})
	switch {
	case err != nil:
		return nil, err
	case msg != nil:
		return k.decode(msg)
	case late:
		return nil, ErrNoAnswer
	case k.out != nil:
		return nil, k.out.look(ctx)
	}
	return nil, nil
}

func (k *call) decode(msg *nats.Msg) (*Result, error) {
	var result Result
	if err := json.Unmarshal(msg.Data, &result); err != nil {
		return nil, fmt.Errorf("its result cannot be read: %w", err)
	}
	if k.foreign(msg) || result.UserID != k.userID || k.op != "" && result.Op != k.op {
		return nil, ErrIDInUse
	}
	k.owned.Store(true)
	return &result, nil
}

// foreign reports whether a result or output belongs to another command with this ID.
func (k *call) foreign(msg *nats.Msg) bool {
	digest := msg.Header.Get(events.HeaderDigest)
	return k.digest != "" && digest != "" && digest != k.digest
}
