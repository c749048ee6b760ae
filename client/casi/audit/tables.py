"""A report as tables of text, for the terminal and the page alike."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from casi.audit.interactions import Pair
from casi.audit.report import Report
from casi.audit.study import REFERENCE
from casi.bootstrap import Interval

_ERRORS_SHOWN = 10


@dataclass(frozen=True)
class Figure:
    """A number and its interval, as text."""

    estimate: str
    ends: tuple[str, ...] = ()


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | Figure]]


def number(interval: Interval, spec: str = ".4f") -> Figure:
    if math.isnan(interval.estimate):
        return Figure("-")
    low, high = format(interval.low, spec), format(interval.high, spec)
    return Figure(format(interval.estimate, spec), () if low == high else (low, high))


def share(interval: Interval) -> Figure:
    return number(interval, ".1%")


def amount(interval: Interval, digits: int = 4) -> Figure:
    """In the unit of value, which may be far from 1."""
    is_ordinary = interval.estimate == 0 or 1e-3 <= abs(interval.estimate) < 1e6
    return number(interval, f".{digits}f" if is_ordinary else f".{digits - 1}e")


def rule_name(rule: str) -> str:
    if rule == REFERENCE:
        return "shapley, your reference"
    return f"shapley, {rule}" if rule.startswith("pr_") else rule


def scope(report: Report) -> str:
    options = ", ".join(f"{name} {value}" for name, value in report.options.items())
    return (
        f"Groups: {report.groups:,} ({report.groups_without_reward:,} with no reward). Rollouts: "
        f"{report.rollouts:,}. Calls to {report.evaluator}: {report.evaluator_calls:,}. Options: "
        f"{options}. Ranges are 95% intervals from a bootstrap over groups."
    )


def refusals(errors: list[str]) -> list[str]:
    lines = [f"Left out: {error}" for error in errors[:_ERRORS_SHOWN]]
    if more := len(errors) - len(lines):
        lines.append(f"{more:,} more were left out; --json lists them all.")
    return lines


def tables(report: Report) -> dict[str, Table]:
    """By name, in the order of reading. Those with no rows are left out."""
    every = {
        "agreement": _agreement(report),
        "sizes": _sizes(report),
        "games": _games(report),
        "pairs": _pairs(report),
        "actions": _actions(report),
        "shaping": _shaping(report),
    }
    return {name: table for name, table in every.items() if table.rows}


def _agreement(report: Report) -> Table:
    costs = report.calls_per_rollout
    return Table(
        f"Agreement with shapley under {report.verdict.backend}",
        "The cosine compares a rollout's centred credits. Undefined counts rollouts / whole "
        "groups where a rule finds all actions equal.",
        ["Rule", "Calls", "Median cosine", "Agreeing", "Undefined"],
        [
            [
                rule_name(rule),
                Figure(f"{costs[rule]:,.1f}".removesuffix(".0") if rule in costs else "-"),
                number(each.median_cosine),
                share(each.agreeing),
                Figure(f"{each.undefined_rollouts:,} / {each.median_cosine.undefined_groups:,}"),
            ]
            for rule, each in report.agreement.items()
        ],
    )


def _sizes(report: Report) -> Table:
    columns = [each.by_size for each in report.agreement.values()]
    return Table(
        "Agreement by the size of the subset joined",
        "The median cosine with what each action adds to a subset of that size. Another game is "
        "compared at the same size.",
        ["Size", *map(rule_name, report.agreement)],
        [
            [
                str(size),
                *(number(c[size], ".2f") if size < len(c) else Figure("-") for c in columns),
            ]
            for size in range(max(map(len, columns)))
        ],
    )


def _games(report: Report) -> Table:
    found, normalised = report.interactions, report.mean_normalised_value
    rows: list[list[str | Figure]] = [
        ["Rollouts whose actions add up", share(found.additive_rollouts)],
        ["Variance due to interactions, median", share(found.interaction_share)],
        ["Pairs that substitute", share(found.substitute_pairs)],
        ["Pairs that complement", share(found.complement_pairs)],
        ["Value of all actions, mean", amount(report.mean_value, 5)],
    ]
    if normalised:
        rows.append(["The same over the ideal ranking's (nDCG)", number(normalised, ".5f")])
    return Table(
        "How far the games are from additive",
        "The first two figures leave out rollouts where all subsets have the same value. Groups "
        f"with only those: {found.additive_rollouts.undefined_groups:,}.",
        ["Measure", ""],
        rows,
    )


def _pairs(report: Report) -> Table:
    def row(kind: str, pair: Pair) -> list[str | Figure]:
        index = Figure(f"{pair.interaction_index:+.4g}")
        return [kind, *pair.actions, f"{pair.group}, rollout {pair.rollout}", index]

    found = report.interactions
    return Table(
        "The strongest pairs",
        "By the Shapley interaction index. Substitutes are worth less together than apart, and "
        "complements more.",
        ["Kind", "Action", "With", "Group", "Index"],
        [row("substitutes", pair) for pair in found.strongest_substitutes]
        + [row("complements", pair) for pair in found.strongest_complements],
    )


def _actions(report: Report) -> Table:
    return Table(
        "Actions, by position",
        "A duplicate found the same candidates as an earlier action. A harmful one has negative "
        "credit.",
        ["Action", "Mean credit", "Duplicate", "Empty", "Harmful"],
        [
            [
                each.label,
                amount(each.mean_credit),
                *map(share, (each.duplicate, each.empty, each.harmful)),
            ]
            for each in (*report.actions_by_position, report.actions)
        ],
    )


def _shaping(report: Report) -> Table:
    columns = report.shaping
    rows: list[list[str | Figure]] = [
        ["Offsets at the bound", *(share(c.at_bound) for c in columns)]
    ]
    for beta, changes in columns[0].sign_changes.items():
        if changes.groups:
            rows.append(
                [f"Signs changed, beta {beta}", *(share(c.sign_changes[beta]) for c in columns)]
            )
    return Table(
        "What beta and kappa do",
        "Signs are counted in rollouts whose advantage is not 0.",
        ["Share of", *(f"kappa {each.kappa:g}" for each in columns)],
        rows,
    )
