"""What an estimator is told about a rollout, and the plan that it answers with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from casi.credit.subsets import Floats, Indexes, Masks


@dataclass(frozen=True, eq=False)
class Overlap:
    """All that is known of a rollout's game before any subset is valued."""

    found: NDArray[np.bool_]
    """[actions, candidates]: which action found which distinct candidate."""
    scores: Floats
    """[actions, candidates]: the action's score or RRF share, and -inf where not found."""
    values: Floats
    """[candidates]: the snapshot's own, or 0. An evaluator may or may not go by them."""
    twins: Indexes
    """[actions]: the first action identical to this one."""
    repeats_count: bool
    """Whether scores add up, as under `rrf`, so that a second copy of an action changes a pool."""
    identify: Callable[[Masks], list[bytes]]
    """Names each subset's pool. Equal names have equal values, and b"" is the empty pool."""


@dataclass(frozen=True, eq=False)
class SamplePlan:
    """The subsets to value, one for each pool, and the rule that turns their values into credit."""

    masks: Masks
    """Distinct and non-empty. The first is the set of all actions."""
    exact: bool
    rule: Callable[[Floats], tuple[Floats, Floats]]
    """As `credit`, for values in [-1, 1] that follow the empty pool's 0."""

    def credit(self, values: Floats) -> tuple[Floats, Floats]:
        """Return each action's credit and standard error, given the values of `masks`."""
        # Squares of values near 1e300 or 1e-300 are out of range.
        unit = np.abs(values).max() or 1.0
        credits, errors = self.rule(np.append(0.0, values / unit))
        return credits * unit, errors * unit
