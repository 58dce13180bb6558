package standin_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/e2b"
)

func TestE2BDescribesOnlyTheLatestRunAndEventsTheRest(t *testing.T) {
	t.Parallel()
	e, r := onE2B(t, standin.Options{})
	id := r.do(r.create, `{"templateID":"base","autoPause":true}`).at("sandboxID")
	path := " /sandboxes/" + id
	equal(t, r.do("POST"+path+"/connect", `{"timeout":1}`).status, 200)
	equal(t, r.do("POST"+path+"/timeout", `{"timeout":0}`).status, 204)
	eventually(t, "it pauses", func() bool { return r.do("GET"+path, "").at("state") == "paused" })
	first := r.truth(id).Runs[0]
	equal(t, r.do("GET"+path, "").at("endAt"), first.To.UTC().Truncate(time.Microsecond).Format(time.RFC3339Nano))
	equal(t, r.do("POST"+path+"/timeout", `{"timeout":9}`).status, 404)
	equal(t, r.do("POST"+path+"/pause", "").status, 409)
	equal(t, envd(e, id).do("GET /health", "").at("message"), "The sandbox was not found")

	equal(t, r.do("POST"+path+"/connect", `{"timeout":300}`).status, 201)
	equal(t, r.do("GET"+path, "").at("startedAt"), r.truth(id).Runs[1].From.UTC().Format(time.RFC3339Nano))
	e.Set(func(s *e2b.Switches) { s.DropEvents = true })
	equal(t, r.do("POST"+path+"/pause", "{}").status, 204)
	e.Set(func(s *e2b.Switches) { s.DropEvents = false })
	equal(t, []int{r.do("DELETE"+path, "").status, r.do("DELETE"+path, "").status, r.do("GET"+path, "").status}, []int{204, 404, 404})

	ends := r.do("GET /events/sandboxes?types=sandbox.lifecycle.paused&types=sandbox.lifecycle.killed", "")
	equal(t, []string{ends.at("#"), ends.at("0.eventData.execution.execution_time")}, []string{"1", fmt.Sprint(first.Duration().Milliseconds())})
	equal(t, r.do("GET /events/sandboxes/"+id+"?orderAsc=true&offset=1", "").at("0.type"), "sandbox.lifecycle.updated")
	e.Set(func(s *e2b.Switches) { s.EventDelay = time.Hour })
	equal(t, r.do("GET /events/sandboxes/"+id, "").body, "[]")
}

func TestE2BKillsAtTheDeadlineUnlessToldToPause(t *testing.T) {
	t.Parallel()
	_, r := onE2B(t, standin.Options{})
	id := r.do(r.create, r.createBody).at("sandboxID")
	r.do("POST /sandboxes/"+id+"/timeout", `{"timeout":0}`)
	eventually(t, "it is killed", func() bool { return r.truth(id).State == standin.StateDestroyed })
	equal(t, r.do("GET /events/sandboxes", "").at("0.eventData.kill_reason"), "timeout")
}

func TestE2BHidesAStartingSandboxAndGuardsItsKey(t *testing.T) {
	t.Parallel()
	_, r := onE2B(t, standin.Options{})
	r.set(func(s *standin.Switches) { s.BootDelay = time.Hour })
	answered := make(chan reply, 1)
	go func() { answered <- r.do(r.create, r.createBody, "Idempotency-Key", "k") }()
	eventually(t, "it is starting", func() bool { return len(r.Sandboxes()) == 1 })
	equal(t, r.do(r.list, "").body, "[]")
	equal(t, r.do(r.create, r.createBody, "Idempotency-Key", "k").at("error_code"), "idempotency_in_progress")
	equal(t, r.do(r.create, `{"templateID":"x"}`, "Idempotency-Key", "k").at("error_code"), "idempotency_request_mismatch")
	check(r.Kill(r.Sandboxes()[0].ID))
	failure := <-answered
	equal(t, failure.status, 500)
	equal(t, r.do(r.create, r.createBody, "Idempotency-Key", "k").body, failure.body)
}

func TestE2BListsByLatestStart(t *testing.T) {
	t.Parallel()
	_, r := onE2B(t, standin.Options{})
	r.set(func(s *standin.Switches) { s.PageSize = 1 })
	seed := func(owner string, paused bool) string {
		return must(r.Seed(standin.Seed{Metadata: map[string]string{"owner": owner, "x": "a b&c=d"}, Paused: paused}))
	}
	a, b, c, d := seed("u-1", true), seed("u-1", false), seed("u-2", false), seed("u-1", true)
	check(r.Wake(a))
	for query, want := range map[string][]string{
		"": {a, d, c, b}, "order=asc": {b, c, d, a}, "state=paused": {d},
		"state=running&metadata=owner%3Du-1%26x%3Da%252520b%252526c%25253Dd": {a, b},
	} {
		var got []string
		for token := ""; got == nil || token != ""; {
			page := r.do(r.list+"?"+query+"&nextToken="+token, "")
			got, token = append(got, page.at("0.sandboxID")), page.header.Get("X-Next-Token")
		}
		equal(t, got, want)
	}
	equal(t, r.do(r.list+"?metadata=a%3Db%3Dc", "").status, 400)
}

func TestE2BLiesAndFails(t *testing.T) {
	t.Parallel()
	e, r := onE2B(t, standin.Options{})
	id := r.seed()
	e.Set(func(s *e2b.Switches) { s.FalseNotFound, s.FalsePaused, s.Blocked = 1, 1, true })
	get := func() reply { return r.do("GET /sandboxes/"+id, "") }
	equal(t, []string{get().at("code"), get().at("state"), get().at("state")}, []string{"404", "paused", "running"})
	equal(t, r.do(r.create, r.createBody).status, 403)
	equal(t, envd(e, id).do("POST /process.Process/List", "{}", "X-Access-Token", "other").status, 401)
	check(e.Break(id))
	contains(t, envd(e, id).do("GET /health", "").body, "port is not open")
}
