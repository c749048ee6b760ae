# docs/monitoring.md says what to do about each alert. rules_test.yml tests them.
groups:
  - name: casi-budgets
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
      # Groups are refused as soon as one cannot be paid for, which is usually above zero.
      - alert: CasiBudgetExhausted
        expr: sum by (job) (increase(casi_groups_total{status="budget"}[10m])) > 0
        labels: { severity: critical }
        annotations:
          summary: Groups are being refused because a run's budget cannot pay for them.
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
      - alert: CasiGroupsFailing
        expr: >
          sum by (job, status) (rate(casi_groups_total{status=~"evaluator|unavailable|internal"}[5m]))
          / on (job) group_left sum by (job) (rate(casi_groups_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of groups end as {{ $labels.status }}."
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
