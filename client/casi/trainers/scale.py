"""Scales a step's shifts: by trust, and into the unit of advantages that were not standardised."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from casi.results import Result, RolloutResult


def units_of_advantage(advantages: Sequence[Sequence[float]]) -> list[float]:
    """For each group, what standardising would have divided its advantages by.

    A group with equal rewards has no unit of its own, and takes the mean of the step's.
    """
    spreads = [float(np.std(each, ddof=1)) if len(set(each)) > 1 else 0.0 for each in advantages]
    mean = sum(spreads) / max(len(spreads), 1)
    return [spread or mean for spread in spreads]


def scaled(result: Result, trusts: Sequence[NDArray[np.float64]], unit: float) -> Result:
    """`trusts` has an array by action for each rollout."""
    rollouts = [_scaled(r, unit * trust) for r, trust in zip(result.rollouts, trusts, strict=True)]
    return dataclasses.replace(result, rollouts=rollouts)


def _scaled(rollout: RolloutResult, factors: NDArray[np.float64]) -> RolloutResult:
    if (factors == 1).all():
        return rollout
    shifts = rollout.advantages - rollout.base_advantage
    return dataclasses.replace(rollout, advantages=rollout.base_advantage + factors * shifts)
