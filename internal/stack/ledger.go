package stack

import (
	"context"
	"fmt"
	"path/filepath"

	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/ops"
	"github.com/sandmeter/sandmeter/internal/settler/finance/web"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
	"github.com/sandmeter/sandmeter/internal/stack/embedded/postgres"
	"github.com/sandmeter/sandmeter/internal/stack/embedded/reserve"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// EnvFile holds NATS_URL and DATABASE_URL, for a shell to source.
func (r *Running) EnvFile() string { return filepath.Join(r.Dir, "env") }

// Settler is the settings of the stack's settler, and of its verbs.
func (r *Running) Settler() settle.Config {
	return settle.Config{NATS: r.NATS(), DatabaseURL: r.DatabaseURL}
}

func (s *Stack) startPostgres(ctx context.Context) error {
	dir := filepath.Join(s.Dir, "postgres")
	// The server of a stack that has just been killed gives up its port along with its folder.
	earlier, err := reserve.Dir(dir)
	if err != nil {
		return err
	}
	_ = earlier.Close()
	port, err := s.port(s.cfg.Ports.Postgres, &s.identity.Ports.Postgres)
	if err != nil {
		return err
	}
	server, err := postgres.Start(ctx, postgres.Config{Dir: dir, Port: port, Download: true})
	if err != nil {
		return err
	}
	s.onClose(server.Close)
	if s.DatabaseURL, err = server.EnsureDatabase(ctx, "sandmeter"); err != nil {
		return err
	}
	return writePrivate(s.EnvFile(), fmt.Appendf(nil, "export NATS_URL='%s'\nexport DATABASE_URL='%s'\n", s.NATSURL, s.DatabaseURL))
}

// startSettler returns with the ledger up to date, with the charges of commands that ran without one too.
func (s *Stack) startSettler(ctx context.Context) error {
	conn, err := settle.Connect(ctx, s.Settler(), streams.RoleSettler, s.Log)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.CatchUp(ctx); err != nil {
		return err
	}
	s.serve("settler", func(ctx context.Context) error { return settle.Run(ctx, s.Settler(), s.Log) })
	return nil
}

func (s *Stack) startFinancePage(ctx context.Context) error {
	port, err := s.port(s.cfg.Ports.Web, &s.identity.Ports.Web)
	if err != nil {
		return err
	}
	l, err := ledger.Open(ctx, s.DatabaseURL)
	if err != nil {
		return err
	}
	s.onClose(func() error { l.Close(); return nil })
	ln, err := web.Listen(ctx, reserve.Addr(port), s.cfg.WebToken)
	if err != nil {
		return err
	}
	s.FinanceURL = "http://" + reserve.Addr(port) + "/"
	page := web.Handler(l, web.Config{Token: s.cfg.WebToken, Log: s.Log})
	s.serve("finance page", func(ctx context.Context) error { return ops.Serve(ctx, ln, page) })
	return nil
}
