"""Stacks the results of like rollouts, so that each measure is one array operation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from casi.audit.games import Floats, marginals_by_size
from casi.audit.passes import Case
from casi.audit.study import REFERENCE
from casi.groups import Action


@dataclass(frozen=True)
class Row:
    """One rollout of a case."""

    case: Case
    index: int

    @property
    def actions(self) -> Sequence[Action]:
        return self.case.group.rollouts[self.index].actions

    def label(self, position: int) -> str:
        return self.actions[position].key or f"action {position}"


@dataclass(frozen=True)
class Batch:
    """Rollouts with the same number of actions, at least one, and answers from the same rules.

    Credits and tables are divided by each rollout's `scale`, its largest number, so that the unit
    of value matters to no tolerance and no square overflows.
    """

    rows: list[Row]
    groups: NDArray[np.intp]
    scale: Floats
    credits: dict[str, Floats]
    """By rule: (rollouts, actions)."""
    tables: dict[str, Floats]
    """By rule, where it has them: (rollouts, 2**actions)."""
    base_advantages: Floats
    offsets: dict[float, Floats]
    """By kappa: (rollouts, actions)."""


def batches(cases: list[Case]) -> Iterator[Batch]:
    alike: dict[Hashable, list[Row]] = defaultdict(list)
    for case in cases:
        for index, result in enumerate(case.results["shapley"].rollouts):
            if count := len(result.credits):
                tables = result.subset_values is not None, index in case.reference
                alike[count, tuple(case.results), tables].append(Row(case, index))
    return map(_stack, alike.values())


def _stack(rows: list[Row]) -> Batch:
    credits, tables = {}, {}
    for rule in rows[0].case.results:
        results = [row.case.results[rule].rollouts[row.index] for row in rows]
        credits[rule] = np.array([result.credits for result in results])
        if results[0].subset_values is not None:
            tables[rule] = np.array([result.subset_values for result in results])
    shapley = [row.case.results["shapley"].rollouts[row.index] for row in rows]
    base = np.array([[result.base_advantage] for result in shapley])
    scale = _largest(np.hstack([*credits.values(), *tables.values()]))
    credits = {rule: each / scale for rule, each in credits.items()}
    tables = {rule: each / scale for rule, each in tables.items()}
    if rows[0].index in rows[0].case.reference:  # in a unit of its own, and unknown to the service
        reference = np.array([row.case.reference[row.index] for row in rows])
        tables[REFERENCE] = reference / _largest(reference)
        credits[REFERENCE] = marginals_by_size(tables[REFERENCE]).mean(axis=1)
    offsets = {
        kappa: np.array([row.case.by_kappa[kappa].rollouts[row.index].advantages for row in rows])
        - base
        for kappa in rows[0].case.by_kappa
    }
    groups = np.array([row.case.number for row in rows])
    return Batch(rows, groups, scale, credits, tables, base, offsets)


def _largest(numbers: Floats) -> Floats:
    largest = np.abs(numbers).max(axis=1, keepdims=True)
    return np.where(largest > 0, largest, 1.0)
