"""A rollout's actions, less the empty ones and with the identical ones merged."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from casi_server.credit.estimation.design import Floats, Indices, Masks, Outline

Counts = NDArray[np.uint8]
"""[subsets, players]: how many copies of each player take effect in each subset."""


class Players:
    """Each player stands for one distinct non-empty action and all of its copies.

    Credit is worked out for one copy of each player, so identical actions cannot differ in it.
    """

    def __init__(self, outline: Outline) -> None:
        self._live = outline.found.any(axis=1)
        self.actions, self.of_copy, self.copies = np.unique(
            outline.twins[self._live], return_inverse=True, return_counts=True
        )
        self.levels: Indices = self.copies if outline.repeats_count else np.ones_like(self.copies)
        self.state_count = math.prod(int(level) + 1 for level in self.levels)

    def __len__(self) -> int:
        return len(self.actions)

    def states(self) -> Counts:
        """List the subsets that differ by more than which copies they hold."""
        grid = np.indices(tuple(self.levels + 1), dtype=np.uint8)
        return grid.reshape(len(self), self.state_count).T

    def counts(self, members: NDArray[np.bool_]) -> Counts:
        """Describe subsets, given as [subsets, copies], by player."""
        held = members @ np.eye(len(self), dtype=np.float32)[self.of_copy]
        counts: Counts = np.minimum(held.astype(np.uint8), self.levels.astype(np.uint8))
        return counts

    def masks(self, counts: Counts) -> Masks:
        """Return a subset of actions for each row: the largest, so that a full row gives all."""
        bits = np.uint64(1) << np.arange(len(self._live), dtype=np.uint64)
        masks = np.full(len(counts), bits[~self._live].sum(), dtype=np.uint64)
        for player, level in enumerate(self.levels):
            first_copies = np.cumsum(bits[self._live][self.of_copy == player])
            by_count = np.concatenate([np.zeros(1, np.uint64), first_copies])
            by_count[level] = by_count[-1]
            masks |= by_count[counts[:, player]]
        return masks

    def average(self, by_copy: Floats) -> Floats:
        """Turn a row for each copy into a row for each player."""
        return (np.eye(len(self))[self.of_copy] / self.copies).T @ by_copy

    def spread(self, by_player: Floats) -> Floats:
        """Turn a number for each player into one for each action. Empty actions get 0."""
        by_action = np.zeros(len(self._live))
        by_action[self._live] = by_player[self.of_copy]
        return by_action
