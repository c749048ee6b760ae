"""95% percentile intervals from a bootstrap over groups.

Rollouts of a group share a prompt, and subsets share a rollout, so only whole groups are resampled.
Past `_MOST_UNITS` groups, they are dealt at random into that many units, which are resampled in
their place: the interval is as good, and its cost no longer grows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from casi.credit.subsets import Floats, Indexes

RESAMPLES = 1000
_MOST_UNITS = 1000

_Draws = Floats  # (resamples, units): how many times each unit was drawn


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


def mean_interval(values: ArrayLike) -> Interval:
    """The mean of one value for each group, without the NaNs. For a paired interval, pass a - b."""
    values = np.asarray(values, np.float64)
    return ratio_interval(np.nan_to_num(values, nan=0.0), ~np.isnan(values))


def ratio_interval(totals: ArrayLike, counts: ArrayLike) -> Interval:
    """sum(totals) / sum(counts), from one total and one count for each group."""
    totals, counts = np.asarray(totals, np.float64), np.asarray(counts, np.float64)
    units = _units(len(totals))
    tops, bottoms = np.bincount(units, totals), np.bincount(units, counts)

    def ratios(draws: _Draws) -> Floats:
        count = draws @ bottoms
        return draws @ tops / np.where(count != 0, count, np.nan)

    return _interval(ratios, len(totals), int(np.count_nonzero(counts)))


def median_interval(values: ArrayLike, groups: ArrayLike, group_count: int) -> Interval:
    """The median of all values, without the NaNs. `groups[i]` is the index of value i's group."""
    values = np.asarray(values, np.float64)
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]  # NaNs sort last
    ordered, groups = values[order], np.asarray(groups, np.intp)[order]
    owners = _units(group_count)[groups]
    # A resample's median is found in two steps: its block of the ordered values, then its place.
    length = math.isqrt(len(ordered)) + 1
    in_block = np.zeros((min(group_count, _MOST_UNITS), length))
    np.add.at(in_block, (owners, np.arange(len(ordered)) // length), 1)

    def medians(draws: _Draws) -> Floats:
        counts = draws @ in_block
        ends = counts.cumsum(axis=1)
        total, resamples = ends[:, -1:], np.arange(len(draws))

        def at(rank: Floats) -> Floats:
            block = (ends >= rank).argmax(axis=1)
            places = (block[:, None] * length + np.arange(length)).clip(max=len(ordered) - 1)
            ranks = np.take_along_axis(draws, owners[places], axis=1).cumsum(axis=1)
            ranks += (ends - counts)[resamples, block, None]
            found: Floats = ordered[places[resamples, (ranks >= rank).argmax(axis=1)]]
            return found

        return np.where(total[:, 0] > 0, (at((total + 1) // 2) + at(total // 2 + 1)) / 2, np.nan)

    return _interval(medians, group_count, len(np.unique(groups)))


def _interval(statistic: Callable[[_Draws], Floats], count: int, defined: int) -> Interval:
    estimate = low = high = np.nan
    units = min(count, _MOST_UNITS)
    if defined:
        (estimate,) = statistic(np.ones((1, units)))
    if defined > 1:
        low, high = np.nanpercentile(statistic(_draws(units)), [2.5, 97.5])
    return Interval(float(estimate), float(low), float(high), defined, count - defined)


def _units(count: int) -> Indexes:
    """The unit of each of `count` groups."""
    if count <= _MOST_UNITS:
        return np.arange(count)
    return np.random.default_rng(0).permutation(count) % _MOST_UNITS


@functools.lru_cache(maxsize=4)  # a report takes many intervals over the same groups
def _draws(count: int) -> _Draws:
    rng = np.random.default_rng(0)
    resamples = (rng.integers(count, size=count) for _ in range(RESAMPLES))
    return np.array([np.bincount(each, minlength=count) for each in resamples], np.float64)
