# docs/monitoring.md says what to do about each alert. rules_test.yml tests them.
groups:
  - name: casi-runs
    rules:
      # Every replica reports the same ledger, so these gauges are never summed.
      - record: run:casi_budget_remaining_calls:min
        expr: min by (job, run) (casi_budget_remaining_calls)
      - record: run:casi_budget_spent_calls:deriv15m
        expr: deriv((max by (job, run) (casi_budget_spent_calls))[15m:])

      # A finished run keeps its budget, so both of these ask that the run is still spending.
      - alert: CasiBudgetLow
        expr: >
          run:casi_budget_remaining_calls:min / max by (job, run) (casi_budget_total_calls) < 0.1
          and run:casi_budget_spent_calls:deriv15m > 0
        labels: { severity: warning }
        annotations:
          summary: Run {{ $labels.run }} has {{ $value | humanizePercentage }} of its budget left.
      - alert: CasiBudgetRunningOut
        expr: run:casi_budget_remaining_calls:min / (run:casi_budget_spent_calls:deriv15m > 0) < 7200
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Run {{ $labels.run }} runs out of budget in {{ $value | humanizeDuration }}.
      # increase() would miss a run's first failures, with which its series begins.
      - record: run:casi_run_failures:count10m
        expr: >
          sum by (job, run, status) (
            last_over_time(casi_run_failures_total[10m])
            - last_over_time(casi_run_failures_total[1h] offset 10m)
            or last_over_time(casi_run_failures_total[10m])
          )
      # Groups are refused as soon as one cannot be paid for, which is usually above zero.
      - alert: CasiBudgetExhausted
        expr: run:casi_run_failures:count10m{status="budget"} > 0
        labels: { severity: critical }
        annotations:
          summary: Groups of run {{ $labels.run }} are refused, because its budget cannot pay.
      - alert: CasiGroupsFailing
        expr: run:casi_run_failures:count10m{status!="budget"} >= 10
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: Groups of run {{ $labels.run }} keep ending as {{ $labels.status }}.
      - alert: CasiBudgetRestored
        expr: sum by (job) (increase(casi_budgets_restored_total[1h])) > 0
        labels: { severity: warning }
        annotations:
          summary: Redis lost a budget, and a replica put back the last figures that it saw.

  - name: casi-credit
    rules:
      - record: casi:projection_errors_past_rounding:total
        expr: casi_projection_error_count - ignoring (le) casi_projection_error_bucket{le="1e-09"}
      - record: casi:efficiency_errors_past_rounding:total
        expr: casi_efficiency_error_count - ignoring (le) casi_efficiency_error_bucket{le="1e-09"}

      # A finished run keeps its last agreement, so this asks that the run is still training.
      - alert: CasiAgreementLow
        expr: >
          avg by (job, run) (casi_reward_agreement) < 0.1
          and sum by (job, run) (rate(casi_offsets_total[20m])) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: The values of run {{ $labels.run }} do not predict its rewards.
      - alert: CasiProjectionError
        expr: sum by (job, kind) (increase(casi:projection_errors_past_rounding:total[1h])) > 0
        labels: { severity: critical }
        annotations:
          summary: Advantages broke the {{ $labels.kind }} constraint by more than 1e-9.
      - alert: CasiEfficiencyError
        expr: sum by (job) (increase(casi:efficiency_errors_past_rounding:total[1h])) > 0
        labels: { severity: critical }
        annotations:
          summary: Shapley credits missed their rollout's value by more than 1e-9 of it.

  - name: casi-service
    rules:
      - alert: CasiDown
        expr: absent(up{job="casi"} == 1)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No replica answers Prometheus.
      - alert: CasiEvaluatorFailing
        expr: >
          sum by (job, evaluator) (rate(casi_evaluator_failures_total[5m]))
          / sum by (job, evaluator) (rate(casi_evaluator_calls_total[5m])) > 0.05
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.evaluator }} fail."
      # A run that keeps to its quota has some calls turned away too, but makes most of them.
      - alert: CasiRateLimited
        expr: >
          sum by (job, evaluator) (rate(casi_evaluator_deferrals_total[3m])) > 0
          unless sum by (job, evaluator) (rate(casi_evaluator_deferrals_total[3m]))
          < 9 * sum by (job, evaluator) (rate(casi_evaluator_calls_total[3m]))
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.evaluator }} keeps turning nearly all calls away."
      - alert: CasiCertificateExpiring
        expr: >
          min by (job, certificate) (casi_certificate_expiry_timestamp_seconds) - time()
          < 14 * 86400
        labels: { severity: warning }
        annotations:
          summary: The {{ $labels.certificate }} certificate expires in {{ $value | humanizeDuration }}.
      - alert: CasiRedisDown
        expr: count by (job) (casi_redis_up == 0)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} of the replicas cannot use Redis."
      - alert: CasiRedisErrors
        expr: sum by (job, reason) (rate(casi_redis_errors_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Redis commands keep failing ({{ $labels.reason }}).
