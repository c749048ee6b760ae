"""Measurements by name, each with the group that it came from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from casi.audit.bootstrap import Interval, median_interval, ratio_interval
from casi.credit.subsets import Floats, Indexes

_BINS = 20


class Measurements:
    """A few numbers for each rollout: all that an audit keeps. NaN stands for undefined."""

    def __init__(self) -> None:
        self._parts: dict[Hashable, list[tuple[Indexes, NDArray[Any]]]] = defaultdict(list)

    def add(self, name: Hashable, groups: Indexes, values: ArrayLike) -> None:
        """`values` has a number, or a row of them, for each of `groups`."""
        if len(groups):
            self._parts[name].append((groups, np.array(values).reshape(len(groups), -1)))

    def __contains__(self, name: Hashable) -> bool:
        return name in self._parts

    def values(self, name: Hashable) -> Floats:
        parts = [values.ravel() for _, values in self._parts.get(name, [])]
        return np.concatenate([np.empty(0), *parts])

    def mean(self, name: Hashable) -> Interval:
        """Of booleans, this is the share that are true."""
        values, (groups, count) = self.values(name), self._groups(name)
        defined = ~np.isnan(values)
        totals = np.bincount(groups[defined], values[defined], count)
        return ratio_interval(totals, np.bincount(groups[defined], minlength=count))

    def median(self, name: Hashable) -> Interval:
        return median_interval(self.values(name), *self._groups(name))

    def histogram(self, name: Hashable, low: float, high: float) -> list[int]:
        values = self.values(name)
        counts, _ = np.histogram(values[~np.isnan(values)].clip(low, high), _BINS, (low, high))
        return list(map(int, counts))

    def _groups(self, name: Hashable) -> tuple[Indexes, int]:
        """Each value's group, numbered among those that were measured, and how many they are."""
        parts = [groups.repeat(values.shape[1]) for groups, values in self._parts.get(name, [])]
        numbers = np.concatenate([np.empty(0, np.intp), *parts])
        measured = np.bincount(numbers) > 0
        return (measured.cumsum() - 1)[numbers], int(measured.sum())
