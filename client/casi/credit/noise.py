"""Takes an estimate's own error out of the credits, before the scaling would enlarge it.

A turn's credits always have the right sum, so only their spread about the turn's mean is in doubt.
For interchangeable actions, that spread's sum of squares is about the sum of the squared standard
errors. It is dropped unless the turn, or its group as a whole, shows clearly more.
"""

from __future__ import annotations

import numpy as np

from casi.credit.subsets import Floats, Indexes

# The ratio of spread to error, in its own standard deviations above 1:
_ALL_NOISE, _ALL_SIGNAL = 3, 6
_CALIBRATION = 0.05  # standard errors are themselves estimates, however many are pooled


def without_noise(
    credits: Floats, errors: Floats, turns: Indexes, groups: Indexes, units: Floats
) -> Floats:
    """All arguments go by action. `turns` numbers each turn of each rollout, from 0.

    `units` is the same throughout a group, and keeps squares in range.
    """
    sizes = np.bincount(turns)[turns]
    variances = (errors / units) ** 2
    is_estimated = np.bincount(turns, variances)[turns] > 0
    spread = (credits - np.bincount(turns, credits)[turns] / sizes) * is_estimated
    squares, freedom = (spread / units) ** 2, (1 - 1 / sizes) * variances
    signal = np.maximum(*(_signal(squares, variances, freedom, sets) for sets in (turns, groups)))
    kept: Floats = credits - (1 - signal) * spread
    return kept


def _signal(squares: Floats, variances: Floats, freedom: Floats, sets: Indexes) -> Floats:
    """For each action, from 0 if its set's spread could be all error to 1 if it clearly is not."""
    noise = np.maximum(np.bincount(sets, variances), np.finfo(float).tiny)[sets]
    shares = variances / noise
    # A chi-squared ratio, with Satterthwaite's degrees of freedom less one for each turn's sum.
    free = np.maximum(np.bincount(sets, freedom / noise), 0.5)
    deviation = np.sqrt(2 * np.bincount(sets, shares**2) / free)[sets] + _CALIBRATION
    excess = np.minimum(np.bincount(sets, squares)[sets], 100 * noise) / noise - 1
    signal: Floats = np.interp(excess / deviation, [_ALL_NOISE, _ALL_SIGNAL], [0, 1])
    return signal
