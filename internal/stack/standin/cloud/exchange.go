package cloud

import (
	"encoding/json"
	"net/http"
	"strconv"
	"time"
)

// SandboxHandler serves a request about a sandbox that has been found.
type SandboxHandler func(*Exchange, *Record) *Refusal

// Decode reads a JSON body, which may be empty.
func (x *Exchange) Decode(into any) *Refusal {
	if len(x.Body) == 0 {
		return nil
	}
	if err := json.Unmarshal(x.Body, into); err != nil {
		return Refuse(http.StatusBadRequest, "", "invalid body: "+err.Error())
	}
	return nil
}

func (x *Exchange) Query(name string) string { return x.R.URL.Query().Get(name) }

// Number reads a query parameter, giving fallback if it is absent and -1 if it is no number.
func (x *Exchange) Number(name string, fallback int) int {
	text := x.Query(name)
	if text == "" {
		return fallback
	}
	n, err := strconv.ParseInt(text, 10, 32)
	if err != nil {
		return -1
	}
	return int(n)
}

func Seconds(n int) time.Duration { return time.Duration(n) * time.Second }

// WholeSeconds rounds up.
func WholeSeconds(d time.Duration) int64 { return int64((d + time.Second - 1) / time.Second) }

// Stamp is a time as the providers write it, or null.
func Stamp(t time.Time) any {
	if t.IsZero() {
		return nil
	}
	return t.UTC().Format(time.RFC3339Nano)
}

// Capped lowers n to a switch's limit, if that is set.
func Capped(n, limit int) int {
	if limit > 0 {
		return min(n, limit)
	}
	return n
}
