-- Statements, authors, and warnings by month. Like the first tables, these hold
-- only what the usage stream gives, so a replay can rebuild and check them.

-- This comes first, and waits for a settler's transaction to end. An older settler
-- would reject a close. Each of its transactions begins by inserting a row of
-- defaults here, which now fails; it then finds the schema too new, and exits.
ALTER TABLE ledger.stream_position ADD COLUMN needs_newer_settler boolean NOT NULL DEFAULT true;
ALTER TABLE ledger.stream_position ALTER COLUMN needs_newer_settler DROP DEFAULT;

-- If one has already rejected such events, from an import, read the stream again.
SET LOCAL sandmeter.rebuilding = on;
WITH misread AS (DELETE FROM ledger.rejections WHERE subject LIKE 'sandbox.usage.adjustment.~%' RETURNING stream_seq)
UPDATE ledger.stream_position SET stream_seq = 0, stored_ns = 0 WHERE EXISTS (SELECT FROM misread);

ALTER TABLE ledger.entry_rows ADD COLUMN author text;
CREATE INDEX entry_rows_adjustments_by_time ON ledger.entry_rows (booked_at) WHERE adjustment_id IS NOT NULL;

ALTER TABLE ledger.sandbox_sums
    -- Where the latest period of its entries ends.
    ADD COLUMN charged_until timestamptz,
    -- The last reading that holds a true-up, or 0.
    ADD COLUMN true_up_seq bigint NOT NULL DEFAULT 0;
UPDATE ledger.sandbox_sums s SET charged_until = e.charged_until, true_up_seq = e.true_up_seq
FROM (SELECT sandbox_id, provider, max(period_end) AS charged_until, coalesce(max(seq) FILTER (WHERE kind = 'true_up'), 0) AS true_up_seq
      FROM ledger.entry_rows WHERE seq IS NOT NULL GROUP BY 1, 2) e
WHERE (s.sandbox_id, s.provider) = (e.sandbox_id, e.provider);

CREATE TABLE ledger.repricing_sums (
    sandbox_id    text COLLATE "C" NOT NULL,
    provider      text COLLATE "C" NOT NULL,
    amount_micros numeric NOT NULL,
    -- The last reading that a repricing took into account, or 0 if none has said.
    through_seq   bigint NOT NULL,
    PRIMARY KEY (sandbox_id, provider)
);
INSERT INTO ledger.repricing_sums
SELECT sandbox_id, provider, sum(amount_micros), 0 FROM ledger.entry_rows
WHERE adjustment_id IS NOT NULL AND origin = 'reprice' AND sandbox_id IS NOT NULL AND provider IS NOT NULL GROUP BY 1, 2;
COMMENT ON TABLE ledger.repricing_sums IS 'Internal; read ledger.variance.';

-- The settler fills this for the readings that are already there, in the transaction that migrates.
CREATE TABLE ledger.gap_rows (
    sandbox_id   text COLLATE "C" NOT NULL,
    provider     text COLLATE "C" NOT NULL,
    seq          bigint NOT NULL,
    kind         text COLLATE "C" NOT NULL,
    -- How many readings are missing just before seq.
    missing      bigint NOT NULL,
    period_start timestamptz NOT NULL,
    period_end   timestamptz NOT NULL,
    problem      text NOT NULL,
    PRIMARY KEY (sandbox_id, provider, seq, kind)
);
COMMENT ON TABLE ledger.gap_rows IS 'Internal; read ledger.gaps or ledger.warnings.';

CREATE TABLE ledger.unfinished_imports (
    id           text COLLATE "C" PRIMARY KEY,
    began_at     timestamptz NOT NULL,
    period_start timestamptz NOT NULL,
    period_end   timestamptz NOT NULL
);
COMMENT ON TABLE ledger.unfinished_imports IS 'Internal; read ledger.warnings.';

CREATE TABLE ledger.acceptance_rows (
    warning_id    text COLLATE "C" NOT NULL,
    acceptance_id text COLLATE "C" NOT NULL,
    accepted_at   timestamptz NOT NULL,
    author        text NOT NULL,
    reason        text NOT NULL,
    PRIMARY KEY (warning_id, acceptance_id)
);
COMMENT ON TABLE ledger.acceptance_rows IS 'Internal; read ledger.acceptances.';

-- The month that a rejected event is for, if that can be read in UTC.
ALTER TABLE ledger.rejections ADD COLUMN for_month text GENERATED ALWAYS AS (
    substring(encode(payload, 'escape') FROM '"from"\s*:\s*"(2[0-9]{3}-(?:0[1-9]|1[0-2]))-[0-9T:.]+(?:Z|\+00:00)"')
) STORED;

CREATE TABLE ledger.statement_rows (
    month         date PRIMARY KEY,
    closed_at     timestamptz NOT NULL,
    closed_by     text NOT NULL,
    entries       bigint NOT NULL,
    amount_micros bigint NOT NULL,
    digest        text NOT NULL
);
COMMENT ON TABLE ledger.statement_rows IS 'Internal; read ledger.statements.';

-- The events that a close took, under their keys in settled_events. Entries are
-- never marked, so a close writes a row for a run of readings and not for each entry.
CREATE TABLE ledger.statement_members (
    name      text COLLATE "C" NOT NULL,
    provider  text COLLATE "C" NOT NULL,
    first_seq bigint NOT NULL,
    last_seq  bigint NOT NULL,
    month     date NOT NULL,
    opening   boolean NOT NULL,
    PRIMARY KEY (name, provider, first_seq, month)
);
CREATE INDEX statement_members_by_month ON ledger.statement_members (month, opening);
COMMENT ON TABLE ledger.statement_members IS 'Internal; read ledger.entries.statement.';

-- The events that are booked in or before a closed month and that no close took.
-- Without this list, finding them would mean reading every month again.
CREATE TABLE ledger.late_events (
    name     text COLLATE "C" NOT NULL,
    provider text COLLATE "C" NOT NULL,
    seq      bigint NOT NULL,
    PRIMARY KEY (name, provider, seq)
);
COMMENT ON TABLE ledger.late_events IS 'Internal; read ledger.late_entries.';

CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON ledger.statement_rows
    FOR EACH STATEMENT EXECUTE FUNCTION ledger.refuse_change();
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON ledger.statement_members
    FOR EACH STATEMENT EXECUTE FUNCTION ledger.refuse_change();
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON ledger.acceptance_rows
    FOR EACH STATEMENT EXECUTE FUNCTION ledger.refuse_change();

-- Subqueries, unlike a join, cost nothing to a query that does not ask for them.
CREATE OR REPLACE VIEW ledger.entries AS
SELECT provider, sandbox_id, seq, line, kind, user_id, session_id, labels,
       period_start, period_end, booked_at, running_ms, amount_micros, amount_micros * 0.000001 AS amount_usd,
       vcpus, memory_mb, usd_per_hour::numeric AS usd_per_hour, adjustment_id, origin, reason, author,
       (SELECT m.month FROM ledger.statement_members m
        WHERE m.name = coalesce(e.adjustment_id, e.sandbox_id) AND m.provider = CASE WHEN e.seq IS NULL THEN '' ELSE e.provider END
          AND coalesce(e.seq, 0) BETWEEN m.first_seq AND m.last_seq AND NOT m.opening
        ORDER BY m.first_seq DESC LIMIT 1) AS statement,
       EXISTS (SELECT FROM ledger.statement_members m
        WHERE m.name = coalesce(e.adjustment_id, e.sandbox_id) AND m.provider = CASE WHEN e.seq IS NULL THEN '' ELSE e.provider END
          AND coalesce(e.seq, 0) BETWEEN m.first_seq AND m.last_seq AND m.opening) AS in_opening
FROM ledger.entry_rows e;

-- OFFSET 0 keeps the planner to the index, so that a statement costs the same however old the ledger.
CREATE VIEW ledger.statement_entries AS
SELECT m.month, e.* FROM ledger.statement_members m,
LATERAL (SELECT * FROM ledger.entries WHERE sandbox_id = m.name AND provider = m.provider AND seq BETWEEN m.first_seq AND m.last_seq OFFSET 0) e
WHERE NOT m.opening AND m.provider <> ''
UNION ALL
SELECT m.month, e.* FROM ledger.statement_members m,
LATERAL (SELECT * FROM ledger.entries WHERE adjustment_id = m.name OFFSET 0) e
WHERE NOT m.opening AND m.provider = '';

CREATE VIEW ledger.open_entries AS
SELECT * FROM ledger.entries e
WHERE NOT EXISTS (
    SELECT FROM ledger.statement_members m
    WHERE m.name = coalesce(e.adjustment_id, e.sandbox_id) AND m.provider = CASE WHEN e.seq IS NULL THEN '' ELSE e.provider END
      AND coalesce(e.seq, 0) BETWEEN m.first_seq AND m.last_seq);

CREATE VIEW ledger.late_entries AS
SELECT e.* FROM ledger.late_events l,
LATERAL (SELECT * FROM ledger.entries WHERE sandbox_id = l.name AND provider = l.provider AND seq = l.seq OFFSET 0) e
WHERE l.provider <> ''
UNION ALL
SELECT e.* FROM ledger.late_events l,
LATERAL (SELECT * FROM ledger.entries WHERE adjustment_id = l.name OFFSET 0) e
WHERE l.provider = '';

CREATE VIEW ledger.statements AS
SELECT month, closed_at, closed_by, entries, amount_micros, amount_micros * 0.000001 AS amount_usd, digest
FROM ledger.statement_rows;

CREATE VIEW ledger.statement_lines AS
SELECT month, user_id, labels, provider, kind, sum(running_ms) AS running_ms,
       sum(amount_micros) AS amount_micros, sum(amount_micros) * 0.000001 AS amount_usd
FROM ledger.statement_entries
GROUP BY month, user_id, labels, provider, kind;

CREATE OR REPLACE VIEW ledger.variance AS
SELECT provider, sandbox_id, user_id, state, amount_micros, amount_micros * 0.000001 AS amount_usd, reported_micros, reported_usd,
       amount_micros - reported_micros AS difference_micros, amount_micros * 0.000001 - reported_usd AS difference_usd
FROM (SELECT provider, sandbox_id, user_id, state, t.amount_micros + coalesce(r.amount_micros, 0) AS amount_micros, reported_micros, reported_usd
      FROM ledger.sandbox_totals t LEFT JOIN ledger.repricing_sums r USING (provider, sandbox_id)
      WHERE reported_micros IS NOT NULL) repriced
WHERE abs(amount_micros - reported_micros) > 10000;

CREATE VIEW ledger.acceptances AS
SELECT warning_id, accepted_at, author, reason FROM ledger.acceptance_rows;

-- A warning's ID is stored by the event that accepts it, so its form must never change.
CREATE VIEW ledger.warnings AS
SELECT *, EXISTS (SELECT FROM ledger.acceptance_rows a WHERE a.warning_id = w.warning_id) AS accepted
FROM (
    SELECT format('%s %s:%s %s-%s', kind, provider, sandbox_id, seq - missing, seq) COLLATE "C" AS warning_id, 'gap' AS topic,
           provider, sandbox_id, seq, missing, period_start, period_end,
           (SELECT booked_at FROM ledger.settled_events e WHERE (e.name, e.seq, e.provider) = (g.sandbox_id, g.seq, g.provider)) AS booked_at,
           EXISTS (SELECT FROM ledger.late_events l WHERE (l.name, l.provider, l.seq) = (g.sandbox_id, g.provider, g.seq)) AS late,
           problem
    FROM ledger.gap_rows g
    UNION ALL
    SELECT format('rejected %s %s', stream_seq, (extract(epoch FROM stored_at) * 1000000)::bigint) COLLATE "C", 'rejected',
           NULL, NULL, NULL, NULL, coalesce((for_month || '-01 00:00+00')::timestamptz, 'epoch'),
           coalesce(((for_month || '-01')::timestamp + interval '1 month') AT TIME ZONE 'UTC', stored_at), stored_at, false, reason
    FROM ledger.rejections
    UNION ALL
    SELECT format('import %s %s', id, (extract(epoch FROM began_at) * 1000000)::bigint) COLLATE "C", 'import',
           NULL, NULL, NULL, NULL, period_start, period_end, began_at, true, 'an import has begun and not finished'
    FROM ledger.unfinished_imports
) w;

CREATE VIEW ledger.true_ups_after_repricing AS
SELECT *, EXISTS (SELECT FROM ledger.acceptance_rows a WHERE a.warning_id = t.warning_id) AS accepted
FROM (SELECT format('true_up %s:%s %s', provider, sandbox_id, true_up_seq) COLLATE "C" AS warning_id, provider, sandbox_id, true_up_seq AS seq
      FROM ledger.sandbox_sums JOIN ledger.repricing_sums USING (provider, sandbox_id)
      WHERE true_up_seq > through_seq) t;

CREATE OR REPLACE VIEW ledger.gaps AS
SELECT provider, sandbox_id, user_id,
       CASE
           WHEN NOT has_gap THEN first_problem
           WHEN readings <> last_seq THEN
               format('missing %s of readings 1 to %s', last_seq - readings, last_seq)
           WHEN running_ms <> stated_ms OR amount_micros <> stated_micros THEN
               format('entries add up to %s ms and %s micros, but reading %s states %s ms and %s micros',
                      running_ms, amount_micros, last_seq, stated_ms, stated_micros)
           ELSE format('a reading before %s states totals that its entries do not add up to', last_seq)
       END AS problem, accepted
FROM (SELECT provider, sandbox_id, (array_agg(problem ORDER BY seq, warning_id))[1] AS first_problem, bool_and(accepted) AS accepted
      FROM ledger.warnings WHERE topic = 'gap' GROUP BY 1, 2) w
JOIN ledger.sandbox_sums USING (provider, sandbox_id);

CREATE OR REPLACE VIEW ledger.rejected_events AS
SELECT stream_seq, reason, payload, encode(payload, 'escape') AS payload_text, subject, stored_at,
       EXISTS (SELECT FROM ledger.acceptance_rows
               WHERE warning_id = format('rejected %s %s', stream_seq, (extract(epoch FROM stored_at) * 1000000)::bigint)) AS accepted
FROM ledger.rejections;

COMMENT ON VIEW ledger.statements IS 'One row per closed month. It never changes.';
COMMENT ON VIEW ledger.statement_lines IS 'One row per closed month, user, labels, provider and kind. Invoice from this.';
COMMENT ON VIEW ledger.statement_entries IS 'The entries of closed months. Asking for one month here is quicker than by entries.statement.';
COMMENT ON VIEW ledger.open_entries IS 'The entries that are in neither the opening nor a statement.';
COMMENT ON VIEW ledger.late_entries IS 'The open entries that an import booked in or before a closed month. The next statement takes them.';
COMMENT ON VIEW ledger.variance IS 'One row per sandbox whose total, with any repricing, differs from the provider''s own figure by more than a cent.';
COMMENT ON VIEW ledger.acceptances IS 'One row per warning that somebody has accepted, and acceptance.';
COMMENT ON VIEW ledger.warnings IS 'One row per gap, rejected event and unfinished import. Unless it is accepted, it keeps the months that it concerns from being closed.';
COMMENT ON VIEW ledger.true_ups_after_repricing IS 'One row per repriced sandbox with a true-up that no repricing has recorded seeing. settler close says which need repricing again.';
COMMENT ON VIEW ledger.gaps IS 'One row per sandbox whose readings are missing, do not add up, or cannot be true. All should be accepted.';
COMMENT ON VIEW ledger.rejected_events IS 'One row per message of the usage stream that was not settled. All should be accepted.';

DO $$
DECLARE
    col record;
    reader record;
BEGIN
    -- A new column means what entries' column of that name does, unless it is listed here.
    FOR col IN
        SELECT c.relname, a.attname, coalesce(meanings.meaning, col_description(e.attrelid, e.attnum)) AS meaning
        FROM pg_class c
        JOIN pg_attribute a ON a.attrelid = c.oid AND col_description(c.oid, a.attnum) IS NULL
        LEFT JOIN pg_attribute e ON e.attrelid = 'ledger.entries'::regclass AND e.attname = a.attname
        LEFT JOIN (VALUES
            ('author', 'Who posted it. Null on a reading, and on an adjustment that names nobody.'),
            ('statement', 'First day of the month whose statement took the entry. Null if it is open or in the opening.'),
            ('in_opening', 'Whether the entry had been booked in an earlier month when the first month was closed.'),
            ('month', 'First day of the statement''s UTC month.'),
            ('closed_at', 'When the month was closed.'),
            ('closed_by', 'Who closed it.'),
            ('entries', 'How many entries the statement took.'),
            ('digest', 'A SHA-256 of those entries, without their booked_at.'),
            ('warning_id', 'Names the warning as it stands. One that changes gets another.'),
            ('accepted', 'Whether somebody has recorded, with settler accept, that it has been dealt with.'),
            ('accepted_at', 'When it was accepted.'),
            ('topic', 'gap, rejected or import.'),
            ('missing', 'How many readings are missing just before seq.'),
            ('late', 'Whether it concerns the next statement, whatever its period.'),
            ('problem', 'What is wrong.')
        ) AS meanings (name, meaning) ON meanings.name = a.attname
        WHERE c.relnamespace = 'ledger'::regnamespace AND c.relkind = 'v'
          AND c.relname IN ('entries', 'gaps', 'rejected_events', 'statements', 'statement_lines', 'statement_entries', 'open_entries',
                            'late_entries', 'acceptances', 'warnings', 'true_ups_after_repricing')
    LOOP
        EXECUTE format('COMMENT ON COLUMN ledger.%I.%I IS %L', col.relname, col.attname, col.meaning);
    END LOOP;

    -- Whoever may read the entries may read the new views, and likewise for the tables.
    FOR reader IN
        SELECT c.relkind, CASE acl.grantee WHEN 0 THEN 'PUBLIC' ELSE acl.grantee::regrole::text END AS role
        FROM pg_class c, aclexplode(c.relacl) acl
        WHERE c.oid IN ('ledger.entries'::regclass, 'ledger.entry_rows'::regclass) AND acl.privilege_type = 'SELECT'
    LOOP
        EXECUTE format('GRANT SELECT ON %s TO %s', CASE reader.relkind
            WHEN 'v' THEN 'ledger.statements, ledger.statement_lines, ledger.statement_entries, ledger.open_entries, ledger.late_entries,
                           ledger.acceptances, ledger.warnings, ledger.true_ups_after_repricing'
            ELSE 'ledger.repricing_sums, ledger.gap_rows, ledger.unfinished_imports, ledger.acceptance_rows,
                  ledger.statement_rows, ledger.statement_members, ledger.late_events' END, reader.role);
    END LOOP;
END
$$;
COMMENT ON COLUMN ledger.acceptances.reason IS 'What was done about the warning.';
COMMENT ON COLUMN ledger.warnings.period_start IS 'When the time that it concerns began. 1970 for a rejected event whose period cannot be read.';
COMMENT ON COLUMN ledger.warnings.period_end IS 'When the time that it concerns ended.';
COMMENT ON COLUMN ledger.variance.amount_micros IS 'The sandbox''s total and its repricing, in millionths of a US dollar.';
