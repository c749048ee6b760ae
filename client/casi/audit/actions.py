"""Which actions earn credit, and which are wasted."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from casi.audit.batches import Batch, Row
from casi.audit.samples import Samples
from casi.bootstrap import Interval


@dataclass(frozen=True)
class ActionKinds:
    """The mean Shapley credit of some actions, and the share of them that are of each kind."""

    label: str
    mean_credit: Interval
    duplicate: Interval
    """Found the same candidates as an earlier action of its rollout, in any order."""
    empty: Interval
    harmful: Interval
    """Has negative credit."""


class ActionSurvey:
    def __init__(self, samples: Samples, tolerance: float) -> None:
        self._samples = samples
        self._tolerance = tolerance
        self._labels: dict[int, str] = {}  # a position keeps its label while all rollouts agree

    def measure(self, batch: Batch) -> None:
        credits = batch.credits["shapley"]
        measures = {
            "credit": credits * batch.scale,
            "duplicate": np.array([_duplicates(row) for row in batch.rows]),
            "empty": np.array([[not len(each.keys) for each in row.actions] for row in batch.rows]),
            "harmful": credits < -self._tolerance,
        }
        for name, values in measures.items():
            self._samples.add((name, None), batch.groups, values)
            for position, column in enumerate(values.T):
                self._samples.add((name, position), batch.groups, column)
        for position in range(credits.shape[1]):
            seen = {row.label(position) for row in batch.rows}
            seen.add(self._labels.get(position, batch.rows[0].label(position)))
            self._labels[position] = seen.pop() if len(seen) == 1 else f"action {position}"

    def overall(self) -> ActionKinds:
        return self._kinds("all actions", None)

    def by_position(self) -> list[ActionKinds]:
        return [self._kinds(label, position) for position, label in self._labels.items()]

    def _kinds(self, label: str, position: int | None) -> ActionKinds:
        names = ("credit", "duplicate", "empty", "harmful")
        return ActionKinds(label, *(self._samples.mean((name, position)) for name in names))


def _duplicates(row: Row) -> list[bool]:
    found = [frozenset(map(str, action.keys)) for action in row.actions]
    return [bool(keys) and found.index(keys) < position for position, keys in enumerate(found)]
