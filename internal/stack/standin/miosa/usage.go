package miosa

import (
	"cmp"
	"encoding/json"
	"net/http"
	"time"

	"github.com/shopspring/decimal"

	"github.com/sandmeter/sandmeter/internal/stack/standin/cloud"
	"github.com/sandmeter/sandmeter/internal/stack/standin/loopback"
)

// MIOSA's published prices of October 2026, in billionths of a dollar an hour.
const (
	miosaVCPUHour = 27_216_000
	miosaGiBHour  = 8_707_500
	nanosPerCent  = 10_000_000
)

type usage struct{ seconds, cents int64 }

// measure is what the counters say: whole seconds at the published price, in whole cents.
func measure(sb *sandbox, switches Switches) usage {
	ran, prior := sb.RunningTime(), usage{cloud.WholeSeconds(sb.PriorRuntime), sb.PriorCents}
	switch {
	case switches.Usage == UsageFlat:
		return usage{}
	case switches.Usage == UsageFrozen && own(sb).lastUsage != nil:
		return *own(sb).lastUsage
	case switches.Usage == UsageResets && len(sb.Runs) > 1:
		ran, prior = sb.Runs[len(sb.Runs)-1].Duration(), usage{}
	}
	const centHour = nanosPerCent * int64(time.Hour/time.Second)
	cost := cloud.WholeSeconds(ran) * (int64(sb.VCPUs)*miosaVCPUHour + int64(sb.MemoryMB)*miosaGiBHour/1024)
	if !switches.UsageRoundsDown {
		cost += centHour - 1
	}
	return usage{prior.seconds + cloud.WholeSeconds(ran), prior.cents + cost/centHour + switches.UsageExtraCents}
}

func (m *Server) usage(x *exchange) *refusal {
	switches := m.switches.Get()
	if switches.Usage == UsageHangs {
		<-x.R.Context().Done()
	}
	if switches.Usage == UsageHangs || !loopback.Sleep(x.R.Context(), switches.UsageDelay) {
		x.Interrupt()
		return nil
	}
	if switches.Usage == UsageFails {
		return cloud.Refuse(http.StatusInternalServerError, "", "usage is unavailable")
	}
	m.Mu.Lock()
	defer m.Mu.Unlock()
	sb, no := m.named(x.Sandbox, switches.NoUsageAfterDestroy || switches.NotFoundAfterDestroy)
	if no != nil {
		return no
	}
	u := measure(sb, switches)
	own(sb).lastUsage = &u
	return m.wrapped(x, object{
		"sandbox_id": sb.ID, "state": m.stateName(sb), "runtime_sec": u.seconds, "estimated_cost_cents": u.cents,
		"provisioned_vcpu_ms": u.seconds * 1000 * int64(sb.VCPUs), "provisioned_memory_mb_ms": nil, "creation_count": 1,
		"active_cpu_ms": nil, "network_ingress_bytes": nil, "network_egress_bytes": nil,
		"measurement_status": object{"active_cpu": "unavailable", "network": "unavailable", "provisioned_resources": "measured"},
		"timeout_sec":        cloud.WholeSeconds(sb.TTL), "timeout_remaining_ms": remainingMillis(sb),
	})
}

// pricing is the price list. Its nesting is a guess: no source shows it.
func (m *Server) pricing(x *exchange) *refusal {
	switches := m.switches.Get()
	list := object{"currency": "usd", "price_version": "stand-in", "plans": []object{{"id": "developer", "price_cents": 2000}}}
	if !switches.PricingPlansOnly {
		var sizes []object
		for _, size := range miosaSizes {
			price := decimal.New(int64(size.vcpus)*miosaVCPUHour+int64(size.memoryMB)*miosaGiBHour/1024, -9).String()
			if size.name == "small" {
				price = cmp.Or(switches.SmallUSDPerHour, price)
			}
			sizes = append(sizes, object{"id": size.name, "usd_per_hour": json.Number(price)})
		}
		list["sizes"] = sizes
	}
	return m.bare(x, http.StatusOK, list)
}
