package web

import (
	"context"
	"net/http"
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
)

const (
	// overviewRows is how much of each list the overview shows.
	overviewRows = 6
	pageRows     = 100
)

// list is one page of rows, with the query that their links start from.
type list[T any] struct {
	query
	Rows []T
	More bool
}

// loadList asks for one row more than it shows, to learn whether there is another page.
func loadList[T any](ctx context.Context, q query, size int, load func(context.Context, ledger.Selection, ledger.Window) ([]T, error)) (list[T], error) {
	rows, err := load(ctx, q.selection(), ledger.Window{Offset: (q.Page - 1) * size, Limit: size + 1})
	return list[T]{query: q, Rows: rows[:min(len(rows), size)], More: len(rows) > size}, err
}

// spending is a month's figures, for everyone or for one customer or user.
type spending struct {
	query
	ledger.Spend
	// Before is the amount of the month before. A statement has neither that nor a chart, since its entries can be of any month.
	Before events.Micros
	Chart  chart
	Empty  bool

	// lastMonth is Before by user.
	lastMonth []ledger.GroupAmount
}

func loadSpending(ctx context.Context, snapshot *ledger.Snapshot, q query) (spending, error) {
	days, err := snapshot.DailySpend(ctx, q.selection())
	s := spending{query: q, Empty: len(days) == 0}
	for _, day := range days {
		s.Spend = s.Plus(day.Spend)
	}
	if err != nil || q.Statement {
		return s, err
	}
	s.Chart = newChart(q.Month, days)
	s.lastMonth, err = loadLastMonth(ctx, snapshot, q, ledger.ByUser())
	for _, user := range s.lastMonth {
		s.Before += user.Amount
	}
	return s, err
}

type overview struct {
	Spending    spending
	Customers   customers
	Users       list[group]
	Adjustments list[ledger.Entry]
	Fallbacks   list[ledger.SessionSpend]
	Variance    list[ledger.SandboxVariance]
}

func loadOverview(ctx context.Context, snapshot *ledger.Snapshot, asked query) (o overview, err error) {
	q := asked.Booked()
	q.Label = asked.Label
	if o.Spending, err = loadSpending(ctx, snapshot, q); err != nil {
		return o, err
	}
	if o.Customers, err = loadTopCustomers(ctx, snapshot, q, overviewRows); err != nil {
		return o, err
	}
	if o.Users, err = loadGroupsBeside(ctx, snapshot, q, ledger.ByUser(), overviewRows, o.Spending.lastMonth); err != nil {
		return o, err
	}
	if o.Adjustments, err = loadList(ctx, q, overviewRows, snapshot.Adjustments); err != nil {
		return o, err
	}
	if o.Fallbacks, err = loadList(ctx, q, overviewRows, snapshot.SessionsOnSeveralProviders); err != nil {
		return o, err
	}
	o.Variance, err = loadList(ctx, q, overviewRows, snapshot.Variances)
	return o, err
}

func loadAdjustments(ctx context.Context, snapshot *ledger.Snapshot, q query) (list[ledger.Entry], error) {
	return loadList(ctx, q, pageRows, snapshot.Adjustments)
}

func loadFallbacks(ctx context.Context, snapshot *ledger.Snapshot, q query) (list[ledger.SessionSpend], error) {
	return loadList(ctx, q, pageRows, snapshot.SessionsOnSeveralProviders)
}

func loadVariance(ctx context.Context, snapshot *ledger.Snapshot, q query) (list[ledger.SandboxVariance], error) {
	return loadList(ctx, q, pageRows, snapshot.Variances)
}

// statements is the months that are open and then those that are closed, each with the latest first.
type statements struct {
	Open   []time.Time
	Closed []ledger.Statement
}

func loadStatements(ctx context.Context, snapshot *ledger.Snapshot, _ query) (s statements, err error) {
	if s.Closed, err = snapshot.Statements(ctx); err != nil {
		return s, err
	}
	slices.Reverse(s.Closed)
	current := finance.MonthOf(time.Now()).Start
	first := current.AddDate(0, -1, 0)
	if len(s.Closed) > 0 {
		first = s.Closed[0].Month.AddDate(0, 1, 0)
	}
	for month := current; !month.Before(first); month = month.AddDate(0, -1, 0) {
		s.Open = append(s.Open, month)
	}
	return s, nil
}

// checkUser turns the page of a user whom the ledger does not know into a search for them.
func checkUser(ctx context.Context, snapshot *ledger.Snapshot, q query) error {
	if q.User == "" {
		return badRequest("This page needs a user; choose one from the month's page.")
	}
	known, err := snapshot.HasUser(ctx, q.User)
	if err == nil && !known {
		return refusal{status: http.StatusNotFound, text: "There is no such user.", instead: q.User}
	}
	return err
}

type user struct {
	Spending spending
	list[ledger.SessionSpend]
}

func loadUser(ctx context.Context, snapshot *ledger.Snapshot, q query) (u user, err error) {
	if err := checkUser(ctx, snapshot, q); err != nil {
		return u, err
	}
	if u.Spending, err = loadSpending(ctx, snapshot, q); err != nil {
		return u, err
	}
	u.list, err = loadList(ctx, q, pageRows, snapshot.TopSessions)
	return u, err
}

type session struct {
	Total ledger.SessionSpend
	list[ledger.Entry]
}

// loadSession gives a session's entries or, if the link names none, those of the user that have no session.
func loadSession(ctx context.Context, snapshot *ledger.Snapshot, q query) (s session, err error) {
	if err := checkUser(ctx, snapshot, q); err != nil {
		return s, err
	}
	selection := q.selection()
	selection.Session = &q.Session
	totals, err := snapshot.TopSessions(ctx, selection, ledger.Window{})
	if err != nil {
		return s, err
	}
	if len(totals) > 0 {
		s.Total = totals[0]
	}
	s.list, err = loadList(ctx, q, pageRows, func(ctx context.Context, _ ledger.Selection, w ledger.Window) (rows []ledger.Entry, err error) {
		err = snapshot.Entries(ctx, selection, w, func(p ledger.Entry) error {
			rows = append(rows, p)
			return nil
		})
		return rows, err
	})
	return s, err
}
