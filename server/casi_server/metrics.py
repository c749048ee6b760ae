"""Every metric that the server exports. docs/monitoring.md says how to read them."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event
from typing import Any

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics, start_http_server

from casi.results import Budget

MAX_RUN_LABELS = 1000
OTHER_RUNS = "(other)"
LAST_SCRAPE_SECONDS = 20
# Prometheus misses a restart if a counter has passed its old value by the next scrape, so each
# process counts calls in series of its own.
PROCESS = secrets.token_hex(4)

disable_created_metrics()  # type: ignore[no-untyped-call]

_BY_GAME = ["backend", "evaluator", "run", "process"]
_ROUNDING = (1e-15, 1e-12, 1e-9, 1e-6, 1e-3)
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10, 60, 300)

evaluator_calls = Counter("casi_evaluator_calls", "Evaluator calls dispatched.", _BY_GAME)
calls_saved = Counter("casi_calls_saved", "Subset values needed, less calls made.", _BY_GAME)
evaluator_failures = Counter(
    "casi_evaluator_failures", "Evaluator calls that failed.", ["evaluator", "reason"]
)
evaluator_deferrals = Counter(
    "casi_evaluator_deferrals", "Calls that were turned away, to be made later.", ["evaluator"]
)
evaluator_batch_seconds = Histogram(
    "casi_evaluator_batch_seconds", "Time for one batch.", ["evaluator"], buckets=_SECONDS
)

groups = Counter("casi_groups", "Groups answered.", ["status"])
run_failures = Counter(
    "casi_run_failures", "Valid groups that failed.", ["run", "status", "process"]
)
groups_without_spread = Counter(
    "casi_groups_without_spread", "Groups whose credits were equal within every rollout.", ["run"]
)
reward_mismatches = Counter(
    "casi_reward_mismatches", "Rollouts whose reward is not the value of all actions.", ["run"]
)
reward_agreement = Gauge(
    "casi_reward_agreement", "How well what turns added has lately predicted the reward.", ["run"]
)
offsets = Counter("casi_offsets", "Offsets computed, one for each action.", ["run"])
offsets_at_bound = Counter("casi_offsets_at_bound", "Offsets equal to kappa or -kappa.", ["run"])
projection_error = Histogram(
    "casi_projection_error", "A group's worst breach of a constraint.", ["kind"], buckets=_ROUNDING
)
efficiency_error = Histogram(
    "casi_efficiency_error",
    "A group's worst gap between summed Shapley credits and value, relative to its largest value.",
    buckets=_ROUNDING,
)

stage_seconds = Histogram(
    "casi_stage_seconds", "Time in one stage, for a batch of groups.", ["stage"], buckets=_SECONDS
)
groups_in_flight = Gauge("casi_groups_in_flight", "Groups accepted and not yet answered.")
bytes_in_flight = Gauge("casi_bytes_in_flight", "The size of the groups in flight.")
certificate_expiry = Gauge(
    "casi_certificate_expiry_timestamp_seconds",
    "When the first of a file's certificates expires.",
    ["certificate"],
)

cache_lookups = Counter("casi_cache_lookups", "Cache entries looked up.", ["tier", "outcome"])
redis_up = Gauge("casi_redis_up", "1 while this replica can use Redis.", ["store"])
redis_errors = Counter("casi_redis_errors", "Redis commands that failed.", ["reason"])

# Every replica reports the same budgets: aggregate these with min or max, never with sum.
budget_total = Gauge("casi_budget_total_calls", "A run's allowance.", ["run"])
budget_spent = Gauge("casi_budget_spent_calls", "Calls charged to a run's budget.", ["run"])
budget_remaining = Gauge("casi_budget_remaining_calls", "Allowance less calls charged.", ["run"])
budgets_restored = Counter("casi_budgets_restored", "Budgets put back after Redis lost them.")

GROUP_STATUSES = ("ok", "invalid", "evaluator", "budget", "unavailable", "cancelled", "internal")
PROJECTION_KINDS = ("zero_sum", "bound", "action_mean")

# A labelled series does not exist until it is used, and rate() would miss its first step.
for _status in GROUP_STATUSES:
    groups.labels(_status)
for _kind in PROJECTION_KINDS:
    projection_error.labels(_kind)
for _tier in ("snapshot", "pool", "candidate"):
    for _outcome in ("hit", "miss"):
        cache_lookups.labels(_tier, _outcome)

_labelled_runs: set[str] = set()
_shown_budgets: dict[str, bool] = {}


def run_label(run: str) -> str:
    """The first `MAX_RUN_LABELS` runs get series of their own, and the rest share one."""
    if len(_labelled_runs) < MAX_RUN_LABELS:
        _labelled_runs.add(run)
    return run if run in _labelled_runs else OTHER_RUNS


def show_budget(run: str, budget: Budget | None) -> None:
    """Only the budgets that changed last have gauges: a sum of the others would mean nothing."""
    gauges = (budget_total, budget_spent, budget_remaining)
    was_shown = _shown_budgets.pop(run, False)
    if budget is not None:
        _shown_budgets[run] = True
        for gauge, calls in zip(
            gauges, (budget.total, budget.spent, budget.remaining), strict=True
        ):
            gauge.labels(run).set(calls or 0)
    elif was_shown:
        for gauge in gauges:
            gauge.remove(run)
    if len(_shown_budgets) > MAX_RUN_LABELS:
        show_budget(next(iter(_shown_budgets)), None)


def count_calls(backend: str, evaluator: str, run: str, calls: int) -> None:
    evaluator_calls.labels(backend, evaluator, run_label(run), PROCESS).inc(calls)


def count_lookups(tier: str, lookups: int, *, misses: int) -> None:
    cache_lookups.labels(tier, "hit").inc(lookups - misses)
    cache_lookups.labels(tier, "miss").inc(misses)


@contextmanager
def exporting(host: str, port: int) -> Iterator[int]:
    """Serves the metrics, and gives their port.

    If Prometheus scrapes them, the exit waits for one more scrape, or the last calls would never
    be counted.
    """
    server, _ = start_http_server(port, host)
    page: Any = server.get_app()
    scraped, stopping, scraped_last = Event(), Event(), Event()

    def app(request: dict[str, Any], respond: Any) -> Iterator[bytes]:
        done = scraped_last if stopping.is_set() else scraped
        yield from page(request, respond)
        if "HTTP_X_PROMETHEUS_SCRAPE_TIMEOUT_SECONDS" in request:
            done.set()

    server.set_app(app)
    yield server.server_port
    stopping.set()
    if scraped.is_set():
        scraped_last.wait(LAST_SCRAPE_SECONDS)
