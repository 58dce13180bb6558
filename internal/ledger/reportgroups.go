package ledger

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/sandmeter/sandmeter/internal/events"
)

// Grouping is what a report has one row for. Get one from [ParseGrouping], [ByUser] or [ByLabel].
type Grouping struct{ dimensions []dimension }

// dimension is one item of --by. label is set if name is "label".
type dimension struct{ name, label string }

// ByUser groups by user.
func ByUser() Grouping { return Grouping{[]dimension{{name: "user"}}} }

// ByLabel groups by the value of one label.
func ByLabel(key string) Grouping { return Grouping{[]dimension{{name: "label", label: key}}} }

// ParseGrouping reads the value of --by, such as "label:org,user".
func ParseGrouping(by string) (Grouping, error) {
	var g Grouping
	for item := range strings.SplitSeq(by, ",") {
		name, label, hasLabel := strings.Cut(item, ":")
		d := dimension{name: strings.ToLower(strings.TrimSpace(name)), label: label}
		last := len(g.dimensions) - 1
		switch valid := d.keys(Selection{}, "") != nil && hasLabel == (d.name == "label") && hasLabel == (label != ""); {
		case valid:
			g.dimensions = append(g.dimensions, d)
		case last >= 0 && g.dimensions[last].name == "label":
			// A label's key may hold a comma.
			g.dimensions[last].label += "," + item
		default:
			return Grouping{}, fmt.Errorf("--by must be one or more of user, provider, day, sandbox, session, kind, period and label:KEY, with commas between, got %q", by)
		}
	}
	return g, nil
}

type groupKey struct{ column, sql string }

// keys gives the dimension's columns. A label's key is the query's argument of the given name.
func (d dimension) keys(s Selection, argument string) []groupKey {
	user, provider := groupKey{column: "user_id", sql: "user_id"}, groupKey{column: "provider", sql: "provider"}
	// As in the views, no adjustment is part of a sandbox's or a session's total.
	// Adjustments go to a row with no such key, so every grouping has the same sum.
	unlessAdjustment := func(column string) groupKey {
		return groupKey{column: column, sql: "CASE WHEN kind <> 'adjustment' THEN " + column + " END"}
	}
	return map[string][]groupKey{
		"user":     {user},
		"provider": {provider},
		"kind":     {{column: "kind", sql: "kind"}},
		"day":      {{column: "day", sql: "to_char(" + utc(s.timeColumn()) + ", 'YYYY-MM-DD')"}},
		"period":   {{column: "period", sql: "to_char(" + utc("period_start") + ", 'YYYY-MM')"}, user},
		"sandbox":  {provider, unlessAdjustment("sandbox_id"), user},
		"session":  {user, unlessAdjustment("session_id")},
		"label":    {{column: "label:" + d.label, sql: "labels ->> @" + argument + "::text"}},
	}[d.name]
}

// keys gives each column once, and adds the arguments that they need to args.
func (g Grouping) keys(s Selection, args pgx.NamedArgs) (keys []groupKey) {
	for i, d := range g.dimensions {
		argument := "by" + strconv.Itoa(i)
		args[argument] = d.label
		for _, key := range d.keys(s, argument) {
			if !slices.ContainsFunc(keys, func(k groupKey) bool { return k.column == key.column }) {
				keys = append(keys, key)
			}
		}
	}
	return keys
}

// Columns names the keys of the grouping's subtotals.
func (g Grouping) Columns() []string {
	var columns []string
	for _, key := range g.keys(Selection{}, pgx.NamedArgs{}) {
		columns = append(columns, key.column)
	}
	return columns
}

// Labels gives the keys of the labels that it groups by.
func (g Grouping) Labels() (keys []string) {
	for _, d := range g.dimensions {
		if d.name == "label" {
			keys = append(keys, d.label)
		}
	}
	return keys
}

// Subtotal is the sum of one group of entries.
type Subtotal struct {
	// Keys has a value for each of [Grouping.Columns], or nil where the entries have none.
	Keys      []*string
	RunningMS int64
	Amount    events.Micros
	// Earlier is the part of Amount that is for a month before the one it was booked in.
	Earlier events.Micros
	// Cents is Amount as it is invoiced; see [invoicedCents].
	Cents int64
}

// sumWhere sums the amounts of the entries that meet a condition.
func sumWhere(condition string) string {
	return "coalesce(sum(amount_micros) FILTER (WHERE " + condition + "), 0)::bigint"
}

// sumEarlier sums what is for a month before the one that it is invoiced in.
func (s Selection) sumEarlier() string {
	if s.Statement {
		return sumWhere("period_start < @start")
	}
	return sumWhere(utc("period_start") + " < date_trunc('month', " + utc("booked_at") + ")")
}

// invoicedCents rounds each invoice, which is a value of the first grouping, once,
// with halves away from zero. Its rows are rounded down, and the cents that are
// left go to those that lost the most. So rows of 1.4, 1.4 and 1.3 cents make an
// invoice of 4 cents, in rows of 2, 1 and 1. The argument breaks ties.
const invoicedCents = `floor(cents) + (
	row_number() OVER (invoice ORDER BY cents - floor(cents) DESC, %s) <= round(sum(cents) OVER invoice) - sum(floor(cents)) OVER invoice)::int`

// Subtotals passes each group of the selected entries to each, in order of their keys, and keeps none.
func (snap *Snapshot) Subtotals(ctx context.Context, s Selection, g Grouping, each func(Subtotal) error) error {
	from, args := s.entries()
	var columns, names []string
	for i, key := range g.keys(s, args) {
		// Bytewise, so that an export is in the same order on every server.
		name := "key" + strconv.Itoa(i)
		columns, names = append(columns, "("+key.sql+`) COLLATE "C" AS `+name), append(names, name)
	}
	keys, invoice := strings.Join(names, ", "), strings.Join(names[:len(g.dimensions[0].keys(s, ""))], ", ")
	sql := `
		SELECT ` + keys + `, ms::bigint, micros::bigint, earlier, (` + fmt.Sprintf(invoicedCents, keys) + `)::bigint
		FROM (SELECT ` + strings.Join(columns, ", ") + `, sum(running_ms) AS ms, sum(amount_micros) AS micros,
		             sum(amount_micros) * 0.0001 AS cents, ` + s.sumEarlier() + ` AS earlier ` + from + ` GROUP BY ` + keys + `) AS groups
		WINDOW invoice AS (PARTITION BY ` + invoice + `)
		ORDER BY ` + keys
	return snap.stream(ctx, sql, args, func(row pgx.Rows) error {
		total := Subtotal{Keys: make([]*string, len(columns))}
		var fields []any
		for i := range total.Keys {
			fields = append(fields, &total.Keys[i])
		}
		if err := row.Scan(append(fields, &total.RunningMS, &total.Amount, &total.Earlier, &total.Cents)...); err != nil {
			return fmt.Errorf("read a subtotal: %w", err)
		}
		return each(total)
	})
}
