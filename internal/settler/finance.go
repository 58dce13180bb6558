package settler

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/alecthomas/kong"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// financeVerbs are the verbs that finance uses. None writes to Postgres.
type financeVerbs struct {
	Report  reportVerb  `cmd:"" help:"Total a period's charges, as a table or an export."`
	Adjust  adjustVerb  `cmd:"" help:"Post a credit or a charge, or a spreadsheet of them. The same ID again posts nothing."`
	Reprice repriceVerb `cmd:"" help:"Show, or post as adjustments, what other rates change."`
	Accept  acceptVerb  `cmd:"" help:"Record that a warning has been dealt with, so that it no longer blocks a close."`
	Close   closeVerb   `cmd:"" help:"Show a month's statement, or close the month."`
	Web     webVerb     `cmd:"" help:"Serve the finance page, on HTTP_ADDR or else 127.0.0.1:9466."`
}

// connections are those of one verb.
type connections struct {
	ledger *ledger.Ledger
	// js and stream are nil for a verb that goes on without NATS.
	js     jetstream.JetStream
	stream *finance.Stream
}

// openToPost needs both Postgres and NATS.
func openToPost(ctx context.Context, cfg settle.Config, log *slog.Logger) (*connections, error) {
	l, err := ledger.Open(ctx, cfg.DatabaseURL)
	if err != nil {
		return nil, err
	}
	d := &connections{ledger: l}
	if err = d.dial(cfg.NATS, log); err == nil {
		err = streams.Ensure(ctx, d.js, cfg.NATS.Replicas, streams.Usage())
	}
	if err == nil {
		d.stream, err = finance.OpenStream(ctx, d.js)
	}
	if err != nil {
		d.close()
		return nil, fmt.Errorf("%w; adjustments are posted to NATS, so check NATS_URL", err)
	}
	return d, nil
}

// openFor opens what a verb needs to post if apply is set, and otherwise to show what it would post.
func openFor(ctx context.Context, apply bool, parsed *kong.Context, cfg settle.Config, log *slog.Logger) (*connections, error) {
	if apply {
		return openToPost(ctx, cfg, log)
	}
	return openToRead(ctx, parsed, cfg, log)
}

// openToRead needs only Postgres. If NATS is configured, it is asked how far behind the ledger is.
func openToRead(ctx context.Context, parsed *kong.Context, cfg settle.Config, log *slog.Logger) (*connections, error) {
	l, err := ledger.Open(ctx, cfg.DatabaseURL)
	if err != nil {
		return nil, err
	}
	d := &connections{ledger: l}
	if given(parsed, "nats-url", "NATS_URL") {
		if err = d.dial(cfg.NATS, log); err == nil {
			d.stream, err = finance.OpenStream(ctx, d.js)
		}
		if err != nil {
			noteUnchecked(err)
		}
	}
	return d, nil
}

func noteUnchecked(err error) {
	fmt.Fprintf(os.Stderr, "note: The ledger was not compared with the usage stream: %v\n", err)
}

func (d *connections) dial(cfg streams.Config, log *slog.Logger) error {
	nc, err := streams.Connect(cfg, streams.RoleFinance, log)
	if err != nil {
		return err
	}
	if d.js, err = jetstream.New(nc, jetstream.WithPublishAsyncTimeout(time.Minute)); err != nil {
		nc.Close()
	}
	return err
}

func (d *connections) close() {
	if d.js != nil {
		d.js.Conn().Close()
	}
	d.ledger.Close()
}

// warnings is why the selected entries may not be the whole story.
func (d *connections) warnings(ctx context.Context, snapshot *ledger.Snapshot, s ledger.Selection) ([]string, error) {
	return finance.Warnings(ctx, snapshot, s, d.backlog(ctx, snapshot), time.Now())
}

// backlog is nil if NATS cannot be asked.
func (d *connections) backlog(ctx context.Context, snapshot *ledger.Snapshot) *finance.Backlog {
	if d.stream == nil {
		return nil
	}
	found, err := d.stream.Backlog(ctx, snapshot.State)
	if err != nil {
		noteUnchecked(err)
		return nil
	}
	return &found
}

// awaitLedger lets the next command see what this one has posted, or says that it may not.
func (d *connections) awaitLedger(ctx context.Context) {
	if caughtUp, _ := d.stream.Await(ctx, d.ledger); !caughtUp { // What was posted stands, whatever failed since.
		remark("note", []string{"The ledger has yet to show this. If that lasts, check that the settler is running."})
	}
}

// remark writes to standard error, so that an export holds nothing but its rows.
func remark(label string, lines []string) {
	for _, line := range lines {
		fmt.Fprintf(os.Stderr, "%s: %s\n", label, line)
	}
}
