package miosa

import (
	"cmp"
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/cloud"
)

type miosaSize struct {
	name                    string
	vcpus, memoryMB, diskMB int
}

var miosaSizes = []miosaSize{
	{"micro", 1, 512, 10240}, {"tiny", 1, 1024, 20480}, {"xs", 1, 2048, 10240}, {"small", 2, 4096, 10240},
	{"quad", 4, 4096, 20480}, {"medium", 4, 8192, 20480}, {"large", 8, 16384, 40960}, {"xl", 16, 32768, 81920},
}

func sizeOf(sb *sandbox) miosaSize {
	return miosaSizes[slices.IndexFunc(miosaSizes, func(s miosaSize) bool { return s.vcpus == sb.VCPUs && s.memoryMB == sb.MemoryMB })]
}

// miosaSettings are the fields that an update can change too.
type miosaSettings struct {
	Name     string                     `json:"name"`
	Metadata map[string]json.RawMessage `json:"metadata"`
	Timeout  *int                       `json:"timeout_sec"`
	Idle     *int                       `json:"idle_timeout_sec"`
}

func (s *miosaSettings) read(x *exchange) *refusal {
	if no := x.Decode(s); no != nil {
		return no
	}
	return s.check()
}

func (s *miosaSettings) check() *refusal {
	if s.Timeout != nil && (*s.Timeout < 1 || *s.Timeout > 86400) || s.Idle != nil && (*s.Idle < 0 || *s.Idle > 86400) {
		return cloud.Refuse(http.StatusBadRequest, "INVALID_TIMEOUT", "timeout_sec must be 1 to 86400, and idle_timeout_sec 0 to 86400")
	}
	return nil
}

func (s *miosaSettings) apply(sb *sandbox) {
	sb.Name = cmp.Or(s.Name, sb.Name)
	if s.Timeout != nil {
		sb.TTL = cloud.Seconds(*s.Timeout)
	}
	if s.Idle != nil {
		sb.Idle = cloud.Seconds(*s.Idle)
	}
	if s.Metadata == nil {
		return
	}
	sb.Metadata, own(sb).RawMetadata = map[string]string{}, map[string]json.RawMessage{}
	for key, raw := range s.Metadata {
		var text string
		if raw[0] == '"' && json.Unmarshal(raw, &text) == nil {
			sb.Metadata[key] = text
		} else {
			own(sb).RawMetadata[key] = raw
		}
	}
}

type miosaCreate struct {
	miosaSettings
	Template    string            `json:"template_id"`
	Size        string            `json:"size"`
	VCPUs       int               `json:"cpu_count"`
	MemoryMB    int               `json:"memory_mb"`
	DiskMB      int               `json:"disk_size_mb"`
	Persistent  *bool             `json:"persistent"`
	AlwaysOn    bool              `json:"always_on"`
	Env         map[string]string `json:"env"`
	User        string            `json:"external_user_id"`
	Workspace   string            `json:"external_workspace_id"`
	Project     string            `json:"external_project_id"`
	NoEnv       bool              `json:"no_env"`
	SkipProfile bool              `json:"skip_agent_runtime_profile"`
	Runtime     string            `json:"runtime_profile"`
	Wait        bool              `json:"wait"`
}

func (req miosaCreate) build(sb *sandbox) *refusal {
	i := slices.IndexFunc(miosaSizes, func(s miosaSize) bool {
		if req.VCPUs != 0 || req.MemoryMB != 0 || req.DiskMB != 0 {
			return s == miosaSize{s.name, req.VCPUs, req.MemoryMB, req.DiskMB}
		}
		return s.name == cmp.Or(req.Size, "small")
	})
	if i < 0 {
		return cloud.Refuse(http.StatusUnprocessableEntity, "", "no such size")
	}
	sb.VCPUs, sb.MemoryMB, sb.Template = miosaSizes[i].vcpus, miosaSizes[i].memoryMB, cmp.Or(req.Template, sb.Template)
	sb.UserID, own(sb).Workspace, own(sb).Project = req.User, req.Workspace, req.Project
	sb.TTL, sb.Idle, sb.Ephemeral = time.Hour, 30*time.Minute, req.Persistent != nil && !*req.Persistent
	if req.apply(sb); req.AlwaysOn {
		sb.TTL, sb.Idle = 0, 0
	}
	// What the account would leak to a caller who forgot to opt out.
	sb.Env = map[string]string{}
	if !req.NoEnv {
		sb.Env["MIOSA_ACCOUNT_SECRET"] = "inherited"
	}
	if !req.SkipProfile {
		sb.Env["MIOSA_PROFILE_SECRET"] = "inherited"
	}
	maps.Copy(sb.Env, req.Env)
	return req.check()
}

func (m *Server) create(x *exchange) *refusal {
	var req miosaCreate
	if no := x.Decode(&req); no != nil {
		return no
	}
	sb, switches := m.Blank(), m.switches.Get()
	if no := req.build(sb); no != nil {
		return no
	}
	if switches.SOMAByDefault && req.Runtime != "standard" && !sb.Ephemeral {
		return cloud.Refuse(http.StatusUnprocessableEntity, "", "this runtime has no persistent sandboxes")
	}
	if !switches.IgnoreIdempotency {
		sb.CreateKey = x.R.Header.Get("Idempotency-Key")
	}
	if len(x.Body) > 0 {
		sb.CreateBody = slices.Clone(x.Body)
	}
	m.Mu.Lock()
	defer m.Unlock()
	if first := m.ByKey[sb.CreateKey]; first != nil {
		return m.created(x, first, req.Wait)
	}
	if no := cmp.Or(m.admits(), m.nameFree(sb.Name)); no != nil {
		return no
	}
	if err := m.Add(sb); err != nil {
		return cloud.Refuse(http.StatusInternalServerError, "", err.Error())
	}
	m.names[sb.Name] = sb
	outcome := standin.StateRunning
	if switches.BootFails {
		outcome = standin.StateBroken
	}
	boot := func() { m.Pass(sb, standin.StateStarting, switches.BootDelay, outcome) }
	if req.Wait || x.Query("wait") != "" {
		boot()
	} else {
		defer boot() // even an instant boot comes after the reply
	}
	if switches.Reconciling && sb.CreateKey != "" {
		return cloud.Refuse(http.StatusServiceUnavailable, "SANDBOX_PLACEMENT_RECONCILING", "placement is being reconciled").After(50 * time.Millisecond)
	}
	return m.created(x, sb, req.Wait)
}

func (m *Server) created(x *exchange, sb *sandbox, wait bool) *refusal {
	if wait || x.Query("wait") == "true" {
		switch m.Await(x.R.Context(), sb, 30*time.Second); {
		case sb.State.Waking():
			return cloud.Refuse(http.StatusGatewayTimeout, "SANDBOX_READY_TIMEOUT", "sandbox was not ready in time")
		case sb.State == standin.StateBroken:
			return cloud.Refuse(http.StatusBadGateway, "SANDBOX_BOOT_FAILED", "sandbox failed to boot")
		}
	} else if n := x.Number("wait", 0); n > 0 {
		m.Await(x.R.Context(), sb, cloud.Seconds(min(max(n, 2), 120)))
		x.W.Header().Set("X-Miosa-Wait", "timeout")
		if sb.State == standin.StateRunning {
			x.W.Header().Set("X-Miosa-Wait", "ready")
		}
	}
	return m.bare(x, http.StatusCreated, m.record(sb))
}

// admits says why no further sandbox may run.
func (m *Server) admits() *refusal {
	switch {
	case m.switches.Get().NoCredit:
		return cloud.Refuse(http.StatusPaymentRequired, "", "insufficient credits")
	case m.Full():
		// MIOSA's manual says that every 429 has a Retry-After.
		return cloud.Refuse(http.StatusTooManyRequests, "SANDBOX_LIMIT_REACHED", "concurrent sandbox limit reached").After(10 * time.Second)
	}
	return nil
}

func (m *Server) holder(name string) *sandbox {
	sb := m.names[name]
	if name == "" || sb == nil || sb.State == standin.StateDestroyed && !m.switches.Get().KeepDestroyedNames {
		return nil
	}
	return sb
}

func (m *Server) nameFree(name string) *refusal {
	switch {
	case m.holder(name) == nil:
		return nil
	case m.switches.Get().DuplicateName422:
		return cloud.Refuse(http.StatusUnprocessableEntity, "VALIDATION_FAILED", "name has already been taken")
	}
	return cloud.Refuse(http.StatusConflict, "NAME_TAKEN", "name has already been taken")
}
