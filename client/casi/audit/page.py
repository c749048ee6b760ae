"""The report as one HTML page, which has no script and loads nothing."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import jinja2

from casi.audit import tables
from casi.audit.bootstrap import Interval
from casi.audit.explanation import READABLE_ACTIONS, Explanation
from casi.audit.report import AuditReport


@dataclass(frozen=True)
class Axis:
    """Places numbers between its first and last tick."""

    ticks: list[float]

    @classmethod
    def covering(cls, numbers: Iterable[float | Interval], anchor: float = 0.0) -> Axis:
        """The numbers and `anchor`, in round steps."""
        ends = [anchor]
        for each in numbers:
            points = (each.estimate, each.low, each.high) if isinstance(each, Interval) else (each,)
            ends += filter(math.isfinite, points)
        low, high = min(ends), max(ends)
        if high - low < max(1e-300, anchor / 10):
            low, high = 0.0, 1.0
        unit = 10 ** math.floor(math.log10((high - low) / 5))
        step = next(unit * n for n in (1, 2, 5, 10) if 5.001 * unit * n >= high - low)
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return cls([step * n for n in range(first, last + 1)])

    def across(self, number: float) -> float:
        """In percent, from the left."""
        return round(100 * (number - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)

    def down(self, number: float) -> float:
        """In percent, from the top."""
        return round(100 - self.across(number), 2)


def render_page(report: AuditReport) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("casi.audit"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["finite"] = math.isfinite
    environment.filters |= {"axis": Axis.covering, "rule_name": tables.rule_name}
    page = environment.get_template("page.html").render(
        report=report,
        scope=tables.scope(report),
        findings=tables.findings(report),
        advice=tables.advice(report.recommendation),
        tables=tables.tables(report),
        refusals=tables.refusals(report.errors),
        subsets=_subsets(report.example) if report.example else [],
    )
    # A file's name can hold bytes that are not UTF-8.
    return page.encode(errors="backslashreplace").decode()


def _subsets(example: Explanation) -> list[tuple[list[bool], float]]:
    """Each subset's members and value, by size. Of many actions, only the smallest and largest."""
    count, values = len(example.actions), example.subset_values or []
    sizes = range(1, count + 1) if count <= READABLE_ACTIONS else (1, count - 1, count)
    masks = sorted((m for m in range(len(values)) if m.bit_count() in sizes), key=int.bit_count)
    return [([bool(mask >> i & 1) for i in range(count)], values[mask]) for mask in masks]
