"""Which actions added nothing, and the rollouts that have the most of them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from casi.audit.rollouts import EXAMPLES, CaseRollout, Rollouts, highest

Kinds = dict[str, NDArray[np.bool_]]
"""By action, whether it is of each kind that `measures.ActionKinds` describes."""


@dataclass(frozen=True)
class WastefulRollout:
    group: str
    query: str
    rollout: str
    """Its line in a log, or its index in its group."""
    actions: list[str]
    wasted: list[bool]


def action_kinds(rollouts: Rollouts) -> Kinds:
    of_action, rounding = rollouts.of_action, rollouts.tolerance[rollouts.of_action]
    wasted = rollouts.credits["loo"] <= rounding
    gains = np.where(wasted, -1, rollouts.turns)
    last_gain = np.maximum.reduceat(gains, rollouts.starts)[of_action]
    return {
        "wasted": wasted,
        "late": (last_gain >= 0) & (rollouts.turns > last_gain),
        "duplicate": rollouts.by_action(list(map(_duplicates, rollouts.rows))) > 0,
        "empty": np.array([not len(each.keys) for row in rollouts.rows for each in row.actions]),
        "harmful": rollouts.credits["shapley"] < -rounding,
    }


def most_wasteful(
    rollouts: Rollouts, wasted: NDArray[np.bool_], earlier: list[WastefulRollout]
) -> list[WastefulRollout]:
    """Among these rollouts, of which each group gives one, and the `earlier` ones."""
    found = list(earlier)
    for index in highest(rollouts.sums(wasted), rollouts.groups):
        row, own = rollouts.rows[index], wasted[rollouts.of_action == index].tolist()
        group, labels = row.case.group, list(map(row.label, range(len(own))))
        name = row.case.entry.rollout_label(row.number)
        found.append(WastefulRollout(group.id, group.query, name, labels, own))
    return sorted(found, key=lambda each: -sum(each.wasted))[:EXAMPLES]


def _duplicates(row: CaseRollout) -> list[bool]:
    firsts: dict[frozenset[str], int] = {}
    found = (frozenset(map(str, action.keys)) for action in row.actions)
    return [bool(keys) and firsts.setdefault(keys, i) < i for i, keys in enumerate(found)]
