package e2b

import (
	"cmp"
	"fmt"
	"net/url"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

// metadata is our mark as it is stored on a sandbox. The keys, and the escaping
// of the values, are a stored format.
type metadata struct {
	Deployment string `json:"sandmeter_deployment"`
	UserID     string `json:"sandmeter_user"`
	Token      string `json:"sandmeter_token"`
}

func newMetadata(mark providers.Mark) metadata {
	return metadata{escape(mark.Deployment), escape(mark.UserID), escape(mark.Token)}
}

func (m metadata) mark() providers.Mark {
	if m.Deployment == "" {
		return providers.Mark{}
	}
	return providers.Mark{Deployment: unescape(m.Deployment), UserID: unescape(m.UserID), Token: unescape(m.Token)}
}

// escape writes each byte outside [A-Za-z0-9.-] as _ and two hex digits. E2B
// decodes a list filter three times, which leaves only such text as it was.
func escape(text string) string {
	var escaped []byte
	for _, b := range []byte(text) {
		if httpcall.Alphanumeric(rune(b)) || b == '.' || b == '-' {
			escaped = append(escaped, b)
		} else {
			escaped = fmt.Appendf(escaped, "_%02x", b)
		}
	}
	return string(escaped)
}

// unescape leaves alone what escape cannot have written.
func unescape(text string) string {
	plain, err := url.PathUnescape(strings.ReplaceAll(text, "_", "%"))
	if err != nil {
		return text
	}
	return plain
}

// record is a sandbox as E2B describes it. Create and connect give no state, size or times.
type record struct {
	ID         string          `json:"sandboxID"`
	TemplateID string          `json:"templateID"`
	Alias      string          `json:"alias"`
	State      string          `json:"state"`
	CPUs       httpcall.Number `json:"cpuCount"`
	MemoryMB   httpcall.Number `json:"memoryMB"`
	StartedAt  httpcall.Time   `json:"startedAt"`
	EndAt      httpcall.Time   `json:"endAt"`
	Metadata   metadata        `json:"metadata"`
	Token      string          `json:"envdAccessToken"`
	Domain     string          `json:"domain"`
	// TrafficToken opens a private sandbox's ports. Only create and connect give it.
	TrafficToken string `json:"trafficAccessToken"`
}

// access is what it takes to reach a sandbox's envd.
type access struct{ token, domain string }

func (r record) access() access { return access{token: r.Token, domain: r.Domain} }

// sandbox leaves FirstStarted zero: E2B describes only the latest run.
func (r record) sandbox() providers.Sandbox {
	s := providers.Sandbox{
		ID:       r.ID,
		State:    providers.Starting,
		Mark:     r.Metadata.mark(),
		Template: cmp.Or(r.Alias, r.TemplateID),
		VCPUs:    r.CPUs.Int(),
		MemoryMB: r.MemoryMB.Int(),
		// E2B drops digits at a pause, and one run must not look like two.
		RunStarted: r.StartedAt.Truncate(time.Millisecond),
	}
	switch strings.ToLower(r.State) {
	case "running":
		s.State, s.Deadline = providers.Running, r.EndAt.Time
	case "paused":
		s.State, s.RunEnded = providers.Paused, r.EndAt.Time
	}
	return s
}
