DROP VIEW ledger.variance, ledger.entries, ledger.sandbox_totals, ledger.session_totals, ledger.daily_totals,
    ledger.invoice_lines, ledger.provider_months, ledger.status, ledger.gaps, ledger.rejected_events;
