package ledger

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandmeter/sandmeter/internal/events"
)

// Statement is a row of ledger.statements.
type Statement struct {
	// Month is its first instant.
	Month    time.Time
	ClosedAt time.Time
	ClosedBy string
	Entries  int64
	Amount   events.Micros
	Digest   string
}

// Statements lists the closed months, oldest first.
func (snap *Snapshot) Statements(ctx context.Context) ([]Statement, error) {
	return collect[Statement](ctx, snap, nil, `SELECT month, closed_at, closed_by, entries, amount_micros, digest FROM ledger.statements ORDER BY month`)
}

const statementColumns = `provider, sandbox_id, seq, line, kind, user_id, session_id, labels, period_start, period_end, booked_at,
	running_ms, amount_micros, vcpus, memory_mb, usd_per_hour, adjustment_id, origin, reason, author`

// statementEntries is the entries of the statement of the month from @start to @end.
//
// If the month is closed, they are those that its close lists. If not, they are the
// open entries that are booked in, or are for, that month or an earlier one; but less
// what an earlier open month will take, and before the first close, less the opening.
const statementEntries = `(
	SELECT ` + statementColumns + ` FROM ledger.statement_entries WHERE month = ` + statementMonth + `
	UNION ALL
	SELECT ` + statementColumns + ` FROM ledger.open_entries
	WHERE booked_at >= @start AND (booked_at < @end OR period_start < @end)
	  AND NOT EXISTS (SELECT FROM ledger.statements WHERE month >= ` + statementMonth + `)
	  AND (period_start >= @start OR (` + isNextToClose + `))
	UNION ALL
	SELECT ` + statementColumns + ` FROM ledger.late_entries WHERE (` + isNextToClose + `)
) AS entries`

const (
	statementMonth = `(@start::timestamptz AT TIME ZONE 'UTC')::date`
	isNextToClose  = `SELECT coalesce(max(month) + interval '1 month' = ` + statementMonth + `, true) FROM ledger.statements`
)

// Contents is what a month's statement holds, or would hold if it were closed now.
type Contents struct {
	Entries int64
	Amount  events.Micros
	Digest  string
	Members []events.Member
}

// Match reports whether the contents are those that the month was closed with.
func (c Contents) Match(s Statement) bool {
	return c.Entries == s.Entries && c.Amount == s.Amount && c.Digest == s.Digest
}

// digestLine is an entry as the digest sees it. Digests are stored, so it must never change.
// It leaves out what an import may move: booked_at, and the moment of an adjustment that names no period.
const digestLine = `concat_ws(chr(31), coalesce(seq, 0), line, kind, user_id, coalesce(session_id, ''), labels, running_ms, amount_micros,
	coalesce(provider, ''), coalesce(sandbox_id, ''), coalesce(vcpus, 0), coalesce(memory_mb, 0), trim_scale(coalesce(usd_per_hour, 0)),
	CASE WHEN seq IS NULL AND period_start = period_end THEN '' ELSE encode(timestamptz_send(period_start) || timestamptz_send(period_end), 'hex') END,
	coalesce(origin, ''), coalesce(author, ''), coalesce(reason, ''))`

// Contents reads every entry of the statement of the month that begins at the given time.
// The digest is a SHA-256 of one for each sandbox and adjustment, in order.
func (snap *Snapshot) Contents(ctx context.Context, month time.Time) (Contents, error) {
	from, args := Selection{Start: month, End: month.AddDate(0, 1, 0), Statement: true}.entries()
	var c Contents
	digest := sha256.New()
	err := snap.stream(ctx, `
		SELECT CASE WHEN seq IS NULL THEN '' ELSE provider END AS owner, coalesce(adjustment_id, sandbox_id, '') AS name,
		       array_agg(coalesce(seq, 0) ORDER BY seq, line), sum(amount_micros)::bigint,
		       sha256(convert_to(string_agg(`+digestLine+`, chr(30) ORDER BY seq, line), 'UTF8'))
		`+from+` GROUP BY owner, name ORDER BY owner, name`, args, func(row pgx.Rows) error {
		var provider, name string
		var seqs []int64
		var amount events.Micros
		var sum []byte
		if err := row.Scan(&provider, &name, &seqs, &amount, &sum); err != nil {
			return fmt.Errorf("read a statement: %w", err)
		}
		c.Entries, c.Amount = c.Entries+int64(len(seqs)), c.Amount+amount
		c.Members = appendRuns(c.Members, provider, name, seqs)
		_, err := fmt.Fprintf(digest, "%s:%s\n%x\n", provider, name, sum)
		return err
	})
	c.Digest = hex.EncodeToString(digest.Sum(nil))
	return c, err
}

// appendRuns appends a member for each run of consecutive seqs, which are in order and may repeat.
func appendRuns(members []events.Member, provider, name string, seqs []int64) []events.Member {
	for i, seq := range seqs {
		if i > 0 && seq-seqs[i-1] <= 1 {
			members[len(members)-1].LastSeq = seq
		} else {
			members = append(members, events.Member{Provider: provider, ID: name, FirstSeq: seq, LastSeq: seq})
		}
	}
	return members
}

// Opening lists what is booked before a month, and sums it. It takes each sandbox's
// readings less those that are missing or were booked later, and so reads no earlier reading.
func (snap *Snapshot) Opening(ctx context.Context, month time.Time) (members []events.Member, amount events.Micros, err error) {
	args := pgx.NamedArgs{"start": month}
	members, err = collect[events.Member](ctx, snap, args, `
		SELECT provider, sandbox_id, lower(run)::bigint, (upper(run) - 1)::bigint
		FROM ledger.sandbox_totals LEFT JOIN (
			SELECT provider, sandbox_id, range_agg(seqs) AS seqs FROM (
				SELECT provider, sandbox_id, numrange(seq, seq + 1.0) AS seqs FROM ledger.entries WHERE booked_at >= @start AND seq IS NOT NULL
				UNION ALL
				SELECT provider, sandbox_id, numrange(seq - missing, seq) FROM ledger.warnings WHERE missing > 0
			) AS each GROUP BY 1, 2) AS left_out USING (provider, sandbox_id),
		unnest(nummultirange(numrange(1, last_seq + 1.0)) - coalesce(left_out.seqs, '{}')) AS run
		UNION ALL
		SELECT '', adjustment_id, 0, 0 FROM ledger.entries WHERE adjustment_id IS NOT NULL AND booked_at < @start
		ORDER BY 1, 2, 3`)
	if err != nil {
		return nil, 0, err
	}
	err = snap.tx.QueryRow(ctx, `SELECT (
		(SELECT coalesce(sum(amount_micros), 0) FROM ledger.sandbox_totals)
		- (SELECT coalesce(sum(amount_micros), 0) FROM ledger.entries WHERE booked_at >= @start AND seq IS NOT NULL)
		+ (SELECT coalesce(sum(amount_micros), 0) FROM ledger.entries WHERE booked_at < @start AND adjustment_id IS NOT NULL))::bigint`, args).Scan(&amount)
	if err != nil {
		return nil, 0, fmt.Errorf("sum the opening: %w", err)
	}
	return members, amount, nil
}

// ChangedStatement is a closed month whose entries are no longer those that it was closed with.
type ChangedStatement struct {
	Closed Statement
	Now    Contents
}

// String says what has changed.
func (c ChangedStatement) String() string {
	if c.Now.Entries == c.Closed.Entries && c.Now.Amount == c.Closed.Amount {
		return "its entries have the sum that it was closed with, but not the digest"
	}
	return fmt.Sprintf("it was closed with %d entries of %s USD, and now has %d of %s USD", c.Closed.Entries, c.Closed.Amount.USD(), c.Now.Entries, c.Now.Amount.USD())
}

// ChangedStatements holds each of the given statements against its entries.
func (snap *Snapshot) ChangedStatements(ctx context.Context, closed []Statement) (changed []ChangedStatement, err error) {
	for _, s := range closed {
		now, err := snap.Contents(ctx, s.Month)
		if err != nil {
			return nil, err
		}
		if now.Members = nil; !now.Match(s) {
			changed = append(changed, ChangedStatement{Closed: s, Now: now})
		}
	}
	return changed, nil
}
