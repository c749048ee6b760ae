"""Scales a step's shifts: by trust, and into the unit of advantages that were not standardised."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from casi.results import Result, RolloutResult


class Units:
    """What standardising would have divided each group's advantages by."""

    def __init__(self) -> None:
        self._usual = 1.0  # until rewards differ; most are of about this size

    def of(self, advantages: Sequence[Sequence[float]]) -> list[float]:
        """A group with equal rewards has no unit, and takes the mean of the last step with any."""
        spreads = [
            float(np.std(each, ddof=1)) if len(set(each)) > 1 else 0.0 for each in advantages
        ]
        if any(spreads):
            self._usual = sum(spreads) / len(spreads)
        return [spread or self._usual for spread in spreads]


def scaled(result: Result, trusts: Sequence[NDArray[np.float64]], unit: float) -> Result:
    """`trusts` has an array by action for each rollout."""
    rollouts = [_scaled(r, unit * trust) for r, trust in zip(result.rollouts, trusts, strict=True)]
    return dataclasses.replace(result, rollouts=rollouts)


def _scaled(rollout: RolloutResult, factors: NDArray[np.float64]) -> RolloutResult:
    if (factors == 1).all():
        return rollout
    shifts = rollout.advantages - rollout.base_advantage
    return dataclasses.replace(rollout, advantages=rollout.base_advantage + factors * shifts)
