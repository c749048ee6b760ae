"""95% percentile intervals from a bootstrap over groups.

Rollouts of a group share a prompt, and subsets share a rollout, so only whole groups are resampled.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

RESAMPLES = 1000

_Draws = NDArray[np.uint8]  # (resamples, groups): how many times each group was drawn
_Floats = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Interval:
    """A statistic and its 95% interval. NaN stands for undefined.

    The ends are undefined unless at least two groups have a value: one says nothing of the spread.
    """

    estimate: float
    low: float
    high: float
    groups: int
    """The groups that have a value."""
    undefined_groups: int
    """Those that have none. They are resampled with the rest."""


def mean_interval(values: ArrayLike, *, seed: int = 0) -> Interval:
    """The mean of one value for each group, without the NaNs. For a paired interval, pass a - b."""
    values = np.asarray(values, np.float64)
    return ratio_interval(np.nan_to_num(values, nan=0.0), ~np.isnan(values), seed=seed)


def ratio_interval(totals: ArrayLike, counts: ArrayLike, *, seed: int = 0) -> Interval:
    """sum(totals) / sum(counts), from one total and one count for each group."""
    tops, bottoms = np.asarray(totals, np.float64), np.asarray(counts, np.float64)

    def ratios(draws: _Draws) -> _Floats:
        count = draws @ bottoms
        return draws @ tops / np.where(count != 0, count, np.nan)

    return _interval(ratios, len(tops), np.count_nonzero(bottoms), len(tops), seed)


def median_interval(
    values: ArrayLike, groups: ArrayLike, group_count: int, *, seed: int = 0
) -> Interval:
    """The median of all values, without the NaNs. `groups[i]` is the index of value i's group."""
    values = np.asarray(values, np.float64)
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]  # NaNs sort last
    ordered, owners = values[order], np.asarray(groups, np.intp)[order]

    def medians(draws: _Draws) -> _Floats:
        ranks = draws.take(owners, axis=1).cumsum(axis=1, dtype=np.int32)
        total = ranks[:, -1:]
        lower = ordered[(ranks >= (total + 1) // 2).argmax(axis=1)]
        upper = ordered[(ranks > total // 2).argmax(axis=1)]
        return np.where(total[:, 0] > 0, (lower + upper) / 2, np.nan)

    return _interval(medians, group_count, len(np.unique(owners)), len(owners), seed)


def _interval(
    statistic: Callable[[_Draws], _Floats], count: int, defined: int | np.intp, size: int, seed: int
) -> Interval:
    """`size` is how many numbers the statistic holds for one resample."""
    estimate = low = high = np.nan
    if defined:
        (estimate,) = statistic(np.ones((1, count), np.uint8))
    if defined > 1:
        blocks = np.array_split(_draws(count, seed), min(RESAMPLES, 1 + RESAMPLES * size // 2**16))
        low, high = np.nanpercentile(np.concatenate([*map(statistic, blocks)]), [2.5, 97.5])
    return Interval(float(estimate), float(low), float(high), int(defined), count - int(defined))


@functools.lru_cache(maxsize=2)  # a report takes many intervals over the same groups
def _draws(count: int, seed: int) -> _Draws:
    rng = np.random.default_rng(seed)
    resamples = (rng.integers(count, size=count) for _ in range(RESAMPLES))
    return np.array([np.bincount(each, minlength=count).astype(np.uint8) for each in resamples])
