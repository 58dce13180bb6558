// Package posthog is a stand-in for PostHog's flags and capture.
package posthog

import (
	"compress/gzip"
	"crypto/sha1"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin/loopback"
)

type object = loopback.Object

// Server imitates the three calls that posthog-go makes by default: remote
// flag evaluation, definitions for local evaluation, and batch capture.
type Server struct {
	*loopback.Server
	url, key, secret string
	switches         loopback.Switchboard[Switches]

	mu          sync.Mutex
	flags       map[string]flag
	version     int
	calls       []FlagCall
	events      []CapturedEvent
	definitions int
}

// Switches make PostHog misbehave.
type Switches struct {
	// Hang answers nothing until the caller leaves.
	Hang bool
	// Delay comes before every answer.
	Delay time.Duration
	// Status, unless zero, is the failure that every call gets.
	Status int
	// FlagsOnly spares captured events from the three switches above.
	FlagsOnly bool
	// QuotaLimited is a project past its quota: evaluation gives 200 with no flags, and definitions 402.
	QuotaLimited bool
	// EvaluationFails answers 200 with every flag marked as failed.
	EvaluationFails bool
	// FlagsLeftOut answers 200 with errorsWhileComputingFlags and no flags.
	FlagsLeftOut bool
}

// Properties are those of a person or an event, as JSON decodes them.
type Properties map[string]any

// FlagValue is a flag's value for one person. A variant implies Enabled.
type FlagValue struct {
	Enabled bool
	Variant string
}

// FlagCall is one request for remote evaluation, answered or not.
type FlagCall struct {
	DistinctID       string     `json:"distinct_id"`
	PersonProperties Properties `json:"person_properties"`
	// Keys are the flags asked for; none means all.
	Keys []string `json:"flag_keys_to_evaluate"`
}

// CapturedEvent is an event that PostHog accepted.
type CapturedEvent struct {
	UUID       string     `json:"uuid"`
	Event      string     `json:"event"`
	DistinctID string     `json:"distinct_id"`
	Timestamp  time.Time  `json:"timestamp"`
	Properties Properties `json:"properties"`
}

type flag struct {
	percent float64
	variant string
	decide  func(distinctID string, person Properties) FlagValue
}

// New starts a PostHog with no flags.
func New() (*Server, error) {
	p := &Server{Server: loopback.New(), key: "phc_" + loopback.RandomHex(20), secret: "phs_" + loopback.RandomHex(20), flags: map[string]flag{}}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /flags/{$}", p.evaluate)
	mux.HandleFunc("GET /flags/definitions", p.define)
	mux.HandleFunc("POST /batch/{$}", p.capture)
	var err error
	if p.url, err = p.Listen(mux); err != nil {
		return nil, err
	}
	return p, nil
}

// URL is the host to give a client.
func (p *Server) URL() string { return p.url }

// Key is the generated project key.
func (p *Server) Key() string { return p.key }

// SecretKey is the generated key for local evaluation, which Env leaves out.
func (p *Server) SecretKey() string { return p.secret }

// Env gives the consumer's settings, as NAME=value.
func (p *Server) Env() []string {
	return []string{"POSTHOG_HOST=" + p.url, "POSTHOG_API_KEY=" + p.key}
}

// Close ends every connection and waits for their handlers.
func (p *Server) Close() error {
	p.Stop()
	p.Work.Wait()
	return nil
}

// Set changes switches, for requests from now on.
func (p *Server) Set(change func(*Switches)) { p.switches.Set(change) }

// SetFlag turns a flag on or off for everybody.
func (p *Server) SetFlag(key string, on bool) {
	if on {
		p.SetPercentage(key, 100)
	} else {
		p.SetPercentage(key, 0)
	}
}

// SetVariant gives everybody one variant of a flag.
func (p *Server) SetVariant(key, variant string) { p.put(key, flag{percent: 100, variant: variant}) }

// SetPercentage turns a flag on for the share of people that PostHog's own hash selects.
func (p *Server) SetPercentage(key string, percent float64) { p.put(key, flag{percent: percent}) }

// SetFlagFunc decides a flag for each person. Such a flag cannot be evaluated
// locally, so a client with the secret key asks for it too.
func (p *Server) SetFlagFunc(key string, decide func(distinctID string, person Properties) FlagValue) {
	p.put(key, flag{decide: decide})
}

func (p *Server) put(key string, f flag) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.flags = maps.Clone(p.flags) // handlers read the old one without the lock
	p.flags[key] = f
	p.version++
}

// FlagCalls lists the requests for remote evaluation so far.
func (p *Server) FlagCalls() []FlagCall {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.calls)
}

// DefinitionCalls is the number of requests for definitions so far.
func (p *Server) DefinitionCalls() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.definitions
}

// Events lists the captured events with these names or, given none, all.
func (p *Server) Events(names ...string) []CapturedEvent {
	p.mu.Lock()
	defer p.mu.Unlock()
	return loopback.Keep(p.events, func(e CapturedEvent) bool { return len(names) == 0 || slices.Contains(names, e.Event) })
}

func (f flag) value(key string, call FlagCall) FlagValue {
	if f.decide != nil {
		return f.decide(call.DistinctID, call.PersonProperties)
	}
	sum := sha1.Sum([]byte(key + "." + call.DistinctID))
	if float64(binary.BigEndian.Uint64(sum[:])>>4)/(1<<60)*100 < f.percent {
		return FlagValue{Enabled: true, Variant: f.variant}
	}
	return FlagValue{}
}

func (p *Server) evaluate(w http.ResponseWriter, r *http.Request) {
	var call FlagCall
	if !p.read(w, r, &call) {
		return
	}
	p.mu.Lock()
	p.calls = append(p.calls, call)
	flags := p.flags
	p.mu.Unlock()
	if p.misbehave(w, r) {
		return
	}
	switches := p.switches.Get()
	if switches.QuotaLimited {
		loopback.WriteJSON(w, http.StatusOK, object{"flags": object{}, "quotaLimited": []string{"feature_flags"}})
		return
	}
	if switches.FlagsLeftOut {
		loopback.WriteJSON(w, http.StatusOK, object{"flags": object{}, "errorsWhileComputingFlags": true})
		return
	}
	details := object{}
	for key, f := range flags {
		if len(call.Keys) > 0 && !slices.Contains(call.Keys, key) {
			continue
		}
		detail := object{"key": key, "enabled": false, "variant": nil, "metadata": object{"id": 1, "version": 1}}
		if switches.EvaluationFails {
			detail["failed"] = true
		} else if value := f.value(key, call); value.Variant != "" {
			detail["enabled"], detail["variant"] = true, value.Variant
		} else {
			detail["enabled"] = value.Enabled
		}
		details[key] = detail
	}
	loopback.WriteJSON(w, http.StatusOK, object{"flags": details, "errorsWhileComputingFlags": switches.EvaluationFails, "requestId": loopback.RandomHex(16)})
}

func (p *Server) define(w http.ResponseWriter, r *http.Request) {
	if !loopback.SameSecret(loopback.Bearer(r), p.secret) || !loopback.SameSecret(r.URL.Query().Get("token"), p.key) {
		loopback.WriteJSON(w, http.StatusUnauthorized, object{"type": "authentication_error", "detail": "Invalid secret key."})
		return
	}
	p.mu.Lock()
	p.definitions++
	flags, tag := p.flags, fmt.Sprintf(`"%d"`, p.version)
	p.mu.Unlock()
	if p.misbehave(w, r) {
		return
	}
	if p.switches.Get().QuotaLimited {
		loopback.WriteJSON(w, http.StatusPaymentRequired, object{"type": "quota_limited", "code": "payment_required"})
		return
	}
	w.Header().Set("ETag", tag)
	if r.Header.Get("If-None-Match") == tag {
		w.WriteHeader(http.StatusNotModified)
		return
	}
	list := []object{}
	for key, f := range flags {
		filters := object{"groups": []object{{"properties": []object{}, "rollout_percentage": f.percent}}}
		if f.variant != "" {
			filters["multivariate"] = object{"variants": []object{{"key": f.variant, "rollout_percentage": 100}}}
		}
		// Continuity needs the server's memory, so a client leaves such a flag to it.
		list = append(list, object{"key": key, "active": true, "filters": filters, "ensure_experience_continuity": f.decide != nil})
	}
	loopback.WriteJSON(w, http.StatusOK, object{"flags": list, "group_type_mapping": object{}, "cohorts": object{}})
}

func (p *Server) capture(w http.ResponseWriter, r *http.Request) {
	var body struct {
		Batch []CapturedEvent `json:"batch"`
	}
	if !p.read(w, r, &body) || !p.switches.Get().FlagsOnly && p.misbehave(w, r) {
		return
	}
	p.mu.Lock()
	p.events = append(p.events, body.Batch...)
	p.mu.Unlock()
	loopback.WriteJSON(w, http.StatusOK, object{"status": "Ok"})
}

// read decodes a body and checks the key in it. If it reports false, it has answered.
func (p *Server) read(w http.ResponseWriter, r *http.Request, into any) bool {
	var (
		source io.Reader = r.Body
		data   []byte
		err    error
		auth   struct {
			Key string `json:"api_key"`
		}
	)
	if r.Header.Get("Content-Encoding") == "gzip" {
		source, err = gzip.NewReader(source)
	}
	if err == nil {
		data, err = io.ReadAll(io.LimitReader(source, loopback.MaxBody))
	}
	if err != nil || json.Unmarshal(data, &auth) != nil || json.Unmarshal(data, into) != nil {
		loopback.WriteJSON(w, http.StatusBadRequest, object{"type": "validation_error", "detail": "Malformed request."})
		return false
	}
	if !loopback.SameSecret(auth.Key, p.key) {
		loopback.WriteJSON(w, http.StatusUnauthorized, object{"type": "authentication_error", "detail": "Invalid project key."})
		return false
	}
	return true
}

// misbehave applies the switches, and reports whether it has answered.
func (p *Server) misbehave(w http.ResponseWriter, r *http.Request) bool {
	switches := p.switches.Get()
	if switches.Hang {
		<-r.Context().Done()
	}
	if switches.Hang || !loopback.Sleep(r.Context(), switches.Delay) {
		loopback.HangUp()
	}
	if switches.Status != 0 {
		loopback.WriteJSON(w, switches.Status, object{"type": "server_error", "detail": http.StatusText(switches.Status)})
	}
	return switches.Status != 0
}
