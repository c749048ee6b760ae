"""The options that train best, and how far the reward lets a trainer trust their shifts.

A value is often only a stand-in for the reward, and a policy learns to please a bad one. So each
turn's shifts count only as far as what that turn added has lately predicted the reward.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from casi.errors import InvalidInputError
from casi.limits import MAX_ACTIONS
from casi.options import Options
from casi.results import Result

_logger = logging.getLogger(__name__)

TRAINER_DEFAULTS = Options(backend="pr_rerun", method="loo", beta=2.0, kappa=3.0)

_HALF_LIFE = 60  # in groups that give evidence
_PRIOR, _PRIOR_GROUPS = 0.25, 4
_LOW, _HIGH = 0.15, 0.30  # the mean agreement at which trust is 0, and 1


def with_trainer_defaults(options: Options, flags: Options) -> Options:
    """A job or a server's `flags` that name a rule get that rule, with the service's defaults."""
    named = options.over(flags)
    if named.backend or named.method:
        return options
    defaults = TRAINER_DEFAULTS.given().items()
    return options.over(Options(**{k: v for k, v in defaults if getattr(named, k) is None}))


class Trust:
    """For each turn, the share of its shifts to apply, from a running mean of its agreement."""

    def __init__(self, fixed: float | None = None, patience: int = 10) -> None:
        if fixed is not None and not 0 <= fixed <= 1:
            raise InvalidInputError(f"trust must be a number from 0 to 1, not {fixed!r:.80}")
        self._fixed = fixed
        self._patience = patience
        self._steps_without = 0
        self._sums, self._groups = np.zeros((2, MAX_ACTIONS))
        self._rewards_are_values = True

    def update(self, results: Sequence[Result]) -> None:
        """Takes in a training step's groups."""
        self._rewards_are_values = self._rewards_are_values and all(map(_follows_values, results))
        sums, groups = np.zeros((2, MAX_ACTIONS))
        for result in results:
            turns = np.flatnonzero(~np.isnan(result.agreement))
            sums[turns] += result.agreement[turns]
            groups[turns] += 1
        kept = 0.5 ** (groups / _HALF_LIFE)
        self._sums, self._groups = self._sums * kept + sums, self._groups * kept + groups

    def by_turn(self) -> NDArray[np.float64]:
        """Turns past the last entry take that one."""
        if self._fixed is not None or self._rewards_are_values:
            return np.array([1.0 if self._fixed is None else self._fixed])
        means = (self._sums + _PRIOR * _PRIOR_GROUPS) / (self._groups + _PRIOR_GROUPS)
        return np.interp(means, [_LOW, _HIGH], [0.0, 1.0])

    def warn_if_lost(self, applied: float) -> None:
        """Given the mean trust over a training step's actions. Warns once."""
        if self._fixed is not None or self._steps_without >= self._patience:
            return
        self._steps_without = self._steps_without + 1 if applied < 0.05 else 0
        if self._steps_without == self._patience:
            _logger.warning(
                "For %d steps, searches that added value have not gone with higher rewards, so "
                "casi does not trust its credit, and the job is training as plain GRPO. Check that "
                "the labels or the evaluator measure what is rewarded; `casi audit` on the job's "
                "record shows where they differ. Credit returns by itself once they agree",
                self._patience,
            )


def _follows_values(result: Result) -> bool:
    """Whether the advantages are what rewards of v(all) would give, in any unit."""
    columns = np.array([(each.value, each.base_advantage) for each in result.rollouts]).T
    spreads = np.ptp(columns, axis=1)
    varies = spreads > 1e-6 * np.abs(columns).max(axis=1)
    if not varies.all():
        return not varies.any()
    values, advantages = (columns - columns.min(axis=1, keepdims=True)) / spreads[:, None]
    return bool(np.abs(values - advantages).max() < 0.01)  # advantages may be in bfloat16
