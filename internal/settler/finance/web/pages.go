package web

import (
	"context"
	"errors"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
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
	return list[T]{q, rows[:min(len(rows), size)], len(rows) > size}, err
}

// spending is a month's figures, for everyone or for one user.
type spending struct {
	ledger.Spend
	Empty bool
	Chart chart
}

func loadSpending(ctx context.Context, books *ledger.Books, q query) (spending, error) {
	days, err := books.DailySpend(ctx, q.selection())
	s := spending{Empty: len(days) == 0, Chart: newChart(q.Month, days)}
	for _, day := range days {
		s.Spend = s.Plus(day.Spend)
	}
	return s, err
}

type overview struct {
	Spending  spending
	Users     list[ledger.UserSpend]
	Fallbacks list[ledger.SessionSpend]
	Variance  list[ledger.SandboxVariance]
}

func loadOverview(ctx context.Context, books *ledger.Books, q query) (o overview, err error) {
	q = query{Month: q.Month, Page: 1}
	if o.Spending, err = loadSpending(ctx, books, q); err != nil {
		return o, err
	}
	if o.Users, err = loadList(ctx, q, overviewRows, books.TopUsers); err != nil {
		return o, err
	}
	if o.Fallbacks, err = loadList(ctx, q, overviewRows, books.SessionsOnSeveralProviders); err != nil {
		return o, err
	}
	o.Variance, err = loadList(ctx, q, overviewRows, books.Variances)
	return o, err
}

func loadUsers(ctx context.Context, books *ledger.Books, q query) (list[ledger.UserSpend], error) {
	return loadList(ctx, q, pageRows, books.TopUsers)
}

func loadFallbacks(ctx context.Context, books *ledger.Books, q query) (list[ledger.SessionSpend], error) {
	return loadList(ctx, q, pageRows, books.SessionsOnSeveralProviders)
}

func loadVariance(ctx context.Context, books *ledger.Books, q query) (list[ledger.SandboxVariance], error) {
	return loadList(ctx, q, pageRows, books.Variances)
}

var errNoUser = badRequest{errors.New("this page needs a user; choose one from the month's page")}

type user struct {
	Spending spending
	list[ledger.SessionSpend]
}

func loadUser(ctx context.Context, books *ledger.Books, q query) (u user, err error) {
	if q.User == "" {
		return u, errNoUser
	}
	if u.Spending, err = loadSpending(ctx, books, q); err != nil {
		return u, err
	}
	u.list, err = loadList(ctx, q, pageRows, books.TopSessions)
	return u, err
}

type session struct {
	RunningMS int64
	Amount    events.Micros
	list[ledger.Posting]
}

// loadSession gives a session's entries or, if the link names none, those of the user that have no session.
func loadSession(ctx context.Context, books *ledger.Books, q query) (s session, err error) {
	if q.User == "" {
		return s, errNoUser
	}
	selection := q.selection()
	selection.Session = &q.Session
	days, err := books.DailySpend(ctx, selection)
	if err != nil {
		return s, err
	}
	for _, day := range days {
		s.RunningMS += day.RunningMS
		s.Amount += day.Amount
	}
	s.list, err = loadList(ctx, q, pageRows, func(ctx context.Context, _ ledger.Selection, w ledger.Window) (rows []ledger.Posting, err error) {
		err = books.Postings(ctx, selection, w, func(p ledger.Posting) error {
			rows = append(rows, p)
			return nil
		})
		return rows, err
	})
	return s, err
}
