# Example Prometheus alert rules. docs/runbook.md says what to do about each.
# They assume the scrape jobs sandmeter-consumer and sandmeter-settler.
groups:
  - name: sandmeter
    rules:
      - alert: SandmeterNoConsumer
        expr: absent(up{job="sandmeter-consumer"} == 1)
        for: 2m
        labels: {severity: page}
        annotations: {summary: "No consumer is up, so no command runs and no idle sandbox is paused."}
      - alert: SandmeterNoSettler
        expr: absent(up{job="sandmeter-settler"} == 1)
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "No settler is up, so the ledger is falling behind."}
      - alert: SandmeterQueueStuck
        expr: max(sandmeter_queue_age_seconds) > 30
        for: 2m
        labels: {severity: page}
        annotations: {summary: "A command has waited {{ $value | humanizeDuration }} for a consumer."}
      - alert: SandmeterOlderConsumer
        expr: max(sandmeter_older_consumers) > 0
        for: 10m
        labels: {severity: page}
        annotations: {summary: "A consumer of an older release is alive. It holds the newer ones back, or fails the commands that it takes."}
      - alert: SandmeterStoreFull
        expr: max(sandmeter_store_full) > 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: "NATS has no room. A consumer's /readyz says what is full."}
      - alert: SandmeterResultsFilling
        expr: max(sandmeter_command_store_bytes{part="results"} / sandmeter_command_store_limit_bytes{part="results"}) > 0.7
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "Results take over 70% of their room. At 81% the heaviest users are refused."}
      - alert: SandmeterReadingsUnsent
        expr: max(min_over_time(sandmeter_unsent_readings[5m])) > 100
        labels: {severity: page}
        annotations: {summary: "Readings are not reaching the usage stream. New sessions are refused."}
      - alert: SandmeterOutcomesUnknown
        expr: sum(rate(sandmeter_commands_total{outcome="outcome_unknown"}[15m])) / sum(rate(sandmeter_commands_total[15m])) > 0.01
        labels: {severity: page}
        annotations: {summary: "Over 1% of commands end with an unknown outcome."}
      - alert: SandmeterE2BFailing
        expr: sum(rate(sandmeter_acquisitions_total{provider="e2b",outcome="failure"}[5m])) / sum(rate(sandmeter_acquisitions_total{provider="e2b"}[5m])) > 0.1
        for: 5m
        labels: {severity: page}
        annotations: {summary: "E2B is failing acquisitions, and nothing stands behind it."}
      - alert: SandmeterFallingBack
        expr: sum(rate(sandmeter_fallbacks_total[10m])) / sum(rate(sandmeter_acquisitions_total{provider="miosa"}[10m])) > 0.05
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "Over 5% of MIOSA's sessions fall back to E2B."}
      - alert: SandmeterSlowAcquire
        expr: histogram_quantile(0.95, sum by (le, provider) (rate(sandmeter_acquire_seconds_bucket[10m]))) > 20
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "One in twenty sessions waits over 20 s for a sandbox on {{ $labels.provider }}."}
      - alert: SandmeterUsageReadsFailing
        expr: sum(rate(sandmeter_usage_read_failures_total[15m])) > 0.1
        for: 30m
        labels: {severity: ticket}
        annotations: {summary: "MIOSA's own figures cannot be read. Metering goes on, without true-ups."}
      - alert: SandmeterBackgroundFailing
        expr: sum by (provider, work) (rate(sandmeter_background_failures_total{work=~"pause|destroy|renew|sweep"}[10m])) > 0
        for: 20m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.work }} keeps failing at {{ $labels.provider }}."}
      - alert: SandmeterCheckpointsFailing
        expr: sum(rate(sandmeter_checkpoints_total{outcome=~"store_full|failed"}[10m])) > 0
        for: 20m
        labels: {severity: ticket}
        annotations: {summary: "Checkpoints keep failing, so a fallback would restore old files. Run sandmeter doctor."}
      - alert: SandmeterStraySandboxes
        expr: max by (provider) (sandmeter_stray_sandboxes) > 0
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "Sandboxes at {{ $labels.provider }} bear our mark, but we have no record of making them."}
      - alert: SandmeterClockOff
        expr: max by (clock) (abs(sandmeter_clock_offset_seconds)) > 5
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "The {{ $labels.clock }} clock is {{ $value | humanizeDuration }} from NATS's."}
      - alert: SandmeterLedgerBehind
        expr: min(sandmeter_settler_lag_seconds) > 300
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "The ledger is {{ $value | humanizeDuration }} behind."}
      - alert: SandmeterEventsRejected
        expr: max(delta(sandmeter_settler_rejected_events[1h])) > 0
        labels: {severity: ticket}
        annotations: {summary: "Usage events were rejected; see ledger.rejected_events."}
      - alert: SandmeterLedgerGaps
        expr: max(sandmeter_settler_gaps) > 0
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "Some sandboxes' readings are missing or do not add up; see ledger.gaps."}
