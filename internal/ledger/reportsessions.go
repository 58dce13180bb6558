package ledger

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandmeter/sandmeter/internal/events"
)

// SessionSpend is the sum of a session's selected entries, its adjustments included.
// With no SessionID it is the sum of the user's entries that have no session.
type SessionSpend struct {
	UserID, SessionID string
	RunningMS         int64
	Amount            events.Micros
	// Adjustments is a part of Amount.
	Adjustments events.Micros
	// Providers covers the session's whole life, selected or not, in the order in which it came to them.
	Providers []ProviderSpend `db:"-"`
}

// ProviderSpend is what a session has used at one provider.
type ProviderSpend struct {
	Provider  string
	Start     time.Time
	RunningMS int64
	Amount    events.Micros
}

// TopSessions lists sessions, the highest amount first.
func (snap *Snapshot) TopSessions(ctx context.Context, s Selection, w Window) ([]SessionSpend, error) {
	return snap.sessions(ctx, s, w, `GROUP BY user_id, session_id`)
}

// SessionsOnSeveralProviders is [Snapshot.TopSessions] for those that have run on more than one provider, in any month.
func (snap *Snapshot) SessionsOnSeveralProviders(ctx context.Context, s Selection, w Window) ([]SessionSpend, error) {
	// The first condition only saves looking up the sessions of users who have never moved.
	return snap.sessions(ctx, s, w, `
		AND user_id IN (SELECT user_id FROM ledger.sandbox_totals GROUP BY 1 HAVING min(provider) <> max(provider))
		GROUP BY user_id, session_id
		HAVING bool_or(kind <> 'adjustment') AND (
			SELECT min(provider) <> max(provider) FROM ledger.session_totals AS life
			WHERE life.user_id = entries.user_id AND life.session_id = entries.session_id)`)
}

func (snap *Snapshot) sessions(ctx context.Context, s Selection, w Window, grouped string) ([]SessionSpend, error) {
	from, args := s.entries()
	list, err := collect[SessionSpend](ctx, snap, args, `
		SELECT user_id, coalesce(session_id, ''), sum(running_ms)::bigint, sum(amount_micros)::bigint AS amount, `+sumWhere(`kind = 'adjustment'`)+
		from+grouped+` ORDER BY amount DESC, 1, 2`+w.sql())
	if err != nil {
		return nil, err
	}
	return list, snap.addProviders(ctx, list)
}

func (snap *Snapshot) addProviders(ctx context.Context, list []SessionSpend) error {
	var users, sessions []string
	for _, s := range list {
		users, sessions = append(users, s.UserID), append(sessions, s.SessionID)
	}
	type row struct {
		Number int
		ProviderSpend
	}
	rows, err := collect[row](ctx, snap, pgx.NamedArgs{"users": users, "sessions": sessions}, `
		SELECT number, life.* FROM unnest(@users::text[], @sessions::text[]) WITH ORDINALITY AS asked (user_id, session_id, number),
		LATERAL (SELECT provider, min(period_start) AS start, sum(running_ms)::bigint, sum(amount_micros)::bigint FROM ledger.entries
		         WHERE entries.user_id = asked.user_id AND entries.session_id = asked.session_id AND kind <> 'adjustment' GROUP BY 1) AS life
		ORDER BY number, start, provider`)
	for _, r := range rows {
		list[r.Number-1].Providers = append(list[r.Number-1].Providers, r.ProviderSpend)
	}
	return err
}
