package web

import (
	"cmp"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
)

// query is what a link asks for.
type query struct {
	Month finance.Period
	// Statement asks for the month's statement, in place of what was booked in it.
	Statement bool
	// Label is the key that tells customers apart. Customer, if set, is the only one shown.
	Label    string
	Customer *customer
	User     string
	Session  string
	Search   string
	// Page counts from 1.
	Page int
}

// customer is one value of a label. Name is nil for the entries that lack the label.
type customer struct{ Name *string }

func parseQuery(r *http.Request) (query, error) {
	values := r.URL.Query()
	for name := range values {
		if text := values.Get(name); !utf8.ValidString(text) || strings.ContainsRune(text, 0) {
			return query{}, badRequest("The link holds something that is not text.")
		}
	}
	q := query{
		Month: finance.MonthOf(time.Now()), Statement: values.Has("statement"), Label: values.Get("label"),
		User: values.Get("user"), Session: values.Get("session"), Search: values.Get("q"),
	}
	switch {
	case values.Has("value"):
		q.Customer = &customer{Name: new(values.Get("value"))}
	case values.Has("none"):
		q.Customer = &customer{}
	}
	var err error
	if month := values.Get("month"); month != "" {
		if q.Month, err = finance.ParseMonth("The month", month); err != nil {
			return q, badRequest(err.Error() + ".")
		}
	}
	if q.Page, err = strconv.Atoi(cmp.Or(values.Get("page"), "1")); err != nil || q.Page < 1 || q.Page > 1e6 {
		return q, badRequest("The page must be 1 to 1000000.")
	}
	return q, nil
}

// report asks the ledger for what the query shows.
func (q query) report() finance.Report {
	r := finance.Report{Period: q.Month, Basis: ledger.BasisBooked, Statement: q.Statement, User: q.User}
	if q.Customer != nil {
		r.Labels = map[string]*string{q.Label: q.Customer.Name}
	}
	return r
}

func (q query) selection() ledger.Selection { return q.report().Selection() }

// Values is the query as the parameters of a link, less its page.
func (q query) Values() url.Values {
	values := url.Values{"month": {q.Month.Start.Format(finance.MonthLayout)}}
	for name, value := range map[string]string{"label": q.Label, "user": q.User, "session": q.Session, "q": q.Search} {
		if value != "" {
			values.Set(name, value)
		}
	}
	if q.Statement {
		values.Set("statement", "1")
	}
	if q.Customer != nil && q.Customer.Name != nil {
		values.Set("value", *q.Customer.Name)
	} else if q.Customer != nil {
		values.Set("none", "1")
	}
	return values
}

// Link is the relative address of a page with this query. Further parameters come as name, value, name, value.
func (q query) Link(path string, parameters ...string) string {
	values := q.Values()
	for i := 0; i+1 < len(parameters); i += 2 {
		if values.Del(parameters[i]); parameters[i+1] != "" {
			values.Set(parameters[i], parameters[i+1])
		}
	}
	return path + "?" + values.Encode()
}

// Booked is the query for all that was booked in the month.
func (q query) Booked() query { return query{Month: q.Month, Page: 1} }

// Everyone is the query for the same month or statement, with no filter.
func (q query) Everyone() query {
	return query{Month: q.Month, Statement: q.Statement, Label: q.Label, Page: 1}
}

// StatementOf is the query for the statement of the month that holds t.
func (q query) StatementOf(t time.Time) query {
	return query{Month: finance.MonthOf(t), Statement: true, Label: q.Label, Page: 1}
}

// For is the query narrowed to one value of its label.
func (q query) For(name *string) query {
	q.Customer = &customer{Name: name}
	return q
}

// MonthsOn is the same query of another month.
func (q query) MonthsOn(months int) query {
	q.Month = finance.MonthOf(q.Month.Start.AddDate(0, months, 0))
	return q
}

// PageLink is this list, some pages on.
func (v view[T]) PageLink(pages int) string {
	return v.Link(v.Path, "page", strconv.Itoa(v.Page+pages))
}
