"""Gives the shifts the unit of a trainer that does not standardise its advantages."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from casi.results import Result, RolloutResult


def in_units_of_advantage(
    results: Sequence[Result | None], advantages: Sequence[Sequence[float]]
) -> list[Result | None]:
    """Multiplies each group's shifts by what standardising would have divided its advantages by.

    A group with equal rewards has no unit of its own, and takes the mean of the step's.
    """
    spreads = [float(np.std(each, ddof=1)) if len(set(each)) > 1 else 0.0 for each in advantages]
    mean = sum(spreads) / max(len(spreads), 1)
    return [
        result
        and dataclasses.replace(
            result, rollouts=[_scaled(rollout, spread or mean) for rollout in result.rollouts]
        )
        for result, spread in zip(results, spreads, strict=True)
    ]


def _scaled(rollout: RolloutResult, unit: float) -> RolloutResult:
    shifts = rollout.advantages - rollout.base_advantage
    return dataclasses.replace(rollout, advantages=rollout.base_advantage + unit * shifts)
