# promtool test rules deploy/prometheus/rules_test.yml
rule_files: [rules.yml]

tests:
  - name: Two replicas report one budget, which is spent at 100 calls a minute
    interval: 1m
    input_series:
      - { series: 'casi_budget_total_calls{job="casi", instance="a", run="r"}', values: 20000x200 }
      - { series: 'casi_budget_total_calls{job="casi", instance="b", run="r"}', values: 20000x200 }
      - { series: 'casi_budget_spent_calls{job="casi", instance="a", run="r"}', values: 0+100x200 }
      - { series: 'casi_budget_spent_calls{job="casi", instance="b", run="r"}', values: 0+100x200 }
      - series: casi_budget_remaining_calls{job="casi", instance="a", run="r"}
        values: 20000-100x200
      - series: casi_budget_remaining_calls{job="casi", instance="b", run="r"}
        values: 20000-100x200
    alert_rule_test:
      - { eval_time: 75m, alertname: CasiBudgetRunningOut }
      - eval_time: 110m
        alertname: CasiBudgetRunningOut
        exp_alerts:
          - exp_labels: { job: casi, run: r, severity: warning }
            exp_annotations: { summary: Run r runs out of budget in 1h 30m 0s. }
      - { eval_time: 179m, alertname: CasiBudgetLow }
      - eval_time: 190m
        alertname: CasiBudgetLow
        exp_alerts:
          - exp_labels: { job: casi, run: r, severity: warning }
            exp_annotations: { summary: Run r has 5% of its budget left. }

  - name: A run that ended near its limit is left alone
    interval: 1m
    input_series:
      - { series: 'casi_budget_total_calls{job="casi", run="r"}', values: 1000x40 }
      - { series: 'casi_budget_spent_calls{job="casi", run="r"}', values: 0+99x10 990x29 }
      - { series: 'casi_budget_remaining_calls{job="casi", run="r"}', values: 1000-99x10 10x29 }
    alert_rule_test:
      - { eval_time: 30m, alertname: CasiBudgetLow }
      - { eval_time: 30m, alertname: CasiBudgetRunningOut }

  - name: A group is refused before and after a restart, and one budget is restored
    interval: 1m
    input_series:
      - series: casi_run_failures_total{job="casi", run="r", status="budget", process="a"}
        values: _x5 1x20 stale
      - series: casi_run_failures_total{job="casi", run="r", status="budget", process="b"}
        values: _x27 1x50
      - { series: 'casi_budgets_restored_total{job="casi"}', values: 0x4 1x80 }
    alert_rule_test:
      - { eval_time: 4m, alertname: CasiBudgetExhausted }
      - eval_time: 5m
        alertname: CasiBudgetExhausted
        exp_alerts:
          - &refused
            exp_labels: { job: casi, run: r, status: budget, severity: critical }
            exp_annotations:
              summary: Groups of run r are refused, because its budget cannot pay.
      - { eval_time: 16m, alertname: CasiBudgetExhausted }
      - { eval_time: 28m, alertname: CasiBudgetExhausted, exp_alerts: [*refused] }
      - { eval_time: 4m, alertname: CasiBudgetRestored }
      - eval_time: 5m
        alertname: CasiBudgetRestored
        exp_alerts:
          - exp_labels: { job: casi, severity: warning }
            exp_annotations:
              summary: Redis lost a budget, and a replica put back the last figures that it saw.
      - { eval_time: 70m, alertname: CasiBudgetRestored }

  - name: One group among thousands is wrong by more than rounding
    interval: 1m
    input_series:
      - { series: 'casi_projection_error_count{job="casi", kind="bound"}', values: 0+1000x80 }
      - series: casi_projection_error_bucket{job="casi", kind="bound", le="1e-09"}
        values: 0+1000x80
      - { series: 'casi_projection_error_count{job="casi", kind="zero_sum"}', values: 0+1000x80 }
      - series: casi_projection_error_bucket{job="casi", kind="zero_sum", le="1e-09"}
        values: 0+1000x4 4999+1000x75
      - { series: 'casi_efficiency_error_count{job="casi"}', values: 0+1000x80 }
      - series: casi_efficiency_error_bucket{job="casi", le="1e-09"}
        values: 0+1000x4 4999+1000x75
    alert_rule_test:
      - { eval_time: 4m, alertname: CasiProjectionError }
      - eval_time: 6m
        alertname: CasiProjectionError
        exp_alerts:
          - exp_labels: { job: casi, kind: zero_sum, severity: critical }
            exp_annotations:
              summary: Advantages broke the zero_sum constraint by more than 1e-9.
      - { eval_time: 70m, alertname: CasiProjectionError }
      - { eval_time: 4m, alertname: CasiEfficiencyError }
      - eval_time: 6m
        alertname: CasiEfficiencyError
        exp_alerts:
          - exp_labels: { job: casi, severity: critical }
            exp_annotations:
              summary: Shapley credits missed their rollout's value by more than 1e-9 of it.

  - name: One evaluator fails on one replica, and another fails rarely
    interval: 1m
    input_series:
      - series: casi_evaluator_calls_total{job="casi", instance="a", evaluator="auction", run="r"}
        values: 0+600x20
      - series: casi_evaluator_calls_total{job="casi", instance="b", evaluator="auction", run="r"}
        values: 0+600x20
      - series: casi_evaluator_failures_total{job="casi", instance="a", evaluator="auction"}
        values: _x10 300+300x10
      - { series: 'casi_evaluator_calls_total{job="casi", evaluator="judge"}', values: 0+600x20 }
      - { series: 'casi_evaluator_failures_total{job="casi", evaluator="judge"}', values: 0+6x20 }
    alert_rule_test:
      - { eval_time: 9m, alertname: CasiEvaluatorFailing }
      - eval_time: 20m
        alertname: CasiEvaluatorFailing
        exp_alerts:
          - exp_labels: { job: casi, evaluator: auction, severity: warning }
            exp_annotations: { summary: 25% of calls to auction fail. }

  - name: One run's groups keep failing, another's did once, and a third's rarely do
    interval: 1m
    input_series:
      - series: casi_run_failures_total{job="casi", run="r", status="evaluator"}
        values: 10+10x30
      - series: casi_run_failures_total{job="casi", run="once", status="unavailable"}
        values: _x3 500x30
      - series: casi_run_failures_total{job="casi", run="rarely", status="evaluator"}
        values: 1x9 2x9 3x9
    alert_rule_test:
      - { eval_time: 14m, alertname: CasiGroupsFailing }
      - eval_time: 20m
        alertname: CasiGroupsFailing
        exp_alerts:
          - exp_labels: { job: casi, run: r, status: evaluator, severity: critical }
            exp_annotations: { summary: Groups of run r keep ending as evaluator. }

  - name: One evaluator stops serving, one never served, and one is used up to its quota
    interval: 1m
    input_series:
      - { series: 'casi_evaluator_deferrals_total{job="casi", evaluator="a"}', values: 0x9 1+1x20 }
      - { series: 'casi_evaluator_calls_total{job="casi", evaluator="a"}', values: 0+99x9 891x20 }
      - { series: 'casi_evaluator_deferrals_total{job="casi", evaluator="b"}', values: 0x9 1+1x20 }
      - { series: 'casi_evaluator_deferrals_total{job="casi", evaluator="c"}', values: 0+50x30 }
      - { series: 'casi_evaluator_calls_total{job="casi", evaluator="c"}', values: 0+50x30 }
    alert_rule_test:
      - { eval_time: 14m, alertname: CasiRateLimited }
      - eval_time: 19m
        alertname: CasiRateLimited
        exp_alerts:
          - exp_labels: { job: casi, evaluator: a, severity: critical }
            exp_annotations: { summary: a keeps turning nearly all calls away. }
          - exp_labels: { job: casi, evaluator: b, severity: critical }
            exp_annotations: { summary: b keeps turning nearly all calls away. }

  - name: Two runs have values that mislead, but one has ended
    interval: 1m
    input_series:
      - { series: 'casi_reward_agreement{job="casi", instance="a", run="r"}', values: 0.12x60 }
      - { series: 'casi_reward_agreement{job="casi", instance="b", run="r"}', values: -0.1x60 }
      - { series: 'casi_offsets_total{job="casi", run="r"}', values: 0+100x60 }
      - { series: 'casi_reward_agreement{job="casi", run="ended"}', values: 0x60 }
      - { series: 'casi_offsets_total{job="casi", run="ended"}', values: 0+100x5 500x55 }
      - { series: 'casi_reward_agreement{job="casi", run="good"}', values: 0.4x60 }
      - { series: 'casi_offsets_total{job="casi", run="good"}', values: 0+100x60 }
    alert_rule_test:
      - { eval_time: 29m, alertname: CasiAgreementLow }
      - eval_time: 35m
        alertname: CasiAgreementLow
        exp_alerts:
          - exp_labels: { job: casi, run: r, severity: warning }
            exp_annotations: { summary: The values of run r do not predict its rewards. }

  - name: One replica was left with the old certificate
    interval: 1m
    input_series:
      - series: casi_certificate_expiry_timestamp_seconds{job="casi", instance="a", certificate="server"}
        values: 1210200x30
      - series: casi_certificate_expiry_timestamp_seconds{job="casi", instance="b", certificate="server"}
        values: 70000000x30
    alert_rule_test:
      - { eval_time: 9m, alertname: CasiCertificateExpiring }
      - eval_time: 20m
        alertname: CasiCertificateExpiring
        exp_alerts:
          - exp_labels: { job: casi, certificate: server, severity: warning }
            exp_annotations: { summary: The server certificate expires in 13d 23h 50m 0s. }

  - name: Redis blinks, and later goes away
    interval: 1m
    input_series:
      - { series: 'casi_redis_up{job="casi", instance="a"}', values: 1 0 1x17 0x20 }
      - { series: 'casi_redis_up{job="casi", instance="b"}', values: 1 0 1x17 0x20 }
      - series: casi_redis_errors_total{job="casi", reason="timeout"}
        values: 0 3x18 6+3x20
    alert_rule_test:
      - { eval_time: 1m, alertname: CasiRedisDown }
      - eval_time: 22m
        alertname: CasiRedisDown
        exp_alerts:
          - exp_labels: { job: casi, severity: critical }
            exp_annotations: { summary: 2 of the replicas cannot use Redis. }
      - { eval_time: 4m, alertname: CasiRedisErrors }
      - eval_time: 35m
        alertname: CasiRedisErrors
        exp_alerts:
          - exp_labels: { job: casi, reason: timeout, severity: warning }
            exp_annotations: { summary: Redis commands keep failing (timeout). }

  - name: One replica stops answering, and then the other leaves DNS
    interval: 1m
    input_series:
      - { series: 'up{job="casi", instance="a"}', values: 1 0x20 }
      - { series: 'up{job="casi", instance="b"}', values: 1x9 stale }
    alert_rule_test:
      - { eval_time: 9m, alertname: CasiDown }
      - eval_time: 12m
        alertname: CasiDown
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: No replica answers Prometheus. }
