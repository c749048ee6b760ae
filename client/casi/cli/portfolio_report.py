"""A comparison as tables, as JSON and as a plot."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from casi.audit.bootstrap import Interval
from casi.context.comparison import MEASURES, Summary
from casi.context.rounds import Plan
from casi.errors import InvalidInputError

if TYPE_CHECKING:
    from rich.console import Console


def to_json(summaries: Sequence[Summary]) -> str:
    """An undefined number is null."""
    return msgspec.json.encode(summaries).decode()


def print_tables(out: Console, summaries: Sequence[Summary]) -> None:
    first, *others = summaries
    counts = ", ".join(f"{name} {first.means[name].groups:,}" for name in _defined(summaries))
    title = f"Means with 95% intervals. Questions counted: {counts}"
    _print_table(out, title, _defined(summaries), {each.plan: each.means for each in summaries}, "")
    if others:
        title = f"Paired differences from {_name(first.plan)}, T = {first.plan.rounds}"
        rows = {each.plan: each.differences for each in others}
        _print_table(out, title, _defined(summaries), rows, "+")


def _print_table(
    out: Console,
    title: str,
    names: list[str],
    rows: Mapping[Plan, Mapping[str, Interval]],
    sign: str,
) -> None:
    from rich.table import Table

    table = Table("scheduler", "k", "T", *names, box=None, pad_edge=False)
    for plan, intervals in rows.items():
        cells = (
            _cell(intervals[name], sign + (".3f" if name.isupper() else ".1f")) for name in names
        )
        table.add_row(plan.scheduler, str(plan.k), str(plan.rounds), *cells)
    out.print("", title, table, sep="\n")


def _cell(interval: Interval, style: str) -> str:
    ends = "" if math.isnan(interval.low) else f" [{interval.low:{style}}, {interval.high:{style}}]"
    return f"{interval.estimate:{style}}{ends}"


def plot(summaries: Sequence[Summary], path: Path) -> None:
    """A panel for each measure, against the rounds, with a line for each scheduler and k."""
    from matplotlib.figure import Figure

    names = _defined(summaries)
    lines: dict[str, list[Summary]] = {}
    for summary in sorted(summaries, key=lambda each: each.plan.rounds):
        lines.setdefault(_name(summary.plan), []).append(summary)
    figure = Figure(figsize=(3.2 * len(names) + 1.6, 3.4), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        for i, (label, points) in enumerate(lines.items()):
            shift = 0.4 * (i + 0.5) / len(lines) - 0.2  # keeps the intervals apart
            rounds = [point.plan.rounds + shift for point in points]
            means = [point.means[name] for point in points]
            (line,) = axes.plot(rounds, [mean.estimate for mean in means], "o-", label=label)
            lows, highs = [mean.low for mean in means], [mean.high for mean in means]
            axes.vlines(rounds, lows, highs, color=line.get_color())
        ticks = sorted({summary.plan.rounds for summary in summaries})
        axes.set(title=name, xlabel="rounds", xticks=ticks, xlim=(ticks[0] - 0.5, ticks[-1] + 0.5))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    try:
        figure.savefig(path, dpi=150)
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"{path}: cannot be written: {error}") from None


def _defined(summaries: Sequence[Summary]) -> list[str]:
    """Without gold answers there is no PR@T, and without passages no ECR."""
    return [name for name in MEASURES if summaries[0].means[name].groups]


def _name(plan: Plan) -> str:
    return f"{plan.scheduler}, k = {plan.k}"
