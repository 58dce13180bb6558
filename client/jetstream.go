package client

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
)

const (
	// requestTimeout bounds one try at a request to JetStream.
	requestTimeout = 5 * time.Second
	firstRetry     = 20 * time.Millisecond
	maxRetry       = time.Second
)

// apiReply is JetStream's answer to a publish or to a read.
type apiReply struct {
	Error   *jetstream.APIError `json:"error"`
	Stream  string              `json:"stream"`
	Message *struct {
		Seq     uint64 `json:"seq"`
		Headers []byte `json:"hdrs"`
		Data    []byte `json:"data"`
	} `json:"message"`
}

// ask makes one request. It sends nothing while disconnected, since the
// connection would keep the request and deliver it after we had given up.
func (c *Client) ask(ctx context.Context, subject string, body []byte) (reply apiReply, err error) {
	if err := c.connected(); err != nil {
		return reply, err
	}
	ctx, cancel := context.WithTimeout(ctx, min(requestTimeout, c.giveUpAfter))
	defer cancel()
	msg, err := c.nc.RequestWithContext(ctx, subject, body)
	if errors.Is(err, context.DeadlineExceeded) {
		// Not the caller's deadline. A request that permissions forbid ends so too.
		return reply, errors.Join(nats.ErrTimeout, c.nc.LastError())
	}
	if err != nil {
		return reply, err
	}
	if err := json.Unmarshal(msg.Data, &reply); err != nil {
		return reply, fmt.Errorf("the answer on %s is not JetStream's: %w", subject, err)
	}
	if reply.Error != nil {
		return reply, reply.Error
	}
	return reply, nil
}

func (c *Client) connected() error {
	switch c.nc.Status() {
	case nats.CONNECTED:
		return nil
	case nats.CLOSED, nats.DRAINING_SUBS, nats.DRAINING_PUBS:
		return nats.ErrConnectionClosed
	default:
		return nats.ErrDisconnected
	}
}

// retry tries again until try works, cannot ever work, or has failed for giveUpAfter.
func (c *Client) retry(ctx context.Context, try func() error) error {
	began := time.Now()
	for delay := firstRetry; ; delay = min(2*delay, maxRetry) {
		err := try()
		switch {
		case err == nil || errors.Is(err, nats.ErrConnectionClosed) || errors.Is(err, nats.ErrMaxPayload):
			return err
		case time.Since(began) > c.giveUpAfter:
			return fmt.Errorf("gave up after %v: %w", c.giveUpAfter, err)
		case !pause(ctx, delay):
			return context.Cause(ctx)
		}
	}
}

// publish stores a command, and reports whether it may have been stored even if that failed.
// Until it may have been, ctx stops it. After that only life does.
func (c *Client) publish(ctx, life context.Context, op Op, body []byte) (sent bool, err error) {
	var stopped error
	err = c.retry(life, func() error {
		if !sent && ctx.Err() != nil {
			stopped = context.Cause(ctx)
			return nil //nolint:nilerr // ends the tries; stopped holds why
		}
		reply, err := c.ask(life, events.CommandSubject(op), body)
		_, refused := errors.AsType[*jetstream.APIError](err)
		switch {
		case errors.Is(err, nats.ErrNoResponders):
			return fmt.Errorf("stream %s is missing or unavailable; a consumer creates it when it starts: %w", events.StreamCommands, err)
		case refused || errors.Is(err, nats.ErrDisconnected) || errors.Is(err, nats.ErrMaxPayload):
			return err
		}
		sent = true
		if err == nil && reply.Stream == "" {
			return nats.ErrInvalidJSAck
		}
		return err
	})
	return sent, errors.Join(stopped, err)
}

// query asks a stream for one message.
type query struct {
	Last string `json:"last_by_subj,omitempty"`
	Next string `json:"next_by_subj,omitempty"`
	From uint64 `json:"seq,omitempty"`
}

// read gives a stored message and its sequence, or nil. It asks the stream's
// leader, because a replica that lags would make stored output look lost.
func (c *Client) read(ctx context.Context, stream string, q query) (msg *nats.Msg, seq uint64, err error) {
	body, err := json.Marshal(q)
	if err != nil {
		return nil, 0, err
	}
	err = c.retry(ctx, func() error {
		reply, err := c.ask(ctx, "$JS.API.STREAM.MSG.GET."+stream, body)
		if errors.Is(err, jetstream.ErrMsgNotFound) {
			return nil
		}
		if err != nil || reply.Message == nil {
			return err
		}
		msg, seq = &nats.Msg{Data: reply.Message.Data}, reply.Message.Seq
		if len(reply.Message.Headers) > 0 {
			msg.Header, err = nats.DecodeHeadersMsg(reply.Message.Headers)
		}
		return err
	})
	if err != nil {
		return nil, 0, fmt.Errorf("read %s: %w", stream, err)
	}
	return msg, seq, nil
}

// pause waits for d, and reports whether ctx is still alive.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
