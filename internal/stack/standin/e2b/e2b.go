// Package e2b is a stand-in for E2B: its control plane, its proxy and envd.
package e2b

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/cloud"
	"github.com/sandmeter/sandmeter/internal/stack/standin/loopback"
)

// Short names for what every handler takes and gives.
type (
	exchange = cloud.Exchange
	refusal  = cloud.Refusal
	sandbox  = cloud.Record
	object   = loopback.Object
)

// Server imitates E2B's control plane and, on a second port, its proxy and the
// envd agent of every sandbox.
type Server struct {
	*cloud.Cloud
	switches   loopback.Switchboard[Switches]
	sandboxURL string
	// These are guarded by the cloud's lock.
	events   []event
	attempts map[string]*attempt
}

// details is what E2B alone keeps of a sandbox.
type details struct {
	ColdPause    bool    `json:"cold_pause,omitempty"`
	PrivatePorts bool    `json:"private_ports,omitempty"`
	Events       []event `json:"events,omitempty"`
	// Snapshot is the run that ended in the last pause whose disk was copied.
	Snapshot standin.Run `json:"snapshot,omitzero"`
	// silent keeps a change of state out of the events.
	silent bool
	jobs   []*job
}

func own(sb *sandbox) *details { return sb.Own.(*details) }

// New starts an E2B.
func New(options standin.Options) (*Server, error) {
	e := &Server{attempts: map[string]*attempt{}}
	var err error
	if e.Cloud, err = cloud.New("e2b", "e2b_", e, options); err != nil {
		return nil, err
	}
	if err := e.Load(); err != nil {
		return nil, err
	}
	e.events = nil
	for _, sb := range e.All {
		e.events = append(e.events, own(sb).Events...)
		if sb.CreateKey != "" {
			e.attempts[sb.CreateKey] = &attempt{sandbox: sb}
		}
	}
	slices.SortStableFunc(e.events, func(a, b event) int { return a.Time.Compare(b.Time) })
	if e.Addr, err = e.Listen(e.routes()); err == nil {
		e.sandboxURL, err = e.Listen(e.proxyRoutes())
	}
	if err == nil {
		err = e.KeepSaving()
	}
	if err != nil {
		return nil, errors.Join(err, e.Close())
	}
	return e, nil
}

// URL is the control plane's.
func (e *Server) URL() string { return e.Addr }

// SandboxURL is the proxy's, for all sandboxes.
func (e *Server) SandboxURL() string { return e.sandboxURL }

// Env gives the consumer's settings, as NAME=value. E2B's own SDKs read the same names.
func (e *Server) Env() []string {
	return []string{"E2B_API_URL=" + e.Addr, "E2B_SANDBOX_URL=" + e.sandboxURL, "E2B_API_KEY=" + e.APIKey}
}

// Set changes switches, for requests from now on.
func (e *Server) Set(change func(*Switches)) { e.switches.Set(change) }

// Break is BreakAgent, since E2B has no state for a broken sandbox.
func (e *Server) Break(id string) error { return e.BreakAgent(id) }

// LoseHost ends a run as the death of its machine does: with no event, and with
// the disk and the reported times of the last pause. It needs KeepSnapshots. A
// sandbox that has no snapshot is gone.
func (e *Server) LoseHost(id string) error {
	return e.Control(id, "lose the host of", func(s standin.State) bool { return s == standin.StateRunning }, func(sb *sandbox) {
		e.rollBack(sb)
		sb.RunStarted = own(sb).Snapshot.From
	})
}

// rollBack ends a run without a snapshot, so that the one before is the latest.
func (e *Server) rollBack(sb *sandbox) {
	sb.LostRuns++
	own(sb).silent = true
	defer func() { own(sb).silent = false }()
	if own(sb).Snapshot.To.IsZero() {
		e.Destroy(sb, "orphaned")
		return
	}
	sb.Machine.WantRollBack()
	e.Enter(sb, standin.StatePaused)
	own(sb).jobs, sb.RunEnded = nil, own(sb).Snapshot.To
	sb.RollBacks++
}

// AccessToken is what envd demands of a sandbox's callers.
func (e *Server) AccessToken(id string) string {
	sum := sha256.Sum256([]byte(e.APIKey + id))
	return hex.EncodeToString(sum[:])
}

func (e *Server) routes() http.Handler {
	mux := http.NewServeMux()
	route := func(pattern string, call standin.Call, handle cloud.Handler) {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			if !loopback.SameSecret(r.Header.Get("X-API-Key"), e.APIKey) {
				e.fail(w, cloud.Refuse(http.StatusUnauthorized, "", "Invalid API key"))
				return
			}
			e.Serve(cloud.API{Limited: true, Fail: e.fail}, cloud.Receive(w, r, call, r.PathValue("id")), e.unlessBlocked(handle))
		})
	}
	route("POST /v2/sandboxes", standin.CallCreate, e.create)
	route("POST /sandboxes", standin.CallCreate, e.create)
	route("GET /v2/sandboxes", standin.CallList, e.list)
	route("GET /sandboxes/{id}", standin.CallGet, e.locked(e.get))
	route("DELETE /sandboxes/{id}", standin.CallDestroy, e.locked(e.remove))
	route("POST /v2/sandboxes/{id}/connect", standin.CallResume, e.locked(e.connect))
	route("POST /sandboxes/{id}/connect", standin.CallResume, e.locked(e.connect))
	route("POST /sandboxes/{id}/resume", standin.CallResume, e.locked(e.connect))
	route("POST /sandboxes/{id}/timeout", standin.CallRenew, e.locked(e.setTimeout))
	route("POST /sandboxes/{id}/pause", standin.CallPause, e.locked(e.pause))
	route("GET /sandboxes/{id}/metrics", standin.CallMetrics, func(x *exchange) *refusal {
		loopback.WriteJSON(x.W, http.StatusOK, []object{}) // no samples are kept, as for a new sandbox
		return nil
	})
	route("GET /events/sandboxes", standin.CallEvents, e.listEvents)
	route("GET /events/sandboxes/{id}", standin.CallEvents, e.listEvents)
	return mux
}

func (e *Server) unlessBlocked(handle cloud.Handler) cloud.Handler {
	return func(x *exchange) *refusal {
		if x.R.Method == http.MethodPost && e.switches.Get().Blocked {
			return cloud.Refuse(http.StatusForbidden, "", "team is blocked")
		}
		return handle(x)
	}
}

func (e *Server) fail(w http.ResponseWriter, no *refusal) {
	if no.RetryAfter > 0 {
		wait := strconv.FormatInt(cloud.WholeSeconds(no.RetryAfter), 10)
		w.Header().Set("Retry-After", wait)
		if no.Status == http.StatusTooManyRequests {
			w.Header().Set("RateLimit-Limit", strconv.Itoa(e.Common().RateLimit))
			w.Header().Set("RateLimit-Remaining", "0")
			w.Header().Set("RateLimit-Reset", wait)
		}
	}
	body := object{"code": no.Status, "message": no.Message}
	if no.Code != "" {
		body["error_code"] = no.Code
	}
	loopback.WriteJSON(w, no.Status, body)
}

var e2bID = regexp.MustCompile(`^[a-z0-9]+$`)

func noSuchSandbox(id string) *refusal {
	return cloud.Refuse(http.StatusNotFound, "", fmt.Sprintf("Sandbox %q doesn't exist or you don't have access to it", id))
}

// locked serves a call about one sandbox under the lock.
func (e *Server) locked(handle cloud.SandboxHandler) cloud.Handler {
	return func(x *exchange) *refusal {
		if !e2bID.MatchString(x.Sandbox) {
			return cloud.Refuse(http.StatusBadRequest, "", "Invalid sandbox ID")
		}
		e.Mu.Lock()
		defer e.Unlock()
		sb := e.ByID[x.Sandbox]
		switch {
		case e.Closed:
			return cloud.Refuse(http.StatusServiceUnavailable, "", cloud.ErrClosed.Error())
		case sb == nil || shownAs(sb) == "":
			return noSuchSandbox(x.Sandbox)
		}
		return handle(x, sb)
	}
}

// shownAs is the state that E2B reports, or "" for a sandbox that it hides.
func shownAs(sb *sandbox) standin.State {
	switch sb.State {
	case standin.StateRunning:
		return standin.StateRunning
	case standin.StatePausing, standin.StatePaused, standin.StateResuming:
		return standin.StatePaused
	}
	return ""
}

func (e *Server) maxRun() time.Duration { return cmp.Or(e.switches.Get().MaxRun, 24*time.Hour) }

func (e *Server) longestRun() time.Duration { return cmp.Or(e.switches.Get().PauseRunsAt, e.maxRun()) }

func (e *Server) Common() standin.Switches { return e.switches.Get().Switches }

func (e *Server) Blank() *sandbox {
	return &sandbox{Sandbox: standin.Sandbox{ID: "i" + loopback.RandomHex(10), Template: "base", VCPUs: 2, MemoryMB: 512}, Own: &details{}}
}

func (e *Server) Entered(sb *sandbox, from standin.State) {
	if sb.State == standin.StateRunning { // lists are in order of the latest start
		e.SetLists(sb, nil)
		e.Order++
		sb.Order = e.Order
		if longest := e.switches.Get().PauseRunsAt; longest > 0 && sb.TTL > longest {
			e.Renew(sb, longest)
		}
	}
	if sb.State == standin.StatePaused && !own(sb).silent && e.switches.Get().KeepSnapshots {
		own(sb).Snapshot = standin.Run{From: sb.RunStarted, To: sb.RunEnded}
		sb.Machine.WantSnapshot()
	}
	if from == standin.StateRunning && own(sb).ColdPause {
		sb.Machine.WantKill()
	}
	if from == standin.StateRunning && own(sb).ColdPause || sb.State == standin.StateDestroyed {
		own(sb).jobs = nil
	}
	e.announce(sb, from)
}

func (e *Server) Expire(sb *sandbox) {
	if sb.Ephemeral {
		e.Destroy(sb, "timeout")
	} else {
		e.Pass(sb, standin.StatePausing, e.Common().PauseDelay, standin.StatePaused)
	}
}

func (e *Server) Lists(sb *sandbox) []cloud.ListKey {
	if shownAs(sb) == "" {
		return nil
	}
	return append(cloud.ListsFor(shownAs(sb), sb.Metadata), cloud.ListsFor("", sb.Metadata)...)
}
