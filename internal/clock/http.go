package clock

import (
	"context"
	"net/http"
	"time"
)

type measuringKey struct{}

// Measuring marks requests whose replies come from the server that stamps a
// provider's sandboxes, and says where to keep its offset. Other replies may come from inside a sandbox, whose clock
// is its user's to set.
func Measuring(ctx context.Context, offset *Offset) context.Context {
	return context.WithValue(ctx, measuringKey{}, offset)
}

// Transport measures a server's clock against the deployment's, by the Date header
// of its replies to requests that are marked by [Measuring].
type Transport struct {
	Next  http.RoundTripper
	Clock *Clock
}

// RoundTrip implements http.RoundTripper.
func (t Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	offset, marked := req.Context().Value(measuringKey{}).(*Offset)
	if !marked {
		return t.Next.RoundTrip(req)
	}
	sent := t.Clock.Now()
	resp, err := t.Next.RoundTrip(req)
	// A server error may have been written by a proxy, on a clock of its own.
	if err != nil || resp.StatusCode >= http.StatusInternalServerError {
		return resp, err
	}
	if date, dateErr := http.ParseTime(resp.Header.Get("Date")); dateErr == nil {
		offset.Add(Sample{Sent: sent, Received: t.Clock.Now(), Stamp: date, Resolution: time.Second})
	}
	return resp, nil
}
