"""Scales a step's shifts: by trust, and into the unit of advantages that were not standardised."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from casi.errors import InvalidInputError
from casi.groups import Group
from casi.results import Result, RolloutResult
from casi.trainers.trust import Trust


class Scale:
    def __init__(self, trust: Trust) -> None:
        self._trust = trust
        self._usual_unit = 1.0  # until rewards differ; most are of about this size

    def applied(
        self, groups: Sequence[Group], results: Sequence[Result | None], standardised: bool
    ) -> tuple[list[RolloutResult | float], float]:
        """What each rollout trains with, and the actions' mean trust.

        A rollout whose group has no result keeps its plain advantage.
        """
        by_turn = self._trust.by_turn()
        advantages = list(map(_plain_advantages, groups))
        units = [1.0] * len(groups) if standardised else self._units(advantages)
        rollouts: list[RolloutResult | float] = []
        every: list[NDArray[np.float64]] = []
        for group, result, plain, unit in zip(groups, results, advantages, units, strict=True):
            turns = ([action.turn or 0 for action in each.actions] for each in group.rollouts)
            trusts = [by_turn.take(each, mode="clip") for each in turns]
            every += trusts
            if result is None:
                rollouts += plain
            else:
                spared = self._trust.sparing_leads(group, result, trusts)
                rollouts += map(_scaled, result.rollouts, spared, [unit] * len(spared))
        by_action = np.concatenate([[], *every])
        return rollouts, float(by_action.mean() if len(by_action) else by_turn[0])

    def _units(self, advantages: Sequence[Sequence[float]]) -> list[float]:
        """What standardising would have divided each group's advantages by.

        A group with equal rewards has no unit, and takes the mean of the last step with any.
        """
        spreads = [
            float(np.std(each, ddof=1)) if len(set(each)) > 1 else 0.0 for each in advantages
        ]
        if any(spreads):
            self._usual_unit = sum(spreads) / len(spreads)
        return [spread or self._usual_unit for spread in spreads]


def _scaled(rollout: RolloutResult, trusts: NDArray[np.float64], unit: float) -> RolloutResult:
    if unit == 1 and min(trusts.tolist(), default=1) == 1:
        return rollout
    shifts = rollout.advantages - rollout.base_advantage
    return dataclasses.replace(rollout, advantages=rollout.base_advantage + unit * trusts * shifts)


def _plain_advantages(group: Group) -> list[float]:
    given = [rollout.advantage for rollout in group.rollouts if rollout.advantage is not None]
    if len(given) < len(group.rollouts):
        raise InvalidInputError(f"group {group.id!r:.80} has a rollout with no advantage")
    return given
