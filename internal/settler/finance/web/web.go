// Package web is the finance page: one month of the ledger, from its totals down
// to its entries.
//
// Each page is rendered from one read-only snapshot, so its figures agree with
// each other. It runs no script and loads nothing from elsewhere. Its links are
// relative, so it can be mounted under any prefix that ends in a slash.
package web

import (
	"bytes"
	"cmp"
	"context"
	"embed"
	"errors"
	"fmt"
	"html/template"
	"log/slog"
	"mime"
	"net/http"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
)

const (
	pageTimeout     = time.Minute
	downloadTimeout = 30 * time.Minute
)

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
	s := &site{l, cmp.Or(cfg.Log, slog.Default()), template.Must(template.New("").Funcs(formats).ParseFS(files, "templates/*.html"))}
	mux := http.NewServeMux()
	mux.Handle("GET /{$}", page(s, "overview.html", loadOverview))
	mux.Handle("GET /users", page(s, "users.html", loadUsers))
	mux.Handle("GET /user", page(s, "user.html", loadUser))
	mux.Handle("GET /session", page(s, "session.html", loadSession))
	mux.Handle("GET /fallbacks", page(s, "fallbacks.html", loadFallbacks))
	mux.Handle("GET /variance", page(s, "variance.html", loadVariance))
	mux.HandleFunc("GET /report.csv", s.download)
	mux.Handle("GET /style.css", http.FileServerFS(files))
	mux.Handle("GET /icon.svg", http.FileServerFS(files))
	return guard(cfg.Token, mux)
}

// badRequest is a fault in a link. Unlike other errors, it is shown to the visitor.
type badRequest struct{ error }

// query is what a link asks for.
type query struct {
	Month   finance.Period
	User    string
	Session string
	// Page counts from 1.
	Page int
}

func parseQuery(r *http.Request) (query, error) {
	values := r.URL.Query()
	q := query{User: values.Get("user"), Session: values.Get("session")}
	var err error
	if q.Month, err = finance.ParsePeriod(values.Get("month"), "", "", time.Now()); err != nil {
		return q, badRequest{errors.New("month must be a month such as 2026-12")}
	}
	if q.Page, err = strconv.Atoi(cmp.Or(values.Get("page"), "1")); err != nil || q.Page < 1 || q.Page > 1e6 {
		return q, badRequest{errors.New("page must be 1 to 1000000")}
	}
	if text := q.User + " " + q.Session + " " + values.Get("by"); !utf8.ValidString(text) || strings.ContainsRune(text, 0) {
		return q, badRequest{errors.New("user, session and by must be UTF-8 text")}
	}
	return q, nil
}

func (q query) selection() ledger.Selection {
	selection := q.Month.Select(ledger.BasisBooked)
	selection.User = q.User
	return selection
}

// view is what a template is given.
type view[T any] struct {
	query
	// Path is the page's own relative address.
	Path     string
	Standing ledger.Standing
	Warnings []string
	Data     T
}

func page[T any](s *site, name string, load func(context.Context, *ledger.Books, query) (T, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), pageTimeout)
		defer cancel()
		q, err := parseQuery(r)
		v := view[T]{query: q, Path: "." + r.URL.Path}
		if err == nil {
			err = s.ledger.Read(ctx, func(books *ledger.Books) (err error) {
				v.Standing = books.Standing
				if v.Warnings, err = finance.Warnings(ctx, books, q.selection(), nil, time.Now()); err != nil {
					return err
				}
				v.Data, err = load(ctx, books, q)
				return err
			})
		}
		var body bytes.Buffer
		if err == nil {
			err = s.pages.ExecuteTemplate(&body, name, v)
		}
		if err != nil {
			s.fail(w, r, err)
			return
		}
		w.Header().Set("Content-Type", "text/html; charset=utf-8")
		_, _ = body.WriteTo(w) // The visitor may have left.
	}
}

func (s *site) fail(w http.ResponseWriter, r *http.Request, err error) {
	if _, ok := errors.AsType[badRequest](err); ok {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	if r.Context().Err() == nil {
		s.log.Error("could not serve the finance page", "path", r.URL.Path, "error", err)
	}
	http.Error(w, "The ledger could not be read. The server's log says why.", http.StatusServiceUnavailable)
}

func (s *site) download(w http.ResponseWriter, r *http.Request) {
	report, name, err := parseDownload(r)
	if err != nil {
		s.fail(w, r, err)
		return
	}
	ctx, cancel := context.WithTimeout(r.Context(), downloadTimeout)
	defer cancel()
	// A visitor who stops reading would otherwise hold a snapshot open for ever.
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(downloadTimeout))
	file := &attachment{w: w, name: name}
	err = s.ledger.Read(ctx, func(books *ledger.Books) error {
		_, err := report.Write(ctx, books, file)
		return err
	})
	if err != nil && file.begun {
		s.log.Warn("a download of the ledger was cut short", "error", err)
		// Only a broken connection keeps a browser from saving half a file as if it were whole.
		panic(http.ErrAbortHandler)
	}
	if err != nil {
		s.fail(w, r, err)
	}
}

func parseDownload(r *http.Request) (report finance.Report, name string, err error) {
	q, err := parseQuery(r)
	if err != nil {
		return report, "", err
	}
	report = finance.Report{Period: q.Month, Basis: ledger.BasisBooked, User: q.User, Format: finance.FormatFOCUS}
	name = "focus"
	if r.URL.Query().Get("format") != string(finance.FormatFOCUS) {
		by := cmp.Or(r.URL.Query().Get("by"), "user")
		if report.By, err = ledger.ParseGrouping(by); err != nil {
			return report, "", badRequest{err}
		}
		report.Format = finance.FormatCSV
		name, _, _ = strings.Cut("by-"+by, ":")
	}
	return report, fmt.Sprintf("sandmeter-%s-%s.csv", q.Month.Start.Format(finance.MonthLayout), name), nil
}

// attachment turns a response into a download at its first byte, so that a failure before then is still a page.
type attachment struct {
	w     http.ResponseWriter
	name  string
	begun bool
}

func (a *attachment) Write(p []byte) (int, error) {
	if !a.begun {
		a.begun = true
		a.w.Header().Set("Content-Type", "text/csv; charset=utf-8")
		a.w.Header().Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": a.name}))
	}
	return a.w.Write(p)
}
