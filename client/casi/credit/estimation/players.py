"""A rollout's actions, less the empty ones and with the identical ones merged."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from casi.credit.estimation.sample_plan import Overlap
from casi.credit.subsets import Floats, Indexes, Masks

Members = NDArray[np.bool_]
"""[subsets, copies]: which of the non-empty actions each subset holds."""
Counts = NDArray[np.uint8]
"""[subsets, players]: how many copies of each player take effect in each subset."""


class Players:
    """Each player stands for one distinct non-empty action and all of its copies.

    Credit is worked out for one copy of each player, so identical actions cannot differ in it.
    """

    def __init__(self, overlap: Overlap) -> None:
        self._live: NDArray[np.bool_] = np.count_nonzero(overlap.found, axis=1) > 0
        self.actions, self._of_copy, self.copies = np.unique(
            overlap.twins[self._live], return_inverse=True, return_counts=True
        )
        self.copy_count = len(self._of_copy)
        levels = self.copies if overlap.repeats_count else np.ones_like(self.copies)
        self.levels: Counts = levels.astype(np.uint8)
        self.state_count = math.prod(level + 1 for level in levels.tolist())
        self._is_copy = np.eye(len(self), dtype=bool)[self._of_copy]
        bits = np.uint64(1) << np.arange(len(self._live), dtype=np.uint64)
        self._copy_bits, self._empty_bits = bits[self._live], bits[~self._live].sum()
        self.none_and_all = np.array([0, bits.sum()], np.uint64)
        # A copy is in a subset's mask from this count of its player on.
        copy_numbers = np.cumsum(self._is_copy, axis=0)[self._is_copy]
        self._needed = np.minimum(copy_numbers, levels[self._of_copy]).astype(np.uint8)

    def __len__(self) -> int:
        return len(self.actions)

    def states(self) -> Counts:
        """List the subsets that differ by more than which copies they hold."""
        grid = np.indices(tuple(self.levels + 1), dtype=np.uint8)
        return grid.reshape(len(self), self.state_count).T

    def counts(self, members: Members) -> Counts:
        held = members @ self._is_copy.astype(np.float32)
        counts: Counts = np.minimum(held.astype(np.uint8), self.levels)
        return counts

    def members(self, masks: Masks) -> Members:
        members: Members = masks[:, None] & self._copy_bits != 0
        return members

    def masks(self, counts: Counts) -> Masks:
        """Return one subset for each row, such that a full row gives the set of all actions."""
        held = counts[:, self._of_copy] >= self._needed
        masks: Masks = held @ self._copy_bits
        masks[masks != 0] |= self._empty_bits
        return masks

    def prefixes(self, places: Indexes) -> Masks:
        """Return the subset after each step of each order, given each copy's place in it."""
        arrivals = np.empty(places.shape, np.uint64)
        np.put_along_axis(arrivals, places, self._copy_bits, axis=-1)
        masks: Masks = arrivals.cumsum(axis=-1) | self._empty_bits
        if len(self) == self.copy_count:
            return masks
        return self.masks(self.counts(self.members(masks.ravel()))).reshape(masks.shape)

    def average(self, by_copy: Floats) -> Floats:
        """Turn a row for each copy into a row for each player."""
        by_player: Floats = (self._is_copy / self.copies).T @ by_copy
        return by_player

    def spread(self, by_player: Floats) -> Floats:
        """Turn a number for each player into one for each action. Empty actions get 0."""
        by_action = np.zeros((*by_player.shape[:-1], len(self._live)))
        by_action[..., self._live] = by_player[..., self._of_copy]
        return by_action
