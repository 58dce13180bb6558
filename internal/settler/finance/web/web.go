// Package web is the finance page: one month of the ledger or its statement,
// from the totals down to the entries.
//
// Each page is rendered from one read-only snapshot, so its figures agree with
// each other. It runs no script and loads nothing from elsewhere. Its links are
// relative, and only the last part of a path chooses the page, so it works under
// any prefix that ends in a slash, whether or not a proxy takes that off.
package web

import (
	"bytes"
	"cmp"
	"context"
	"embed"
	"errors"
	"html/template"
	"log/slog"
	"net/http"
	"path"
	"time"

	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
)

const pageTimeout = time.Minute

//go:embed templates style.css icon.svg
var files embed.FS

// Config is how the page is served.
type Config struct {
	// Token, if set, is needed as a password or a bearer token. Without one, only loopback is answered.
	Token string
	// Log gets the cause of each failed request. The default is [slog.Default].
	Log *slog.Logger
}

type site struct {
	ledger *ledger.Ledger
	log    *slog.Logger
	pages  *template.Template
}

// Handler serves the finance page from a ledger. A read-only role is enough.
// A slow download holds a connection, so l should not be one that a settler uses.
func Handler(l *ledger.Ledger, cfg Config) http.Handler {
	s := &site{ledger: l, log: cmp.Or(cfg.Log, slog.Default()), pages: template.Must(template.New("").Funcs(formats).ParseFS(files, "templates/*.html"))}
	routes := map[string]http.HandlerFunc{
		"":            page(s, "overview.html", loadOverview),
		"customers":   page(s, "customers.html", loadCustomers),
		"users":       page(s, "users.html", loadUsers),
		"user":        page(s, "user.html", loadUser),
		"session":     page(s, "session.html", loadSession),
		"adjustments": page(s, "adjustments.html", loadAdjustments),
		"statements":  page(s, "statements.html", loadStatements),
		"fallbacks":   page(s, "fallbacks.html", loadFallbacks),
		"variance":    page(s, "variance.html", loadVariance),
		"search":      page(s, "search.html", loadSearch),
		"report.csv":  s.download,
		"report.xlsx": s.download,
		"style.css":   serveFile,
		"icon.svg":    serveFile,
	}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /", func(w http.ResponseWriter, r *http.Request) {
		if serve := routes[pageName(r)]; serve != nil {
			serve(w, r)
			return
		}
		s.fail(w, r, refusal{status: http.StatusNotFound, text: "There is no such page."})
	})
	return guard(cfg.Token, mux)
}

func pageName(r *http.Request) string {
	_, name := path.Split(r.URL.Path)
	return name
}

func serveFile(w http.ResponseWriter, r *http.Request) { http.ServeFileFS(w, r, files, pageName(r)) }

// refusal is a fault in a link. Unlike other errors, it is shown to the visitor.
type refusal struct {
	status int
	text   string
	// instead, if set, is a search whose results are shown in place of the page.
	instead string
}

func (r refusal) Error() string { return r.text }

func badRequest(text string) error { return refusal{status: http.StatusBadRequest, text: text} }

// view is what a template is given.
type view[T any] struct {
	query
	// Path is the page's own relative address.
	Path     string
	State    ledger.State
	Warnings []string
	// Closed is the month's statement, or nil. InOpening means that the month came before the first close, and has none.
	Closed    *ledger.Statement
	InOpening bool
	Data      T
}

type loader[T any] func(context.Context, *ledger.Snapshot, query) (T, error)

func page[T any](s *site, name string, load loader[T]) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		q, err := parseQuery(r)
		if err == nil {
			err = render(s, w, r, http.StatusOK, name, q, load)
		}
		if refused, ok := errors.AsType[refusal](err); ok && refused.instead != "" {
			err = render(s, w, r, refused.status, "search.html", query{Month: q.Month, Search: refused.instead, Page: 1}, loadSearch)
		}
		if err != nil {
			s.fail(w, r, err)
		}
	}
}

func render[T any](s *site, w http.ResponseWriter, r *http.Request, status int, name string, q query, load loader[T]) error {
	ctx, cancel := context.WithTimeout(r.Context(), pageTimeout)
	defer cancel()
	v := view[T]{query: q, Path: "./" + pageName(r)}
	err := s.ledger.Read(ctx, func(snapshot *ledger.Snapshot) (err error) {
		v.State = snapshot.State
		if v.Closed, v.InOpening, err = finance.FindStatement(ctx, snapshot, q.Month); err != nil {
			return err
		}
		if v.Warnings, err = finance.Warnings(ctx, snapshot, q.selection(), nil, time.Now()); err != nil {
			return err
		}
		v.Data, err = load(ctx, snapshot, q)
		return err
	})
	if err != nil {
		return err
	}
	return s.write(w, status, name, v)
}

func (s *site) write(w http.ResponseWriter, status int, name string, data any) error {
	var body bytes.Buffer
	if err := s.pages.ExecuteTemplate(&body, name, data); err != nil {
		return err
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(status)
	_, _ = body.WriteTo(w) // The visitor may have left.
	return nil
}

// fail shows a page that says what went wrong, and leads back to the current month.
func (s *site) fail(w http.ResponseWriter, r *http.Request, err error) {
	refused, shown := errors.AsType[refusal](err)
	if !shown {
		refused = refusal{status: http.StatusServiceUnavailable, text: "The ledger could not be read. The server's log says why."}
		if r.Context().Err() == nil {
			s.log.Error("could not serve the finance page", "path", r.URL.Path, "error", err)
		}
	}
	v := view[string]{query: query{Month: finance.MonthOf(time.Now())}, Path: "./", Data: refused.text}
	if err := s.write(w, refused.status, "error.html", v); err != nil {
		http.Error(w, refused.text, refused.status)
	}
}
