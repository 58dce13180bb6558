package providers

import (
	"context"
	"net/http"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/sandmeter/sandmeter/internal/wait"
)

// Lane is whose share of a provider's rate limit a request uses.
type Lane int

const (
	// Work is the default: commands that somebody waits for. It is not paced until the
	// provider answers 429. For twice the delay asked for, commands then wait in [Pacer.AwaitTurn].
	Work Lane = iota
	// Urgent is cancel, release and terminate. It is never paced; the other lanes leave it room.
	Urgent
	// Background is metering and upkeep. Its callers wait in [Pacer.Admit].
	Background
)

// Shares of a limit given per minute. Background's steady rate, its burst and
// the calls of chores already admitted stay under half in any minute.
const (
	workShare       = 0.40
	workBurst       = 0.05
	backgroundShare = 0.35
	backgroundBurst = 0.10
)

type laneKey struct{}

// InLane marks the requests made with the returned context.
func InLane(ctx context.Context, lane Lane) context.Context {
	return context.WithValue(ctx, laneKey{}, lane)
}

// Pacer is the HTTP transport for one provider. It divides the provider's rate limit between the lanes.
type Pacer struct {
	next             http.RoundTripper
	perMinute        float64
	work, background *rate.Limiter
	// After a 429, Background stops until heldUntil and Work is paced until pacedUntil. Both are Unix nanoseconds.
	heldUntil, pacedUntil atomic.Int64
	lines                 lines
	requests              [Background + 1]atomic.Int64
}

// NewPacer paces next to a limit in requests a minute.
func NewPacer(next http.RoundTripper, perMinute int) *Pacer {
	p := &Pacer{next: next, perMinute: float64(perMinute), lines: lines{byUser: map[string]*line{}}}
	p.work = rate.NewLimiter(0, max(1, int(p.perMinute*workBurst)))
	p.background = rate.NewLimiter(0, max(2, int(p.perMinute*backgroundBurst)))
	p.Share(1)
	return p
}

// Share says how many consumers use the same limit.
func (p *Pacer) Share(consumers int) {
	mine := p.perMinute / float64(max(consumers, 1))
	p.work.SetLimit(rate.Limit(mine * workShare / 60))
	p.background.SetLimit(rate.Limit(mine * backgroundShare / 60))
	p.background.SetBurst(max(2, int(mine*backgroundBurst)))
}

// BackgroundRate is the steady number of background requests a second, over all consumers.
func (p *Pacer) BackgroundRate() float64 { return p.perMinute * backgroundShare / 60 }

// Requests counts the requests made in a lane.
func (p *Pacer) Requests(lane Lane) int64 { return p.requests[lane].Load() }

// Admit waits until a background request can be made with the given fraction of
// the burst still left. Work that matters less leaves more, and so goes last.
func (p *Pacer) Admit(ctx context.Context, leave float64) error {
	for {
		short := 1 + leave*float64(p.background.Burst()-1) - p.background.Tokens()
		delay := max(time.Duration(short/float64(p.background.Limit())*float64(time.Second)), time.Until(time.Unix(0, p.heldUntil.Load())))
		if delay <= 0 || !wait.For(ctx, delay+time.Millisecond) {
			return ctx.Err()
		}
	}
}

// Throttled reports whether commands have to take turns.
func (p *Pacer) Throttled() bool { return time.Now().UnixNano() < p.pacedUntil.Load() }

// RoundTrip implements http.RoundTripper. No request waits here, lest that use up its timeout or pass for silence.
func (p *Pacer) RoundTrip(req *http.Request) (*http.Response, error) {
	lane, _ := req.Context().Value(laneKey{}).(Lane)
	if lane == Background {
		p.background.Reserve() // the next admission pays the debt
	}
	p.requests[lane].Add(1)
	resp, err := p.next.RoundTrip(req)
	if err == nil && resp.StatusCode == http.StatusTooManyRequests {
		resp.Request = req.WithContext(context.WithValue(req.Context(), pacerKey{}, p))
	}
	return resp, err
}

type pacerKey struct{}

// SlowDown tells the pacer that a reply came through, if there is one, that the reply is a rate
// limit. Only a client can tell that: a cap on sandboxes is a 429 too, and may have a delay,
// but holding requests back would hold back the pauses that make room.
func SlowDown(resp *http.Response, delay time.Duration) {
	if resp.Request == nil || delay <= 0 {
		return
	}
	if p, ok := resp.Request.Context().Value(pacerKey{}).(*Pacer); ok {
		delay = min(delay, time.Minute)
		p.heldUntil.Store(time.Now().Add(delay).UnixNano())
		p.pacedUntil.Store(time.Now().Add(2 * delay).UnixNano())
	}
}
