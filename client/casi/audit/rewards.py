"""Whether the rewards agree with the credit, and where only the credit has a signal."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from casi.audit.bootstrap import Interval, mean_interval
from casi.audit.passes import Case
from casi.audit.rollouts import Rollouts
from casi.trainers.trust import TRAINER_DEFAULTS, Trust


@dataclass(frozen=True)
class TurnEvidence:
    turn: int
    share_of_shifts: float
    agreement: Interval
    trust: float
    """What a `Shaper` would have once it had seen these groups."""


@dataclass(frozen=True)
class RewardEvidence:
    """It counts only groups of several rollouts."""

    differing_groups: int
    equal_groups: int
    equal_groups_moved: int
    """GRPO learns nothing from these, and `loo` shifts some of their actions."""
    by_turn: list[TurnEvidence]
    """Empty unless rewards differ."""


class RewardSurvey:
    def __init__(self) -> None:
        self._trust = Trust()
        self._agreement: list[list[float]] = []  # by group and turn, where rewards differ
        self._equal: set[int] = set()
        self._moved: set[int] = set()
        self._shifts: Counter[int] = Counter()
        self._has_rewards = False

    def measure_groups(self, cases: list[Case]) -> None:
        for case in cases:
            result, rollouts = case.results["shapley"], case.group.rollouts
            self._trust.update([result] if len(rollouts) > 1 else [])
            if len({each.base_advantage for each in result.rollouts}) > 1:
                self._agreement.append(result.agreement.tolist())
            elif len(rollouts) > 1:
                self._equal.add(case.number)
                self._has_rewards |= any(each.reward is not None for each in rollouts)

    def measure_shifts(self, rollouts: Rollouts) -> None:
        self._moved.update(rollouts.groups[rollouts.moved("loo")].tolist())
        sizes = np.nan_to_num(np.abs(rollouts.offsets("shapley", TRAINER_DEFAULTS.kappa or 1)))
        self._shifts.update(dict(enumerate(np.bincount(rollouts.turns, sizes).tolist())))

    def summarise(self) -> RewardEvidence | None:
        """None if no group has rewards to compare."""
        if not (self._agreement or self._has_rewards):
            return None
        trusts, total = self._trust.by_turn(hopeful=True), sum(self._shifts.values()) or 1.0
        by_turn = [
            TurnEvidence(
                turn,
                self._shifts[turn] / total,
                mean_interval([each[turn] for each in self._agreement if turn < len(each)]),
                float(trusts.take(turn, mode="clip")),
            )
            for turn in range(max(map(len, self._agreement), default=0))
        ]
        moved = len(self._equal & self._moved)
        return RewardEvidence(len(self._agreement), len(self._equal), moved, by_turn)
