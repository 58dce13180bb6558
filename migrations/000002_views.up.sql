-- The read interface. Days and months are dates, worked out in UTC when a row
-- is written, so no view depends on the session's time zone. Dollars come from
-- multiplying, which numeric does exactly; dividing would round.

CREATE VIEW ledger.entries AS
SELECT provider, sandbox_id, seq, line, kind, user_id, session_id, labels,
       period_start, period_end, booked_at, running_ms, amount_micros, amount_micros * 0.000001 AS amount_usd,
       vcpus, memory_mb, usd_per_hour::numeric AS usd_per_hour, adjustment_id, origin, reason
FROM ledger.entry_rows;

CREATE VIEW ledger.sandbox_totals AS
SELECT provider, sandbox_id, user_id, state, running_ms, amount_micros, amount_micros * 0.000001 AS amount_usd,
       reported_micros, reported_micros * 0.000001 AS reported_usd, last_seq
FROM ledger.sandbox_sums;

CREATE VIEW ledger.session_totals AS
SELECT user_id, session_id, provider, sandbox_id, sum(running_ms) AS running_ms,
       sum(amount_micros) AS amount_micros, sum(amount_micros) * 0.000001 AS amount_usd
FROM ledger.entry_sums
WHERE session_id IS NOT NULL AND kind <> 'adjustment'
GROUP BY user_id, session_id, provider, sandbox_id;

CREATE VIEW ledger.daily_totals AS
SELECT day, user_id, provider, sum(running_ms) AS running_ms,
       sum(amount_micros) AS amount_micros, sum(amount_micros) * 0.000001 AS amount_usd
FROM ledger.entry_sums
GROUP BY day, user_id, provider;

CREATE VIEW ledger.invoice_lines AS
SELECT booked_month AS month, user_id, labels, provider, kind, sum(running_ms) AS running_ms,
       sum(amount_micros) AS amount_micros, sum(amount_micros) * 0.000001 AS amount_usd
FROM ledger.entry_sums
GROUP BY booked_month, user_id, labels, provider, kind;

CREATE VIEW ledger.provider_months AS
SELECT date_trunc('month', day::timestamp)::date AS month, provider, sum(running_ms) AS running_ms,
       trim_scale(sum(running_ms * vcpus) * 0.001) AS vcpu_seconds,
       trim_scale(sum(running_ms * memory_mb) * 0.001 * 0.0009765625) AS gib_seconds,
       sum(amount_micros) AS amount_micros, sum(amount_micros) * 0.000001 AS amount_usd
FROM ledger.entry_sums
WHERE kind <> 'adjustment'
GROUP BY 1, provider;

CREATE VIEW ledger.variance AS
SELECT provider, sandbox_id, user_id, state, amount_micros, amount_usd, reported_micros, reported_usd,
       amount_micros - reported_micros AS difference_micros, amount_usd - reported_usd AS difference_usd
FROM ledger.sandbox_totals
WHERE abs(amount_micros - reported_micros) > 10000;

CREATE VIEW ledger.status AS
SELECT stream_seq, settled_through, timestamptz 'epoch' + nullif(stored_ns, 0) / 1000 * interval '1 microsecond' AS stored_at
FROM ledger.stream_position;

CREATE VIEW ledger.gaps AS
SELECT provider, sandbox_id, user_id,
       CASE
           WHEN readings <> last_seq THEN
               format('missing %s of readings 1 to %s', last_seq - readings, last_seq)
           WHEN running_ms <> stated_ms OR amount_micros <> stated_micros THEN
               format('entries add up to %s ms and %s micros, but reading %s states %s ms and %s micros',
                      running_ms, amount_micros, last_seq, stated_ms, stated_micros)
           ELSE format('a reading before %s states totals that its entries do not add up to', last_seq)
       END AS problem
FROM ledger.sandbox_sums
WHERE has_gap;

CREATE VIEW ledger.rejected_events AS
SELECT stream_seq, reason, payload, encode(payload, 'escape') AS payload_text, subject, stored_at
FROM ledger.rejections;

COMMENT ON SCHEMA ledger IS 'What sandboxes cost. Read the views; the tables behind them may change.';
COMMENT ON VIEW ledger.entries IS 'One row per charge or credit. Append-only. Every total is a sum of these.';
COMMENT ON VIEW ledger.sandbox_totals IS 'One row per sandbox, without adjustments.';
COMMENT ON VIEW ledger.session_totals IS 'One row per session and sandbox, without idle time or adjustments.';
COMMENT ON VIEW ledger.daily_totals IS 'One row per UTC day of usage, user and provider, with adjustments. A late correction changes the day that it is for.';
COMMENT ON VIEW ledger.invoice_lines IS 'One row per UTC month of booking, user, labels, provider and kind. Once status.settled_through has passed a month, only an import changes it.';
COMMENT ON VIEW ledger.provider_months IS 'One row per UTC month of usage and provider, without adjustments, to hold against the provider''s bill.';
COMMENT ON VIEW ledger.variance IS 'One row per sandbox whose total differs from the provider''s own figure by more than a cent.';
COMMENT ON VIEW ledger.status IS 'One row: how far the ledger has read the usage stream.';
COMMENT ON VIEW ledger.gaps IS 'One row per sandbox whose readings are missing or do not add up. Should be empty.';
COMMENT ON VIEW ledger.rejected_events IS 'One row per message of the usage stream that was not settled. Should be empty.';

-- A column's name means the same in every view that has it.
DO $$
DECLARE
    col record;
BEGIN
    FOR col IN
        SELECT c.relname, a.attname, meanings.meaning
        FROM pg_class c
        JOIN pg_attribute a ON a.attrelid = c.oid
        JOIN (VALUES
            ('provider', 'Where the sandbox ran, such as miosa or e2b. Null on an adjustment that names none.'),
            ('sandbox_id', 'The provider''s ID of the sandbox. Null on an adjustment that names none.'),
            ('seq', 'Number of the reading, from 1 for each sandbox. Null on an adjustment.'),
            ('line', 'Position of the entry in its event, from 1.'),
            ('kind', 'compute (a session''s share), idle (held by no session), correction, true_up (lifts our total to the provider''s) or adjustment (posted by finance).'),
            ('user_id', 'Who is charged.'),
            ('session_id', 'The session charged, unique within its user. Null for idle time.'),
            ('labels', 'The session''s labels, or for idle time the last holder''s, as a JSON object.'),
            ('period_start', 'When the usage began. On a correction or adjustment, the start of the period that it is for.'),
            ('period_end', 'When the usage ended.'),
            ('booked_at', 'When the event first entered the usage stream. Survives replay, archive and import.'),
            ('running_ms', 'Running time charged, in milliseconds. A correction can take time back.'),
            ('amount_micros', 'Amount in millionths of a US dollar. Negative is a credit.'),
            ('amount_usd', 'amount_micros in US dollars, exactly.'),
            ('vcpus', 'The whole sandbox''s virtual CPUs. Null on an adjustment.'),
            ('memory_mb', 'The whole sandbox''s memory in MiB. Null on an adjustment.'),
            ('usd_per_hour', 'The whole sandbox''s rate when it was metered. Null on an adjustment.'),
            ('adjustment_id', 'The adjustment''s own ID. Null on other kinds.'),
            ('origin', 'What posted the adjustment: manual or reprice. Null on other kinds.'),
            ('reason', 'Why the adjustment was posted. Null on other kinds.'),
            ('state', 'running, paused or destroyed, as of the latest reading.'),
            ('reported_micros', 'The provider''s own latest figure for the sandbox, in millionths of a US dollar. Null if it gave none.'),
            ('reported_usd', 'reported_micros in US dollars, exactly.'),
            ('last_seq', 'Number of the latest reading.'),
            ('day', 'UTC day on which the usage happened.'),
            ('month', 'First day of the UTC month in which the usage happened.'),
            ('vcpu_seconds', 'Running seconds times virtual CPUs.'),
            ('gib_seconds', 'Running seconds times GiB of memory.'),
            ('difference_micros', 'amount_micros less reported_micros: positive where we charged more than the provider reports.'),
            ('difference_usd', 'difference_micros in US dollars, exactly.'),
            ('stream_seq', 'Sequence of the message in the usage stream.'),
            ('settled_through', 'Every event that entered the stream up to this time, by the NATS server''s clock, is in the ledger. Null until a settler has run.'),
            ('problem', 'What is missing or does not add up.'),
            ('payload', 'The message, byte for byte.'),
            ('payload_text', 'payload as text, with NUL and non-ASCII bytes as octal escapes.'),
            ('subject', 'The NATS subject of the message.'),
            ('stored_at', 'When the stream stored the message.')
        ) AS meanings (name, meaning) ON meanings.name = a.attname
        WHERE c.relnamespace = 'ledger'::regnamespace AND c.relkind = 'v'
    LOOP
        EXECUTE format('COMMENT ON COLUMN ledger.%I.%I IS %L', col.relname, col.attname, col.meaning);
    END LOOP;
END
$$;
COMMENT ON COLUMN ledger.invoice_lines.month IS 'First day of the UTC month of booked_at.';
COMMENT ON COLUMN ledger.status.stream_seq IS 'Sequence of the last message of the usage stream that was settled, dropped as a repeat or rejected.';
COMMENT ON COLUMN ledger.status.stored_at IS 'When the stream stored the message at stream_seq. A recreated or restored stream has another time there.';
COMMENT ON COLUMN ledger.rejected_events.reason IS 'Why the message was not settled.';
