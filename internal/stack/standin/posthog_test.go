package standin_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/posthog/posthog-go"

	posthogstandin "github.com/sandmeter/sandmeter/internal/stack/standin/posthog"
)

func postHog(t *testing.T) *posthogstandin.Server {
	t.Parallel()
	p := must(posthogstandin.New())
	closeLater(t, p)
	return p
}

func sdk(t *testing.T, p *posthogstandin.Server, secret string) posthog.Client {
	client := must(posthog.NewWithConfig(p.Key(), posthog.Config{
		Endpoint: p.URL(), SecretKey: secret, Transport: web.Transport, FeatureFlagRequestTimeout: patience,
	}))
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func flagFor(client posthog.Client, key, person string) any {
	return must(client.GetFeatureFlag(posthog.FeatureFlagPayload{
		Key: key, DistinctId: person, PersonProperties: posthog.Properties{"plan": "pro"},
	}))
}

func TestPostHogFlagsAreTheSameRemotelyAndLocally(t *testing.T) {
	p := postHog(t)
	p.SetFlag("on", true)
	p.SetFlag("off", false)
	p.SetVariant("variant", "blue")
	p.SetPercentage("half", 50)
	p.SetFlagFunc("func", func(id string, person posthogstandin.Properties) posthogstandin.FlagValue {
		return posthogstandin.FlagValue{Variant: fmt.Sprint(id, ":", person["plan"])}
	})
	remote, local := sdk(t, p, ""), sdk(t, p, p.SecretKey())
	for key, want := range map[string]any{"on": true, "off": false, "variant": "blue", "func": "u1:pro"} {
		equal(t, []any{flagFor(remote, key, "u1"), flagFor(local, key, "u1")}, []any{want, want})
	}
	equal(t, []int{len(p.FlagCalls()), p.DefinitionCalls()}, []int{5, 1})
	arms := map[any]bool{}
	for i := range 30 {
		value := flagFor(remote, "half", fmt.Sprint(i))
		equal(t, flagFor(local, "half", fmt.Sprint(i)), value)
		arms[value] = true
	}
	equal(t, len(arms), 2)
}

func TestPostHogKeepsCapturedEvents(t *testing.T) {
	p := postHog(t)
	client := sdk(t, p, "")
	check(client.Enqueue(posthog.Capture{DistinctId: "u1", Event: "seen", Properties: posthog.Properties{"n": 2}}))
	check(client.Enqueue(posthog.Capture{DistinctId: "u2", Event: "other"}))
	check(client.Close())
	events := p.Events("seen")
	equal(t, []any{len(events), events[0].DistinctID, events[0].Properties["n"]}, []any{1, "u1", 2.0})
}

func TestPostHogRefusesFailsAndHangs(t *testing.T) {
	p := postHog(t)
	c, body := caller{base: p.URL()}, asJSON(object{"api_key": p.Key(), "distinct_id": "u1"})
	equal(t, c.do("POST /flags/?v=2", `{"api_key":"other"}`).status, 401)
	equal(t, c.do("GET /flags/definitions?token="+p.Key(), "").status, 401)
	p.Set(func(s *posthogstandin.Switches) { s.Status, s.FlagsOnly = 503, true })
	equal(t, []int{c.do("POST /flags/?v=2", body).status, c.do("POST /batch/", body).status}, []int{503, 200})

	p.Set(func(s *posthogstandin.Switches) { s.Hang = true })
	ctx, leave := context.WithCancel(t.Context())
	failed := make(chan error)
	go func() {
		_, err := c.try(ctx, "POST /flags/?v=2", body)
		failed <- err
	}()
	eventually(t, "the call arrives", func() bool { return len(p.FlagCalls()) == 2 })
	leave()
	contains(t, fmt.Sprint(<-failed), "canceled")
}
