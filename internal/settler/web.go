package settler

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"

	"github.com/alecthomas/kong"

	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/ops"
	"github.com/sandmeter/sandmeter/internal/settler/finance/web"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
)

// defaultWebAddr is not the settler's own port, so that both can run on one machine.
const defaultWebAddr = "127.0.0.1:9466"

type webVerb struct {
	Token string `name:"web-token" env:"WEB_TOKEN" placeholder:"TOKEN" help:"Password of the page. Without one, it is served only on loopback."`
}

func (v webVerb) Run(ctx context.Context, parsed *kong.Context, cfg settle.Config, log *slog.Logger) error {
	l, err := ledger.Open(ctx, cfg.DatabaseURL)
	if err != nil {
		return err
	}
	defer l.Close()
	addr := defaultWebAddr
	if given(parsed, "http-addr", "HTTP_ADDR") {
		addr = cfg.HTTPAddr
	}
	ln, err := web.Listen(ctx, addr, v.Token)
	if err != nil {
		return err
	}
	ready := func(ctx context.Context) error {
		if err := l.Read(ctx, func(*ledger.Snapshot) error { return nil }); err != nil {
			// The probes need no token, so they do not name the database or its user.
			log.Warn("the finance page cannot read the ledger", "error", err)
			return errors.New("the ledger cannot be read; the log says why")
		}
		return nil
	}
	probes := ops.Handler(ops.NewRegistry(), ready)
	mux := http.NewServeMux()
	mux.Handle("/", web.Handler(l, web.Config{Token: v.Token, Log: log}))
	mux.Handle("/healthz", probes)
	mux.Handle("/readyz", probes)
	fmt.Printf("The finance page is at http://%s/\n", ln.Addr())
	return ops.Serve(ctx, ln, mux)
}
