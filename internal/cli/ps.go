package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/internal/clock"
	"github.com/sandmeter/sandmeter/internal/consumer/commands"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/streams"
)

type psVerb struct {
	User string `group:"Options" short:"u" env:"SANDMETER_USER" placeholder:"ID" help:"Show only this user. Without it, all are shown, which takes the consumer's credentials."`

	stackFlags
}

// listings is what each user has.
type listings map[string]*client.Listing

func (v psVerb) Run(ctx context.Context) error {
	found := listings{}
	err := errForbidden
	if v.User != "" {
		err = v.query(ctx, streams.RoleAgent, func(ctx context.Context, d *deployment) (err error) {
			found[v.User], err = d.client.List(ctx, v.User)
			return err
		})
	}
	// The consumer's credentials cannot send commands, but can read what the consumers store.
	if errors.Is(err, errForbidden) {
		err = v.query(ctx, streams.RoleConsumer, func(ctx context.Context, d *deployment) (err error) {
			found, err = v.readStore(ctx, d)
			return err
		})
	}
	switch {
	case errors.Is(err, errForbidden):
		return errors.New("this NATS user may not see everybody's work; give -u USER with an agent's credentials, or use the consumer's")
	case errors.Is(err, jetstream.ErrStreamNotFound):
		return errors.New("no consumer has ever used this NATS; check NATS_URL, or start the consumer")
	case err != nil:
		return err
	}
	return found.print(os.Stdout)
}

func (v psVerb) readStore(ctx context.Context, d *deployment) (listings, error) {
	rates, ratesErr := v.Consumer.Rates()
	js, jsErr := jetstream.New(d.nc)
	if err := errors.Join(ratesErr, jsErr); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, startWithin)
	defer cancel()
	if _, err := js.Stream(ctx, streams.BucketStream(streams.BucketUsers)); err != nil {
		return nil, err
	}
	now := clock.New(time.Now)
	_ = now.Sync(ctx, streams.ServerTime(js)) // this machine's time will do for a glance
	stored := store.New(js, &state.Policy{Rates: rates}, func() state.Time { return meter.At(now.Now()) })
	records, err := stored.Records.Active(ctx, func(err error) { note("%v", err) })
	if err != nil {
		return nil, err
	}
	found := listings{}
	for _, record := range records {
		if v.User != "" && record.UserID != v.User {
			continue
		}
		if found[record.UserID], err = stored.Listing(ctx, record); err != nil {
			return nil, err
		}
		if err := commands.ListRunning(ctx, js, record.UserID, found[record.UserID]); err != nil {
			return nil, err
		}
	}
	return found, nil
}

// print gives a table each of sandboxes, sessions and commands.
func (l listings) print(w io.Writer) error {
	sandboxes := [][]string{{"USER", "SANDBOX", "WORKSPACE", "STATE", "TEMPLATE"}}
	sessions := [][]string{{"USER", "SESSION", "WORKSPACE", "COST", "LABELS"}}
	running := [][]string{{"USER", "COMMAND", "OP", "SESSION", "STARTED (UTC)"}}
	for _, user := range slices.Sorted(maps.Keys(l)) {
		if l[user].CommandsTruncated {
			note("%s has more commands than are shown", user)
		}
		for _, s := range l[user].Sandboxes {
			sandboxes = append(sandboxes, []string{user, s.Provider + ":" + s.ID, s.Workspace, s.State, s.Template})
		}
		for _, s := range l[user].Sessions {
			sessions = append(sessions, []string{user, s.SessionID, s.Workspace, finance.Dollars(s.Cost.TotalMicros), joinLabels(s.Labels)})
		}
		for _, c := range l[user].Commands {
			running = append(running, []string{user, c.ID, string(c.Op), c.SessionID, c.StartedAt.UTC().Format(time.DateTime)})
		}
	}
	tables := slices.DeleteFunc([][][]string{sandboxes, sessions, running}, func(rows [][]string) bool { return len(rows) == 1 })
	if len(tables) == 0 {
		tables = [][][]string{{{"Nothing is running."}}}
	}
	out := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for i, rows := range tables {
		if i > 0 {
			fmt.Fprintln(out)
		}
		for _, row := range rows {
			fmt.Fprintln(out, strings.Join(row, "\t"))
		}
	}
	return out.Flush()
}

func joinLabels(labels map[string]string) string {
	var pairs []string
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		pairs = append(pairs, key+"="+labels[key])
	}
	return strings.Join(pairs, " ")
}
