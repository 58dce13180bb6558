package standin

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
)

// E2B imitates E2B's control plane and, on a second port, its proxy and the
// envd agent of every sandbox.
type E2B struct {
	*cloud
	switches   switchboard[E2BSwitches]
	sandboxURL string
	// These are guarded by the cloud's lock.
	events   []event
	attempts map[string]*attempt
}

// e2bOwn is what E2B alone keeps of a sandbox.
type e2bOwn struct {
	ColdPause bool    `json:"cold_pause,omitempty"`
	Events    []event `json:"events,omitempty"`
	// Snapshot is the run that ended in the last pause whose disk was copied.
	Snapshot Run `json:"snapshot,omitzero"`
	// silent keeps a change of state out of the events.
	silent bool
	jobs   []*job
}

func e2bOf(sb *sandbox) *e2bOwn { return sb.Own.(*e2bOwn) }

// NewE2B starts an E2B.
func NewE2B(options Options) (*E2B, error) {
	e := &E2B{attempts: map[string]*attempt{}}
	var err error
	if e.cloud, err = newCloud("e2b", "e2b_", e, options); err != nil {
		return nil, err
	}
	if err := e.load(); err != nil {
		return nil, err
	}
	e.events = nil
	for _, sb := range e.all {
		e.events = append(e.events, e2bOf(sb).Events...)
		if sb.CreateKey != "" {
			e.attempts[sb.CreateKey] = &attempt{sandbox: sb}
		}
	}
	slices.SortStableFunc(e.events, func(a, b event) int { return a.Time.Compare(b.Time) })
	if e.url, err = e.listen(e.routes()); err == nil {
		e.sandboxURL, err = e.listen(e.envdRoutes())
	}
	if err == nil {
		err = e.keepSaving()
	}
	if err != nil {
		return nil, errors.Join(err, e.Close())
	}
	return e, nil
}

// URL is the control plane's.
func (e *E2B) URL() string { return e.url }

// SandboxURL is the proxy's, for all sandboxes.
func (e *E2B) SandboxURL() string { return e.sandboxURL }

// Env gives the consumer's settings, as NAME=value. E2B's own SDKs read the same names.
func (e *E2B) Env() []string {
	return []string{"E2B_API_URL=" + e.url, "E2B_SANDBOX_URL=" + e.sandboxURL, "E2B_API_KEY=" + e.key}
}

// Set changes switches, for requests from now on.
func (e *E2B) Set(change func(*E2BSwitches)) { e.switches.set(change) }

// Break is BreakAgent, since E2B has no state for a broken sandbox.
func (e *E2B) Break(id string) error { return e.BreakAgent(id) }

// LoseHost ends a run as the death of its machine does: with no event, and with
// the disk and the reported times of the last pause. It needs KeepSnapshots. A
// sandbox that has no snapshot is gone.
func (e *E2B) LoseHost(id string) error {
	return e.control(id, "lose the host of", func(s State) bool { return s == StateRunning }, func(sb *sandbox) {
		e.rollBack(sb)
		sb.RunStarted = e2bOf(sb).Snapshot.From
	})
}

// rollBack ends a run without a snapshot, so that the one before is the latest.
func (e *E2B) rollBack(sb *sandbox) {
	e2bOf(sb).silent = true
	defer func() { e2bOf(sb).silent = false }()
	if e2bOf(sb).Snapshot.To.IsZero() {
		e.destroy(sb, "orphaned")
		return
	}
	sb.machine.WantRollBack()
	e.enter(sb, StatePaused)
	e2bOf(sb).jobs, sb.RunEnded = nil, e2bOf(sb).Snapshot.To
	sb.RollBacks++
}

// AccessToken is what envd demands of a sandbox's callers.
func (e *E2B) AccessToken(id string) string {
	sum := sha256.Sum256([]byte(e.key + id))
	return hex.EncodeToString(sum[:])
}

func (e *E2B) routes() http.Handler {
	mux := http.NewServeMux()
	route := func(pattern string, call Call, handle handler) {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			if !sameSecret(r.Header.Get("X-API-Key"), e.key) {
				e.fail(w, refuse(http.StatusUnauthorized, "", "Invalid API key"))
				return
			}
			e.serve(api{limited: true, fail: e.fail}, receive(w, r, call, r.PathValue("id")), e.unlessBlocked(handle))
		})
	}
	route("POST /v2/sandboxes", CallCreate, e.create)
	route("POST /sandboxes", CallCreate, e.create)
	route("GET /v2/sandboxes", CallList, e.list)
	route("GET /sandboxes/{id}", CallGet, e.locked(e.get))
	route("DELETE /sandboxes/{id}", CallDestroy, e.locked(e.remove))
	route("POST /v2/sandboxes/{id}/connect", CallResume, e.locked(e.connect))
	route("POST /sandboxes/{id}/connect", CallResume, e.locked(e.connect))
	route("POST /sandboxes/{id}/resume", CallResume, e.locked(e.connect))
	route("POST /sandboxes/{id}/timeout", CallRenew, e.locked(e.setTimeout))
	route("POST /sandboxes/{id}/pause", CallPause, e.locked(e.pause))
	route("GET /sandboxes/{id}/metrics", CallMetrics, func(x *exchange) *refusal {
		writeJSON(x.w, http.StatusOK, []object{}) // no samples are kept, as for a new sandbox
		return nil
	})
	route("GET /events/sandboxes", CallEvents, e.listEvents)
	route("GET /events/sandboxes/{id}", CallEvents, e.listEvents)
	return mux
}

func (e *E2B) unlessBlocked(handle handler) handler {
	return func(x *exchange) *refusal {
		if x.r.Method == http.MethodPost && e.switches.get().Blocked {
			return refuse(http.StatusForbidden, "", "team is blocked")
		}
		return handle(x)
	}
}

func (e *E2B) fail(w http.ResponseWriter, no *refusal) {
	if no.retryAfter > 0 {
		wait := strconv.FormatInt(wholeSeconds(no.retryAfter), 10)
		w.Header().Set("Retry-After", wait)
		if no.status == http.StatusTooManyRequests {
			w.Header().Set("RateLimit-Limit", strconv.Itoa(e.common().RateLimit))
			w.Header().Set("RateLimit-Remaining", "0")
			w.Header().Set("RateLimit-Reset", wait)
		}
	}
	body := object{"code": no.status, "message": no.message}
	if no.code != "" {
		body["error_code"] = no.code
	}
	writeJSON(w, no.status, body)
}

var e2bID = regexp.MustCompile(`^[a-z0-9]+$`)

func noSuchSandbox(id string) *refusal {
	return refuse(http.StatusNotFound, "", fmt.Sprintf("Sandbox %q doesn't exist or you don't have access to it", id))
}

// locked serves a call about one sandbox under the lock.
func (e *E2B) locked(handle sandboxHandler) handler {
	return func(x *exchange) *refusal {
		if !e2bID.MatchString(x.Sandbox) {
			return refuse(http.StatusBadRequest, "", "Invalid sandbox ID")
		}
		e.mu.Lock()
		defer e.unlock()
		sb := e.byID[x.Sandbox]
		switch {
		case e.closed:
			return refuse(http.StatusServiceUnavailable, "", errClosed.Error())
		case sb == nil || shownAs(sb) == "":
			return noSuchSandbox(x.Sandbox)
		}
		return handle(x, sb)
	}
}

// shownAs is the state that E2B reports, or "" for a sandbox that it hides.
func shownAs(sb *sandbox) State {
	switch sb.State {
	case StateRunning:
		return StateRunning
	case StatePausing, StatePaused, StateResuming:
		return StatePaused
	}
	return ""
}

func (e *E2B) maxRun() time.Duration { return cmp.Or(e.switches.get().MaxRun, 24*time.Hour) }

func (e *E2B) longestRun() time.Duration { return cmp.Or(e.switches.get().PauseRunsAt, e.maxRun()) }

func (e *E2B) common() Switches { return e.switches.get().Switches }

func (e *E2B) blank() *sandbox {
	return &sandbox{Sandbox: Sandbox{ID: "i" + randomHex(10), Template: "base", VCPUs: 2, MemoryMB: 512}, Own: &e2bOwn{}}
}

func (e *E2B) entered(sb *sandbox, from State) {
	if sb.State == StateRunning { // lists are in order of the latest start
		e.shelve(sb, nil)
		e.order++
		sb.Order = e.order
		if longest := e.switches.get().PauseRunsAt; longest > 0 && sb.TTL > longest {
			e.renew(sb, longest)
		}
	}
	if sb.State == StatePaused && !e2bOf(sb).silent && e.switches.get().KeepSnapshots {
		e2bOf(sb).Snapshot = Run{From: sb.RunStarted, To: sb.RunEnded}
		sb.machine.WantSnapshot()
	}
	if from == StateRunning && e2bOf(sb).ColdPause {
		sb.machine.WantKill()
	}
	if from == StateRunning && e2bOf(sb).ColdPause || sb.State == StateDestroyed {
		e2bOf(sb).jobs = nil
	}
	e.announce(sb, from)
}

func (e *E2B) expire(sb *sandbox) {
	if sb.Ephemeral {
		e.destroy(sb, "timeout")
	} else {
		e.pass(sb, StatePausing, e.common().PauseDelay, StatePaused)
	}
}

func (e *E2B) shelves(sb *sandbox) []shelf {
	if shownAs(sb) == "" {
		return nil
	}
	return append(shelvesFor(shownAs(sb), sb.Metadata), shelvesFor("", sb.Metadata)...)
}
