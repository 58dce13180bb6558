package ledger

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/sandmeter/sandmeter/internal/events"
)

// Grouping is what a report has one row for. Get one from [ParseGrouping].
type Grouping struct {
	name  string
	label string
}

// ParseGrouping reads the value of --by.
func ParseGrouping(by string) (Grouping, error) {
	name, label, hasLabel := strings.Cut(by, ":")
	g := Grouping{strings.ToLower(name), label}
	if g.keys(Selection{}) == nil || hasLabel != (g.name == "label") || hasLabel && label == "" {
		return Grouping{}, fmt.Errorf("--by must be user, provider, day, sandbox, session, kind, period or label:KEY, got %q", by)
	}
	return g, nil
}

type groupKey struct{ column, sql string }

func (g Grouping) keys(s Selection) []groupKey {
	user, provider := groupKey{"user_id", "user_id"}, groupKey{"provider", "provider"}
	// As in the views, no adjustment is part of a sandbox's or a session's total.
	// Adjustments go to a row with no such key, so every grouping has the same sum.
	unlessAdjustment := func(column string) groupKey {
		return groupKey{column, "CASE WHEN kind <> 'adjustment' THEN " + column + " END"}
	}
	return map[string][]groupKey{
		"user":     {user},
		"provider": {provider},
		"kind":     {{"kind", "kind"}},
		"day":      {{"day", "to_char(" + utc(s.timeColumn()) + ", 'YYYY-MM-DD')"}},
		"period":   {{"period", "to_char(" + utc("period_start") + ", 'YYYY-MM')"}, user},
		"sandbox":  {provider, unlessAdjustment("sandbox_id"), user},
		"session":  {user, unlessAdjustment("session_id")},
		"label":    {{"label:" + g.label, "labels ->> @label::text"}},
	}[g.name]
}

// Columns names the keys of the grouping's subtotals.
func (g Grouping) Columns() []string {
	var columns []string
	for _, key := range g.keys(Selection{}) {
		columns = append(columns, key.column)
	}
	return columns
}

// Subtotal is the sum of one group of entries.
type Subtotal struct {
	// Keys has a value for each of [Grouping.Columns], or nil where the entries have none.
	Keys      []*string
	RunningMS int64
	Amount    events.Micros
	// Earlier is the part of Amount that is for a month before the one it was booked in.
	Earlier events.Micros
}

// sumWhere sums the amounts of the entries that meet a condition.
func sumWhere(condition string) string {
	return "coalesce(sum(amount_micros) FILTER (WHERE " + condition + "), 0)::bigint"
}

var forEarlierMonth = utc("period_start") + " < date_trunc('month', " + utc("booked_at") + ")"

// Subtotals passes each group of the selected entries to each, in order of their keys, and keeps none.
func (b *Books) Subtotals(ctx context.Context, s Selection, g Grouping, each func(Subtotal) error) error {
	var columns, positions []string
	for i, key := range g.keys(s) {
		// Bytewise, so that an export is in the same order on every server.
		columns, positions = append(columns, "("+key.sql+`) COLLATE "C"`), append(positions, strconv.Itoa(i+1))
	}
	from, args := s.entries()
	args["label"] = g.label
	sql := fmt.Sprintf(`SELECT %s, sum(running_ms)::bigint, sum(amount_micros)::bigint, %s %s GROUP BY %[4]s ORDER BY %[4]s`,
		strings.Join(columns, ", "), sumWhere(forEarlierMonth), from, strings.Join(positions, ", "))
	return b.stream(ctx, sql, args, func(row pgx.Rows) error {
		total := Subtotal{Keys: make([]*string, len(columns))}
		var fields []any
		for i := range total.Keys {
			fields = append(fields, &total.Keys[i])
		}
		if err := row.Scan(append(fields, &total.RunningMS, &total.Amount, &total.Earlier)...); err != nil {
			return fmt.Errorf("read a subtotal: %w", err)
		}
		return each(total)
	})
}
