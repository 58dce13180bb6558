package web

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"mime"
	"net/http"
	"path"
	"regexp"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
)

const downloadTimeout = 30 * time.Minute

var contentTypes = map[string]string{
	".csv":  "text/csv; charset=utf-8",
	".xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
}

func (s *site) download(w http.ResponseWriter, r *http.Request) {
	q, err := parseQuery(r)
	var report finance.Report
	if err == nil {
		report, err = parseDownload(r, q)
	}
	if err != nil {
		s.fail(w, r, err)
		return
	}
	ctx, cancel := context.WithTimeout(r.Context(), downloadTimeout)
	defer cancel()
	// A visitor who stops reading would otherwise hold a snapshot open for ever.
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(downloadTimeout))
	file := &attachment{w: w}
	err = s.ledger.Read(ctx, func(snapshot *ledger.Snapshot) error {
		closed, _, err := finance.FindStatement(ctx, snapshot, q.Month)
		if err != nil {
			return err
		}
		// Only a workbook has a place for warnings.
		if report.Format == finance.FormatXLSX {
			if report.Warnings, err = finance.Warnings(ctx, snapshot, q.selection(), nil, time.Now()); err != nil {
				return err
			}
		}
		file.name = fileName(r, q, closed != nil)
		_, err = report.Write(ctx, snapshot, file)
		return err
	})
	switch {
	case err != nil && file.begun:
		s.log.Warn("a download of the ledger was cut short", "error", err)
		// Only a broken connection keeps a browser from saving half a file as if it were whole.
		panic(http.ErrAbortHandler)
	case errors.Is(err, finance.ErrInOpening):
		s.fail(w, r, badRequest("This month came before the first close, and has no statement."))
	case err != nil:
		s.fail(w, r, err)
	}
}

func isFOCUS(r *http.Request) bool {
	return path.Ext(r.URL.Path) == ".csv" && r.URL.Query().Get("format") == string(finance.FormatFOCUS)
}

func grouping(r *http.Request) string { return cmp.Or(r.URL.Query().Get("by"), "user") }

func parseDownload(r *http.Request, q query) (report finance.Report, err error) {
	report = q.report()
	if isFOCUS(r) {
		report.Format = finance.FormatFOCUS
		return report, nil
	}
	report.Format, report.Cents = finance.Format(path.Ext(r.URL.Path)[1:]), q.Statement
	if report.By, err = ledger.ParseGrouping(grouping(r)); err != nil {
		return report, badRequest(err.Error() + ".")
	}
	return report, nil
}

// fileName differs between any two downloads that may differ.
func fileName(r *http.Request, q query, closed bool) string {
	parts := []string{"sandmeter", q.Month.Start.Format(finance.MonthLayout)}
	if q.Statement && closed {
		parts = append(parts, "statement")
	} else if q.Statement {
		parts = append(parts, "draft")
	}
	if q.Customer != nil && q.Customer.Name != nil {
		parts = append(parts, slug(q.Label), slug(*q.Customer.Name))
	} else if q.Customer != nil {
		parts = append(parts, "no", slug(q.Label))
	}
	if q.User != "" {
		parts = append(parts, "user", slug(q.User))
	}
	if isFOCUS(r) {
		parts = append(parts, "focus")
	} else {
		parts = append(parts, "by", slug(strings.NewReplacer(":", "-", ",", "-").Replace(grouping(r))))
	}
	return strings.Join(parts, "-") + path.Ext(r.URL.Path)
}

var unsafeInName = regexp.MustCompile(`[^a-z0-9_-]+`)

// slug makes a name fit for any file system. If that loses something, a hash tells it from others.
func slug(name string) string {
	plain := strings.Trim(unsafeInName.ReplaceAllString(strings.ToLower(name), "-"), "-")
	if plain = plain[:min(len(plain), 40)]; plain == name {
		return name
	}
	return fmt.Sprintf("%s-%.3x", plain, sha256.Sum256([]byte(name)))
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
		a.w.Header().Set("Content-Type", contentTypes[path.Ext(a.name)])
		a.w.Header().Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": a.name}))
	}
	return a.w.Write(p)
}
