-- A view cannot lose a column, so those that changed are made again, without their grants and comments.
DROP VIEW ledger.gaps, ledger.rejected_events, ledger.variance, ledger.warnings, ledger.true_ups_after_repricing, ledger.acceptances,
    ledger.statement_lines, ledger.statements, ledger.statement_entries, ledger.open_entries, ledger.late_entries, ledger.entries;
DROP TABLE ledger.repricing_sums, ledger.gap_rows, ledger.unfinished_imports, ledger.acceptance_rows,
    ledger.statement_rows, ledger.statement_members, ledger.late_events;
DROP INDEX ledger.entry_rows_adjustments_by_time;
ALTER TABLE ledger.entry_rows DROP COLUMN author;
ALTER TABLE ledger.sandbox_sums DROP COLUMN charged_until, DROP COLUMN true_up_seq;
ALTER TABLE ledger.rejections DROP COLUMN for_month;
ALTER TABLE ledger.stream_position DROP COLUMN needs_newer_settler;

CREATE VIEW ledger.entries AS
SELECT provider, sandbox_id, seq, line, kind, user_id, session_id, labels,
       period_start, period_end, booked_at, running_ms, amount_micros, amount_micros * 0.000001 AS amount_usd,
       vcpus, memory_mb, usd_per_hour::numeric AS usd_per_hour, adjustment_id, origin, reason
FROM ledger.entry_rows;

CREATE VIEW ledger.variance AS
SELECT provider, sandbox_id, user_id, state, amount_micros, amount_usd, reported_micros, reported_usd,
       amount_micros - reported_micros AS difference_micros, amount_usd - reported_usd AS difference_usd
FROM ledger.sandbox_totals
WHERE abs(amount_micros - reported_micros) > 10000;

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
