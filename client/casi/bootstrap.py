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

_Draws = NDArray[np.uint8]  # how many times a resample has each group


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

    def ratio(draws: _Draws) -> float:
        count = (draws * bottoms).sum()
        return float((draws * tops).sum() / count) if count else np.nan

    return _interval(ratio, len(tops), np.count_nonzero(bottoms), seed)


def median_interval(
    values: ArrayLike, groups: ArrayLike, group_count: int, *, seed: int = 0
) -> Interval:
    """The median of all values, without the NaNs. `groups[i]` is the index of value i's group."""
    values = np.asarray(values, np.float64)
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]  # NaNs sort last
    ordered, owners = values[order], np.asarray(groups, np.intp)[order]

    def median(draws: _Draws) -> float:
        ranks = draws.take(owners).cumsum(dtype=np.intp)
        if not len(ranks) or not ranks[-1]:
            return np.nan
        lower, upper = ordered[ranks.searchsorted([(ranks[-1] + 1) // 2, ranks[-1] // 2 + 1])]
        return float(lower + upper) / 2

    return _interval(median, group_count, len(np.unique(owners)), seed)


def _interval(
    statistic: Callable[[_Draws], float], count: int, defined: int | np.intp, seed: int
) -> Interval:
    low = high = np.nan
    if defined > 1:
        low, high = np.nanpercentile([statistic(each) for each in _draws(count, seed)], [2.5, 97.5])
    estimate = statistic(np.ones(count, np.uint8))
    return Interval(estimate, float(low), float(high), int(defined), count - int(defined))


@functools.lru_cache(maxsize=2)  # a report takes many intervals over the same groups
def _draws(count: int, seed: int) -> list[_Draws]:
    rng = np.random.default_rng(seed)
    resamples = (rng.integers(count, size=count) for _ in range(RESAMPLES))
    return [np.bincount(each, minlength=count).astype(np.uint8) for each in resamples]
