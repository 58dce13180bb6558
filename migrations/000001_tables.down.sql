DROP TABLE ledger.stream_position, ledger.settled_events, ledger.entry_rows,
    ledger.sandbox_sums, ledger.entry_sums, ledger.rejections;
DROP FUNCTION ledger.refuse_change();
