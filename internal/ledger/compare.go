package ledger

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/sandmeter/sandmeter/internal/events"
)

// ErrEventsLost means that a replay would drop settled events, because the stream no longer has them.
var ErrEventsLost = errors.New("the ledger holds events that the stream no longer has")

// maxDifferences bounds the memory of a comparison in which everything differs.
const maxDifferences = 100_000

// Comparison is how the live ledger differs from what the stream gives.
type Comparison struct {
	// Total counts the sandboxes, adjustments and rejected messages that differ.
	Total int64
	// Differences are the first 100,000 of them, by name.
	Differences []Difference
	// LostEvents counts settled events that the stream does not have.
	LostEvents int64
	// Changed are the closed months whose entries in the live ledger are not those that they were closed with.
	Changed []ChangedStatement
	// StillChanged are those that a published rebuild has not mended, since the stream itself lacks what they were closed with.
	StillChanged []ChangedStatement
}

// Difference is one sandbox, adjustment or rejected message whose rows are not what the stream gives.
type Difference struct {
	// Name is such as "e2b:iabc123", "adjustment refund-7" or "rejected message 12".
	Name string
	// Detail counts the rows, such as "entries: 1 changed, totals: 2 missing".
	Detail string
}

// table says how to match up and name the rows of one table. Its expressions are formats of a table alias.
type table struct {
	name, label string
	// key is unique and never null, since a full join cannot hash IS NOT DISTINCT FROM.
	key   string
	owner string
}

const (
	sandboxOwner = `%[1]s.provider || ':' || %[1]s.sandbox_id`
	eventOwner   = `CASE %[1]s.provider WHEN '' THEN 'adjustment ' WHEN '` + events.KeyClose + `' THEN 'statement '
		WHEN '` + events.KeyAcceptance + `' THEN 'acceptance ' ELSE %[1]s.provider || ':' END || %[1]s.name`
	statementOwner = `'statement ' || to_char(%[1]s.month, 'YYYY-MM')`
)

var tables = []table{
	{"settled_events", "events", `%[1]s.name, %[1]s.seq, %[1]s.provider`, eventOwner},
	{
		"entry_rows", "entries",
		`coalesce(%[1]s.adjustment_id, %[1]s.sandbox_id, ''), coalesce(%[1]s.seq, 0), %[1]s.line, coalesce(%[1]s.provider, '')`,
		`coalesce('adjustment ' || %[1]s.adjustment_id, ` + sandboxOwner + `, 'user ' || %[1]s.user_id)`,
	},
	{"sandbox_sums", "sandbox total", `%[1]s.sandbox_id, %[1]s.provider`, sandboxOwner},
	{"entry_sums", "totals", `%[1]s.user_id, %[1]s.booked_month, %[1]s.grain`, `coalesce(` + sandboxOwner + `, 'adjustments of user ' || %[1]s.user_id)`},
	{"rejections", "rejected events", `%[1]s.stream_seq, %[1]s.stored_at`, `'rejected message ' || %[1]s.stream_seq`},
	{"repricing_sums", "repricing total", `%[1]s.sandbox_id, %[1]s.provider`, sandboxOwner},
	{"gap_rows", "gaps", `%[1]s.sandbox_id, %[1]s.provider, %[1]s.seq, %[1]s.kind`, sandboxOwner},
	{"unfinished_imports", "unfinished imports", `%[1]s.id`, `'import ' || %[1]s.id`},
	{"acceptance_rows", "accepted warnings", `%[1]s.warning_id, %[1]s.acceptance_id`, `'acceptance ' || %[1]s.acceptance_id`},
	{"statement_rows", "statement", `%[1]s.month`, statementOwner},
	{"statement_members", "members", `%[1]s.name, %[1]s.provider, %[1]s.first_seq, %[1]s.month`, statementOwner},
	{"late_events", "late events", `%[1]s.name, %[1]s.provider, %[1]s.seq`, eventOwner},
}

// Compare holds every column of every row against the live ledger's. It ends the adding.
func (r *Rebuild) Compare(ctx context.Context) (Comparison, error) {
	if err := r.finish(ctx); err != nil {
		return Comparison{}, err
	}
	return r.compare(ctx, tables)
}

// changedStatements holds every statement of the live ledger against its entries.
func (r *Rebuild) changedStatements(ctx context.Context) ([]ChangedStatement, error) {
	live := &Snapshot{tx: r.tx}
	closed, err := live.Statements(ctx)
	if err != nil {
		return nil, err
	}
	return live.ChangedStatements(ctx, closed)
}

// suspectTables leaves out the large tables whose checksums agree, which takes a
// scan of each side where comparing their rows takes a join that spills to disk.
// The sums always get the join, because Postgres's hash of a numeric ignores its sign.
func (r *Rebuild) suspectTables(ctx context.Context) ([]table, error) {
	var suspects []table
	for _, t := range tables {
		same := false
		if r.schema == scratchSchema && (t.name == "settled_events" || t.name == "entry_rows") {
			const checksum = `(SELECT ARRAY[count(*), sum(hash_record_extended(t, 0))] FROM `
			err := r.tx.QueryRow(ctx, `SELECT `+checksum+liveSchema+t.name+` t) = `+checksum+scratchSchema+t.name+` t)`).Scan(&same)
			if err != nil {
				return nil, fmt.Errorf("compare the ledger with its replay: %w", err)
			}
		}
		if !same {
			suspects = append(suspects, t)
		}
	}
	return suspects, nil
}

func (r *Rebuild) compare(ctx context.Context, which []table) (Comparison, error) {
	changed, err := r.changedStatements(ctx)
	if err != nil || r.schema == liveSchema {
		return Comparison{Changed: changed}, err
	}
	if err := r.findDifferences(ctx, which); err != nil {
		return Comparison{}, fmt.Errorf("compare the ledger with its replay: %w", err)
	}
	c := Comparison{Changed: changed}
	var d Difference
	rows, _ := r.tx.Query(ctx, `
		SELECT owner, string_agg(format('%s: %s %s', label, n, fault), ', ' ORDER BY label, fault), count(*) OVER (),
			coalesce(sum(sum(n) FILTER (WHERE fault = $1)) OVER (), 0)
		FROM (SELECT owner, label, fault, count(*) AS n FROM pg_temp.differences GROUP BY 1, 2, 3) counted
		GROUP BY owner ORDER BY owner LIMIT $2`, faultLost, maxDifferences)
	_, err = pgx.ForEachRow(rows, []any{&d.Name, &d.Detail, &c.Total, &c.LostEvents}, func() error {
		c.Differences = append(c.Differences, d)
		return nil
	})
	if err != nil {
		return Comparison{}, fmt.Errorf("list the differences: %w", err)
	}
	return c, nil
}

const faultLost = "no longer in the stream"

func (r *Rebuild) findDifferences(ctx context.Context, which []table) error {
	// A merge join would walk the live tables in index order, a page for each row.
	_, err := r.tx.Exec(ctx, `
		SET LOCAL enable_mergejoin = off;
		CREATE TEMP TABLE differences (label text, owner text COLLATE "C", fault text, live tid, rebuilt tid) ON COMMIT DROP`)
	if err != nil {
		return err
	}
	for _, t := range which {
		surplus := "extra"
		if t.name == "settled_events" {
			surplus = faultLost
		}
		_, err := r.tx.Exec(ctx, `
			INSERT INTO pg_temp.differences
			SELECT $1, coalesce(`+fmt.Sprintf(t.owner, "r")+`, `+fmt.Sprintf(t.owner, "l")+`),
				CASE WHEN l.ctid IS NULL THEN 'missing' WHEN r.ctid IS NULL THEN $2 ELSE 'changed' END, l.ctid, r.ctid
			FROM ledger.`+t.name+` l FULL JOIN pg_temp.`+t.name+` r ON (`+fmt.Sprintf(t.key, "l")+`) = (`+fmt.Sprintf(t.key, "r")+`)
			WHERE ROW(l.*) IS DISTINCT FROM ROW(r.*)`, t.label, surplus)
		if err != nil {
			return err
		}
	}
	_, err = r.tx.Exec(ctx, `
		INSERT INTO pg_temp.differences (label, owner, fault)
		SELECT 'events', `+fmt.Sprintf(eventOwner, "lost")+`, $1 FROM (TABLE pg_temp.inherited EXCEPT TABLE pg_temp.confirmed) lost`, faultLost)
	return err
}

// repair applies the differences. Row addresses hold still, as the ledger is locked against writers.
func (r *Rebuild) repair(ctx context.Context) error {
	var batch pgx.Batch
	batch.Queue(allowChanges)
	for _, t := range tables {
		var columns string
		err := r.tx.QueryRow(ctx, `
			SELECT string_agg(quote_ident(attname), ', ') FROM pg_attribute
			WHERE attrelid = $1::text::regclass AND attnum > 0 AND NOT attisdropped AND attgenerated = ''`, liveSchema+t.name).Scan(&columns)
		if err != nil {
			return err
		}
		batch.Queue(`DELETE FROM ledger.`+t.name+` WHERE ctid IN (SELECT live FROM pg_temp.differences WHERE label = $1)`, t.label)
		batch.Queue(`INSERT INTO ledger.`+t.name+` (`+columns+`) SELECT `+columns+` FROM pg_temp.`+t.name+`
			WHERE ctid IN (SELECT rebuilt FROM pg_temp.differences WHERE label = $1)`, t.label)
	}
	return r.tx.SendBatch(ctx, &batch).Close()
}
