package client_test

import (
	"bytes"
	"errors"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

func TestUnderShippedPermissions(t *testing.T) {
	t.Parallel()
	server := testenv.NATS(t, testenv.ConfigFile("../deploy/nats.conf"))
	as := func(user string) string {
		return strings.Replace(server.URL(), "//", "//"+user+":"+password(user)+"@", 1)
	}
	r := rig.New(t, rig.Options{NATSURL: as("consumer")})
	services := []*rig.Service{r.Consumer(), r.Settler("NATS_URL=" + as("settler"))}
	nc := server.Conn(t, nats.UserInfo("agent", password("agent")), strict(t))
	s := acquire(t, client.New(nc), client.SessionOptions{Labels: client.Labels{"org": "acme"}})

	cmd := client.Command{ID: client.NewID(), Line: `printf '\377'`}
	for range 2 { // live, and then from the streams
		var out bytes.Buffer
		_, err := s.Exec(within(t), cmd, client.Output{Stdout: &out})
		check(t, err)
		equal(t, "stdout", out.String(), "\xff")
	}
	useTerminal(t, s)
	roundTrip(t, s, "f", piece+1)

	dead, err := nc.SubscribeSync(events.DeadPrefix + ">")
	check(t, err)
	_, err = nc.RequestWithContext(within(t), events.CommandSubject("reboot"), []byte(`{"id":"odd","user_id":"`+s.UserID()+`"}`))
	check(t, err)
	_, err = s.Resume(within(t), "odd", client.Output{})
	wantErr(t, err, client.ErrInvalidCommand)
	letter, err := dead.NextMsgWithContext(within(t))
	check(t, errors.Join(err, dead.Unsubscribe()))
	equal(t, "the dead letter's subject", letter.Subject, "sandbox.dead.reboot")
	_, err = s.Exec(within(t), client.Command{ID: cmd.ID, Line: "true"}, client.Output{})
	wantErr(t, err, client.ErrIDInUse)

	cost, err := s.Release(within(t))
	check(t, err)
	testenv.Eventually(t, "the ledger to hold the session's cost", func() bool {
		var booked client.Micros
		check(t, r.DB().QueryRow(within(t), `select coalesce(sum(amount_micros), 0) from ledger.entries
			where session_id = $1 and labels->>'org' = 'acme'`, s.ID()).Scan(&booked))
		return booked > 0 && booked == cost.TotalMicros
	})
	for _, service := range services {
		if log := service.Output(); strings.Contains(strings.ToLower(log), "permissions violation") {
			t.Errorf("a service was refused something:\n%s", log)
		}
	}
}
