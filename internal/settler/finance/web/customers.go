package web

import (
	"context"
	"slices"
	"strings"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
)

// group is a user or a customer, beside what they cost in the month before.
type group struct {
	ledger.GroupSpend
	Before events.Micros
}

// loadLastMonth gives nothing for a statement, whose entries can be of any month.
func loadLastMonth(ctx context.Context, snapshot *ledger.Snapshot, q query, by ledger.Grouping) ([]ledger.GroupAmount, error) {
	if q.Statement {
		return nil, nil
	}
	return snapshot.BookedInMonth(ctx, q.MonthsOn(-1).selection(), by)
}

func loadGroups(ctx context.Context, snapshot *ledger.Snapshot, q query, by ledger.Grouping, size int) (list[group], error) {
	lastMonth, err := loadLastMonth(ctx, snapshot, q, by)
	if err != nil {
		return list[group]{}, err
	}
	return loadGroupsBeside(ctx, snapshot, q, by, size, lastMonth)
}

func loadGroupsBeside(ctx context.Context, snapshot *ledger.Snapshot, q query, by ledger.Grouping, size int, lastMonth []ledger.GroupAmount) (list[group], error) {
	groups, err := loadList(ctx, q, size, func(ctx context.Context, s ledger.Selection, w ledger.Window) (rows []group, err error) {
		top, err := snapshot.TopGroups(ctx, s, by, w)
		for _, spend := range top {
			rows = append(rows, group{GroupSpend: spend})
		}
		return rows, err
	})
	for _, before := range lastMonth {
		key := before.Key
		i := slices.IndexFunc(groups.Rows, func(g group) bool { return g.Key == key || (g.Key != nil && key != nil && *g.Key == *key) })
		if i >= 0 {
			groups.Rows[i].Before = before.Amount
		}
	}
	return groups, err
}

// customerKeys are labels that are likely to name the customer, the likeliest first.
var customerKeys = []string{"customer", "customer_id", "org", "org_id", "organization", "organisation", "tenant", "tenant_id", "account", "account_id", "team"}

// maxLabelChoices is how many labels are offered to total by.
const maxLabelChoices = 8

// customers is the month by the values of one label, which is the query's Label. That is empty if the month has no labels.
type customers struct {
	list[group]
	Choices []string
}

func loadTopCustomers(ctx context.Context, snapshot *ledger.Snapshot, q query, size int) (c customers, err error) {
	keys, err := snapshot.LabelKeys(ctx, q.selection())
	for _, k := range keys {
		c.Choices = append(c.Choices, k.Key)
	}
	rank := func(key string) int {
		if i := slices.Index(customerKeys, strings.ToLower(key)); i >= 0 {
			return i
		}
		return len(customerKeys)
	}
	slices.SortStableFunc(c.Choices, func(a, b string) int { return rank(a) - rank(b) })
	c.Choices = c.Choices[:min(len(c.Choices), maxLabelChoices)]
	if q.Label == "" && len(c.Choices) > 0 {
		q.Label = c.Choices[0]
	}
	if c.query = q; err != nil || q.Label == "" {
		return c, err
	}
	c.list, err = loadGroups(ctx, snapshot, q, ledger.ByLabel(q.Label), size)
	return c, err
}

// invoices is the page of all customers or, where there are no labels, of all users.
type invoices struct {
	customers
	// Total is exact, and Invoiced the sum of all the rows once each is rounded to cents.
	Total, Invoiced events.Micros
}

// Rounding is what rounding to cents adds.
func (i invoices) Rounding() events.Micros { return i.Invoiced - i.Total }

func loadCustomers(ctx context.Context, snapshot *ledger.Snapshot, asked query) (i invoices, err error) {
	q := asked.Everyone()
	q.Page = asked.Page
	if i.customers, err = loadTopCustomers(ctx, snapshot, q, pageRows); err != nil {
		return i, err
	}
	by := ledger.ByLabel(i.Label)
	if i.Label == "" {
		by = ledger.ByUser()
		if i.list, err = loadGroups(ctx, snapshot, q, by, pageRows); err != nil {
			return i, err
		}
	}
	err = snapshot.Subtotals(ctx, q.selection(), by, func(s ledger.Subtotal) error {
		i.Total += s.Amount
		i.Invoiced += events.Micros(s.Cents) * events.Cent
		return nil
	})
	return i, err
}

// users is the page of all users, or of one customer's.
type users struct {
	Spending spending
	list[group]
}

func loadUsers(ctx context.Context, snapshot *ledger.Snapshot, q query) (u users, err error) {
	if q.Customer == nil {
		u.list, err = loadGroups(ctx, snapshot, q, ledger.ByUser(), pageRows)
	} else if u.Spending, err = loadSpending(ctx, snapshot, q); err == nil {
		u.list, err = loadGroupsBeside(ctx, snapshot, q, ledger.ByUser(), pageRows, u.Spending.lastMonth)
	}
	return u, err
}
