"""The two games, for a block of rollouts. They differ, and neither corrects the other."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from casi_server.credit.shapley import shapley_values
from casi_server.credit.subsets import Floats, Masks, masks_of, ordered_sum
from casi_server.credit.table import Table

_CHUNK_CELLS = 2**18


@dataclass(frozen=True)
class RerunGame:
    """`pr_rerun`: v(S) is the evaluator's value for the pool of S."""

    masks: Masks
    """(subsets,) Those that were valued, ascending."""
    values: Floats
    """(rollouts, subsets)"""

    def subset_values(self, masks: Masks) -> Floats:
        if masks is self.masks:
            return self.values
        return self.values.take(np.searchsorted(self.masks, masks), axis=1)

    def shapley_values(self) -> Floats:
        return shapley_values(self.values)

    def magnitudes(self, masks: Masks) -> Floats:
        """The largest of the numbers that credits computed from `masks` come from."""
        largest: Floats = np.abs(self.subset_values(masks)).max(axis=1)
        return largest


@dataclass(frozen=True)
class FilterGame:
    """`pr_filter`: v(S) is the sum of fixed gains over the candidates that S found."""

    found: NDArray[np.bool_]
    """(rollouts, actions, candidates)"""
    gains: Floats
    """(rollouts, candidates)"""

    @classmethod
    def of(cls, table: Table, column_gains: Floats) -> FilterGame:
        """The game on the candidates that gain anything."""
        idle = column_gains == 0
        kept = np.argsort(idle, axis=1, kind="stable")[:, : max((~idle).sum(axis=1).max(), 1)]
        found = np.take_along_axis(table.found, kept[:, None], axis=2)
        return cls(found, np.take_along_axis(column_gains, kept, axis=1))

    def subset_values(self, masks: Masks) -> Floats:
        owners, gains = masks_of(self.found)[:, None], self.gains[:, None]
        step = max(_CHUNK_CELLS // gains.size, 1)
        chunks = [
            ordered_sum(gains * (owners & masks[start : start + step, None] != 0))
            for start in range(0, len(masks), step)
        ]
        return np.concatenate(chunks, axis=1)

    def shapley_values(self) -> Floats:
        """Each gain splits equally among the actions that found it: exact, with no enumeration."""
        shares = self.gains / self.found.sum(axis=1).clip(min=1)
        return ordered_sum(self.found * shares[:, None])

    def magnitudes(self, masks: Masks) -> Floats:
        """The largest of the numbers that credits come from, whichever subsets they use."""
        largest: Floats = np.maximum(np.abs(self.gains).max(axis=1), abs(ordered_sum(self.gains)))
        return largest


Game = RerunGame | FilterGame
