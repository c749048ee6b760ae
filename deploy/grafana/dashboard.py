"""Prints the dashboard. `make dashboard` writes it to casi.json, which is what Grafana loads.

Counters are summed over replicas. Budget gauges never are: every replica reports the same ledger.
"""

from __future__ import annotations

import itertools

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import (
    BigValueGraphMode,
    BigValueTextMode,
    DataSourceRef,
    VizOrientation,
)
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DataTransformerConfig,
    Threshold,
    ThresholdsMode,
    VariableOption,
    VariableRefresh,
)
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
ALL = '{job="$job"}'
RUNS = '{job="$job", run=~"$run"}'
EVALUATORS = '{job="$job", evaluator=~"$evaluator"}'
RUNS_AND_EVALUATORS = '{job="$job", run=~"$run", evaluator=~"$evaluator"}'

CALLS = f"casi_evaluator_calls_total{RUNS_AND_EVALUATORS}"
SAVED = f"casi_calls_saved_total{RUNS_AND_EVALUATORS}"
LEFT = f"min by (run) (casi_budget_remaining_calls{RUNS})"
TOTAL = f"max by (run) (casi_budget_total_calls{RUNS})"
SPENT = f"max by (run) (casi_budget_spent_calls{RUNS})"
# The ledger's own slope, which is right even when a run or a replica is younger than the window.
PACE = f"clamp_min(deriv(({SPENT})[$window:]), 0)"


def rate(counter: str, by: str = "") -> str:
    return f"sum by ({by}) (rate({counter}[$__rate_interval]))"


def counted(counter: str, by: str) -> str:
    """Exactly what a counter with a `process` label counted in the dashboard's time range.

    increase() extrapolates, and misses what a series had counted before its first scrape, which
    for a short run is everything. A process's own series starts from zero and is never reset.
    """
    now = f"last_over_time({counter}[$__range])"
    before = f"last_over_time({counter}[1h] offset $__range)"
    by_series = f"({now} - {before}) or {now}"
    return f'sum by ({by}) (label_replace({by_series}, "team", "$1", "run", "([^/]+)/.*"))'


def quantile(share: float, histogram: str, by: str = "", among: str = ALL) -> str:
    buckets = rate(f"{histogram}_bucket{among}", f"le, {by}" if by else "le")
    return f"histogram_quantile({share}, {buckets})"


def queries(legends: dict[str, str]) -> list[prometheus.Dataquery]:
    return [
        prometheus.Dataquery().ref_id(chr(ord("A") + index)).legend_format(legend).expr(expression)
        for index, (legend, expression) in enumerate(legends.items())
    ]


def figure(
    title: str, unit: str, description: str, expression: str, *, red_below: float | None = None
) -> stat.Panel:
    """One number for each run."""
    steps = [Threshold(color="text")]
    if red_below is not None:
        steps = [Threshold(color="red"), Threshold(value=red_below, color="green")]
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .targets([query.instant() for query in queries({"{{run}}": expression})])
        .unit(unit)
        .thresholds(dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .text_mode(BigValueTextMode.VALUE_AND_NAME)
        .graph_mode(BigValueGraphMode.NONE)
        .orientation(VizOrientation.HORIZONTAL)
        .span(4)
        .height(6)
    )


def spending(title: str, description: str, *labels: str) -> table.Panel:
    """A row for each combination of the labels that made calls."""
    [query] = queries({"": f"{counted(CALLS, ', '.join(labels))} > 0"})
    columns = {
        "excludeByName": {"Time": True},
        "indexByName": {name: index for index, name in enumerate([*labels, "Value"])},
        "renameByName": {"Value": "calls"},
    }
    return (
        table.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .targets([query.instant().format(PromQueryFormat.TABLE)])
        .with_transformation(DataTransformerConfig(id_val="organize", options=columns))
        .unit("locale")
        .span(12)
        .height(8)
    )


def graph(title: str, unit: str, description: str, legends: dict[str, str]) -> timeseries.Panel:
    return (
        timeseries.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .targets([query.range() for query in queries(legends)])
        .unit(unit)
        .min(0)
        .legend(common.VizLegendOptions().show_legend(True))
        .span(8)
        .height(7)
    )


# A run that has made no call, or saved none, may have only one of the two series.
NEEDED = (
    f'label_replace({counted(SAVED, "run")}, "part", "saved", "", "") or {counted(CALLS, "run")}'
)

SPENDING = [
    spending(
        "Who spent what",
        "The evaluator calls that each run made in the time range, with or without a budget.",
        "team",
        "run",
        "evaluator",
    ),
    spending("Calls by team", "The same, added up over each team's runs.", "team", "evaluator"),
]

BUDGETS = [
    figure("Calls left", "locale", "The run's allowance, less the calls charged.", LEFT),
    figure(
        "Budget left",
        "percentunit",
        "Calls left, as a share of the allowance.",
        f"{LEFT} / clamp_min({TOTAL}, 1)",
        red_below=0.1,
    ),
    figure("Calls an hour", "short", "Calls charged, over the pace window.", f"3600 * {PACE}"),
    figure(
        "Runs out in",
        "s",
        "At the present pace. A run that is not spending shows infinity.",
        f"({LEFT} == 0) or {LEFT} / {PACE}",
        red_below=7200,
    ),
    figure(
        "Calls saved",
        "locale",
        "Subset values needed, less calls made, in the time range.",
        counted(SAVED, "run"),
    ),
    figure(
        "Share saved",
        "percentunit",
        "Calls saved, as a share of the subset values needed in the time range.",
        f"{counted(SAVED, 'run')} / (sum by (run) ({NEEDED}) > 0)",
    ),
]

CALL_PANELS = [
    graph(
        "Budgets",
        "short",
        "Each run's allowance, and the calls charged to it.",
        {"{{run}} allowance": TOTAL, "{{run}} spent": SPENT},
    ),
    graph(
        "Calls by backend and evaluator",
        "ops",
        "Evaluator calls dispatched, failed and repeated ones included.",
        {"{{backend}} {{evaluator}}": rate(CALLS, "backend, evaluator")},
    ),
    graph(
        "Cache hit rate",
        "percentunit",
        "Hits, as a share of look-ups in each tier.",
        {
            "{{tier}}": rate('casi_cache_lookups_total{job="$job", outcome="hit"}', "tier")
            + f" / ({rate(f'casi_cache_lookups_total{ALL}', 'tier')} > 0)"
        },
    ),
]

CREDIT_PANELS = [
    graph(
        "Agreement with the reward",
        "none",
        "How well what a turn added has lately predicted the reward. Near 0 or below it, the "
        "values say nothing about the reward, and a trainer stops applying their shifts.",
        {"{{run}}": f"avg by (run) (casi_reward_agreement{RUNS})"},
    )
    .min(-1)
    .max(1)
    .span(24),
    graph(
        "Projection and efficiency errors",
        "sci",
        "The upper edge of the worst group's bucket. Rounding stays at or below 1e-9.",
        {
            "{{kind}}": quantile(1, "casi_projection_error", "kind"),
            "efficiency": quantile(1, "casi_efficiency_error"),
        },
    ),
    graph(
        "Offsets at the bound",
        "percentunit",
        "The share of actions whose offset is kappa or -kappa.",
        {
            "{{run}}": f"{rate(f'casi_offsets_at_bound_total{RUNS}', 'run')}"
            f" / ({rate(f'casi_offsets_total{RUNS}', 'run')} > 0)"
        },
    ),
    graph(
        "Flat credit, and rewards apart from it",
        "ops",
        "Groups whose actions all earn the same, and rollouts whose reward is not their value. "
        "The second is normal for an agent, which is rewarded for its answer.",
        {
            "{{run}} groups without spread": rate(f"casi_groups_without_spread_total{RUNS}", "run"),
            "{{run}} reward mismatches": rate(f"casi_reward_mismatches_total{RUNS}", "run"),
        },
    ),
]

LATENCY_PANELS = [
    graph(
        "Time by stage",
        "s",
        "For one batch of groups.",
        {
            "{{stage}} median": quantile(0.5, "casi_stage_seconds", "stage"),
            "{{stage}} p99": quantile(0.99, "casi_stage_seconds", "stage"),
        },
    ),
    graph(
        "Evaluator time",
        "s",
        "For one batch of calls to your evaluator or scorer.",
        {
            "{{evaluator}} median": quantile(
                0.5, "casi_evaluator_batch_seconds", "evaluator", EVALUATORS
            ),
            "{{evaluator}} p99": quantile(
                0.99, "casi_evaluator_batch_seconds", "evaluator", EVALUATORS
            ),
        },
    ),
    graph(
        "Groups in flight",
        "short",
        "A replica at --max-groups-in-flight makes its senders wait.",
        {"{{instance}}": f"casi_groups_in_flight{ALL}"},
    ),
]

FAILURE_PANELS = [
    graph(
        "Groups by status",
        "ops",
        "Anything but ok is an error that a client received, or a cancellation.",
        {"{{status}}": rate(f"casi_groups_total{ALL}", "status")},
    ),
    graph(
        "Failed groups by run",
        "short",
        "Groups that each run has lost on the replicas that are now running.",
        {"{{run}} {{status}}": f"sum by (run, status) (casi_run_failures_total{RUNS})"},
    ).no_value("None"),
    graph(
        "Evaluator failures",
        "ops",
        "Calls that failed, and why. Calls that were turned away are made later, and cost nothing.",
        {
            "{{evaluator}} {{reason}}": rate(
                f"casi_evaluator_failures_total{EVALUATORS}", "evaluator, reason"
            ),
            "{{evaluator}} turned away": rate(
                f"casi_evaluator_deferrals_total{EVALUATORS}", "evaluator"
            ),
        },
    ).no_value("None"),
]

REDIS_PANELS = [
    graph(
        "Replicas",
        "none",
        "Those that answer scrapes, and those that can use Redis.",
        {"up": f"sum(up{ALL})", "with Redis": f"sum(casi_redis_up{ALL})"},
    ).decimals(0),
    graph(
        "Redis faults",
        "ops",
        "Commands that failed, and budgets put back after Redis lost them.",
        {
            "{{reason}}": rate(f"casi_redis_errors_total{ALL}", "reason"),
            "budgets restored": rate(f"casi_budgets_restored_total{ALL}"),
        },
    ),
    graph(
        "Replica memory",
        "bytes",
        "Resident memory, and the size of the groups in flight.",
        {
            "{{instance}} resident": f"process_resident_memory_bytes{ALL}",
            "{{instance}} in flight": f"casi_bytes_in_flight{ALL}",
        },
    ),
]

ROWS = {
    "Spending": SPENDING,
    "Budgets": BUDGETS,
    "Evaluator calls": CALL_PANELS,
    "Credit": CREDIT_PANELS,
    "Latency": LATENCY_PANELS,
    "Failures": FAILURE_PANELS,
    "Redis and replicas": REDIS_PANELS,
}


def label_variable(label: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .datasource(SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
    )


def any_of(label: str, series: str) -> dashboard.QueryVariable:
    return (
        label_variable(label, series)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(VariableOption(text="All", value="$__all"))
    )


def build() -> dashboard.Dashboard:
    with_runs = '{__name__=~"casi_.+", job="$job"}'
    board = (
        dashboard.Dashboard("casi")
        .uid("casi")
        .time("now-6h", "now")
        .refresh("30s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
        .with_variable(label_variable("job", "casi_groups_total"))
        .with_variable(any_of("run", with_runs))
        .with_variable(any_of("evaluator", f"casi_evaluator_calls_total{ALL}"))
        .with_variable(
            dashboard.IntervalVariable("window")
            .label("pace window")
            .values("2m,15m,1h,6h")
            .current(VariableOption(text="15m", value="15m"))
        )
    )
    ids = itertools.count(1)
    for title, panels in ROWS.items():
        board.with_row(dashboard.Row(title).id(next(ids)))
        for panel in panels:
            board.with_panel(panel.id(next(ids)))
    return board


if __name__ == "__main__":
    print(JSONEncoder(indent=2, sort_keys=True).encode(build().build()))
