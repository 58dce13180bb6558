package miosa

import (
	"cmp"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

// metadata is our mark as it is stored on a sandbox. The keys are a stored format.
type metadata struct {
	Deployment string `json:"sandmeter_deployment"`
	UserID     string `json:"sandmeter_user"`
	Token      string `json:"sandmeter_token"`
}

// record is a sandbox as MIOSA describes it. Lifecycle replies hold only a part.
type record struct {
	ID       string          `json:"id"`
	State    string          `json:"state"`
	Status   string          `json:"status"`
	Ready    bool            `json:"ready"`
	Template string          `json:"template_id"`
	Size     string          `json:"size"`
	CPUs     httpcall.Number `json:"cpu_count"`
	MemoryMB httpcall.Number `json:"memory_mb"`
	Contract struct {
		VCPUs    httpcall.Number `json:"vcpus"`
		MemoryMB httpcall.Number `json:"memory_mb"`
	} `json:"resource_contract"`
	Metadata    metadata        `json:"metadata"`
	TimeoutSec  httpcall.Number `json:"timeout_sec"`
	RemainingMS httpcall.Number `json:"timeout_remaining_ms"`
	RuntimeSec  httpcall.Number `json:"total_runtime_sec"`
	StartedAt   httpcall.Time   `json:"started_at"`
	ReadyAt     httpcall.Time   `json:"ready_at"`
	DestroyedAt httpcall.Time   `json:"destroyed_at"`
}

// readRecord gives whatever body holds of a record, which may be nothing.
func readRecord(body []byte) record {
	var r record
	httpcall.Decode(body, &r)
	return r
}

func (r record) phase() string { return strings.ToLower(cmp.Or(r.State, r.Status)) }

func (r record) state() providers.State {
	switch r.phase() {
	case "running":
		return providers.Running
	case "pausing", "paused", "stopping", "stopped":
		return providers.Paused
	case "error":
		return providers.Broken
	case "destroying", "destroyed":
		return providers.Gone
	default:
		return providers.Starting
	}
}

// sandbox leaves RunStarted and RunEnded zero: started_at is not known to reset
// on resume, and no field gives the time of a pause.
func (r record) sandbox() providers.Sandbox {
	size := sizes[r.Size]
	s := providers.Sandbox{
		ID:           r.ID,
		State:        r.state(),
		Template:     r.Template,
		VCPUs:        cmp.Or(r.CPUs.Int(), r.Contract.VCPUs.Int(), size.vcpus),
		MemoryMB:     cmp.Or(r.MemoryMB.Int(), r.Contract.MemoryMB.Int(), size.memoryMB),
		FirstStarted: r.StartedAt.Time,
	}
	if s.FirstStarted.IsZero() {
		s.FirstStarted = r.ReadyAt.Time
	}
	if r.Metadata.Deployment != "" {
		s.Mark = providers.Mark(r.Metadata)
	}
	if left := r.RemainingMS.Duration(time.Millisecond); left != nil && s.State == providers.Running {
		s.TimeLeft = *left
	}
	if s.State == providers.Gone {
		s.GoneAt, s.Runtime = r.DestroyedAt.Time, r.RuntimeSec.Duration(time.Second)
	}
	return s
}
