package ledger

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/sandmeter/sandmeter/internal/events"
)

// EachUser passes on the ID of every user who has an entry, in order. It skips
// from one to the next in the index, so its time does not grow with their entries.
func (snap *Snapshot) EachUser(ctx context.Context, each func(id string)) error {
	return snap.stream(ctx, `
		WITH RECURSIVE users AS (
			SELECT min(user_id) AS id FROM ledger.entries
			UNION ALL
			SELECT (SELECT min(user_id) FROM ledger.entries WHERE user_id > users.id) FROM users WHERE id IS NOT NULL
		)
		SELECT id FROM users WHERE id IS NOT NULL`, nil, func(row pgx.Rows) error {
		var id string
		if err := row.Scan(&id); err != nil {
			return fmt.Errorf("read a user's ID: %w", err)
		}
		each(id)
		return nil
	})
}

// UserLabels is a set of labels under which a user has been charged.
type UserLabels struct {
	UserID string
	Labels events.Labels
}

// LabelsOf lists the labels that the given users' sessions have had. Those of adjustments do not count, since they were typed by hand.
func (snap *Snapshot) LabelsOf(ctx context.Context, users []string) ([]UserLabels, error) {
	return collect[UserLabels](ctx, snap, pgx.NamedArgs{"users": users},
		`SELECT DISTINCT user_id, labels FROM ledger.invoice_lines WHERE user_id = ANY (@users) AND kind <> 'adjustment'`)
}

// LabelKey is the key of a label, and how many values it has.
type LabelKey struct {
	Key    string
	Values int64
}

const selectLabelKeys = `SELECT key, count(DISTINCT value) FROM (SELECT DISTINCT labels %s) AS sets, jsonb_each_text(labels) GROUP BY 1 ORDER BY 2, key COLLATE "C"`

// LabelKeys lists the keys that the selected entries have, those with the fewest values first.
func (snap *Snapshot) LabelKeys(ctx context.Context, s Selection) ([]LabelKey, error) {
	from, args := s.entries()
	return collect[LabelKey](ctx, snap, args, fmt.Sprintf(selectLabelKeys, from))
}

// AllLabelKeys is [Snapshot.LabelKeys] for the whole ledger.
func (snap *Snapshot) AllLabelKeys(ctx context.Context) ([]LabelKey, error) {
	return collect[LabelKey](ctx, snap, nil, fmt.Sprintf(selectLabelKeys, "FROM ledger.invoice_lines"))
}

// LabelValues lists the values that a label has ever had.
func (snap *Snapshot) LabelValues(ctx context.Context, key string) ([]string, error) {
	rows, _ := snap.tx.Query(ctx, `SELECT DISTINCT labels ->> $1::text FROM ledger.invoice_lines WHERE labels ? $1::text`, key) // CollectRows reports it.
	values, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil {
		return nil, fmt.Errorf("read the values of a label: %w", err)
	}
	return values, nil
}

// EachLabel passes on each key and value that the selected entries have, in order.
func (snap *Snapshot) EachLabel(ctx context.Context, s Selection, each func(key, value string)) error {
	from, args := s.entries()
	return snap.stream(ctx, `SELECT DISTINCT key, value FROM (SELECT DISTINCT labels `+from+`) AS sets, jsonb_each_text(labels) ORDER BY 1, 2`, args, func(row pgx.Rows) error {
		var key, value string
		if err := row.Scan(&key, &value); err != nil {
			return fmt.Errorf("read a label: %w", err)
		}
		each(key, value)
		return nil
	})
}

// HasSession reports whether a user's session has been charged for a sandbox.
func (snap *Snapshot) HasSession(ctx context.Context, user, session string) (found bool, err error) {
	err = snap.tx.QueryRow(ctx, `SELECT EXISTS (SELECT FROM ledger.session_totals WHERE user_id = $1 AND session_id = $2)`, user, session).Scan(&found)
	if err != nil {
		return false, fmt.Errorf("read the ledger: %w", err)
	}
	return found, nil
}
