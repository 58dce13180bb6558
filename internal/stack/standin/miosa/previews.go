package miosa

import (
	"cmp"
	"net/http"
	"slices"
	"time"

	"github.com/google/uuid"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/cloud"
	"github.com/sandmeter/sandmeter/internal/stack/standin/loopback"
)

// preview is an address for one port of a sandbox. Loopback has no host names to
// give out, so each listens on a port of its own. It is not stored.
type preview struct {
	id, url, visibility string
	port                uint16
	// tokens holds the expiry of each share.
	tokens map[string]time.Time
}

func (p *preview) record() object {
	return object{"id": p.id, "url": p.url, "port": p.port, "visibility": p.visibility}
}

func (m *Server) listPreviews(x *exchange, sb *sandbox) *refusal {
	rows := []object{}
	for _, p := range own(sb).previews {
		rows = append(rows, p.record())
	}
	loopback.WriteJSON(x.W, http.StatusOK, object{"data": rows})
	return nil
}

func (m *Server) createPreview(x *exchange, sb *sandbox) *refusal {
	req := struct {
		Port       int    `json:"port"`
		Visibility string `json:"visibility"`
	}{Visibility: "public"} // the worse of the two, since no source gives the default
	switch no := x.Decode(&req); {
	case no != nil:
		return no
	case req.Port < 1 || req.Port > 65535:
		return cloud.Refuse(http.StatusUnprocessableEntity, "INVALID_PORT", "port must be 1 to 65535")
	case sb.State != standin.StateRunning:
		return notRunning(sb)
	}
	p := &preview{id: uuid.NewString(), port: uint16(req.Port), visibility: req.Visibility, tokens: map[string]time.Time{}}
	var err error
	p.url, err = m.Listen(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		m.Serve(cloud.API{Fail: m.fail}, cloud.Receive(w, r, standin.CallVisit, sb.ID), func(x *exchange) *refusal { return m.visit(x, sb, p) })
	}))
	if err != nil {
		return cloud.Refuse(http.StatusInternalServerError, "", err.Error())
	}
	own(sb).previews = append(own(sb).previews, p)
	return m.wrapped(x, p.record())
}

func (m *Server) sharePreview(x *exchange, sb *sandbox) *refusal {
	req := struct {
		Seconds int `json:"ttl_seconds"`
	}{3600}
	if no := x.Decode(&req); no != nil {
		return no
	}
	i := slices.IndexFunc(own(sb).previews, func(p *preview) bool { return p.id == x.R.PathValue("preview") })
	if i < 0 {
		return cloud.Refuse(http.StatusNotFound, "", "preview not found")
	}
	p, token, expiry := own(sb).previews[i], "mp_"+loopback.RandomHex(24), time.Now().Add(cloud.Seconds(req.Seconds))
	p.tokens[token] = expiry
	loopback.WriteJSON(x.W, http.StatusCreated, object{
		"data": p.record(), "preview_token": token, "share_url": p.url + "/?preview_token=" + token, "expires_at": m.Stamp(expiry),
	})
	return nil
}

// visit wakes a sandbox that sleeps, but not for a stranger.
func (m *Server) visit(x *exchange, sb *sandbox, p *preview) *refusal {
	const tokenHeader, tokenParameter = "X-Miosa-Preview-Token", "preview_token"
	m.Mu.Lock()
	expiry := p.tokens[cmp.Or(x.R.Header.Get(tokenHeader), x.Query(tokenParameter))]
	m.Mu.Unlock()
	if p.visibility != "public" && time.Now().After(expiry) {
		return cloud.Refuse(http.StatusUnauthorized, "", "this preview is private")
	}
	if _, no := m.reach(x, 0); no != nil {
		return no
	}
	if query := x.R.URL.Query(); query.Has(tokenParameter) {
		query.Del(tokenParameter)
		x.R.URL.RawQuery = query.Encode()
	}
	if !cloud.Forward(x, sb, p.port, tokenHeader) {
		return cloud.Refuse(http.StatusBadGateway, "PORT_NOT_LISTENING", "nothing listens on this port")
	}
	return nil
}
