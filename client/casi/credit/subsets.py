"""Subsets of a rollout's actions, as bit masks: bit i is action i."""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indexes = NDArray[np.intp]
Masks = NDArray[np.uint64]


class Turn(NamedTuple):
    """The run of a rollout's actions that were written together."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def actions(self) -> slice:
        return slice(self.start, self.stop)

    def lift(self, masks: Masks) -> Masks:
        return lift(masks, np.uint64(self.start))


def lift(masks: Masks, starts: Masks | np.uint64) -> Masks:
    """From subsets S of a turn's own actions to E + S, where E is all before the turn's start."""
    one = np.uint64(1)
    return masks << starts | (one << starts) - one


@functools.lru_cache(maxsize=4096)
def split_turns(actions: int, numbers: tuple[int, ...]) -> tuple[Turn, ...]:
    """Given each action's turn number. With none, all actions make one turn."""
    changes = [i for i in range(1, len(numbers)) if numbers[i] != numbers[i - 1]]
    return tuple(itertools.starmap(Turn, itertools.pairwise([0, *changes, actions])))


def single_actions(actions: int) -> Masks:
    return np.uint64(1) << np.arange(actions, dtype=np.uint64)


def all_actions(actions: int) -> Masks:
    return np.array([2**actions - 1], np.uint64)


@functools.cache
def every_subset(actions: int) -> Masks:
    masks = np.arange(2**actions, dtype=np.uint64)
    masks.flags.writeable = False
    return masks


def masks_of(members: NDArray[np.bool_]) -> Masks:
    """The mask of the members along axis 1."""
    narrowest = np.min_scalar_type(2 ** members.shape[1] - 1)
    bits = single_actions(members.shape[1]).astype(narrowest).reshape(-1, *[1] * (members.ndim - 2))
    masks: Masks = (members * bits).sum(axis=1, dtype=narrowest).astype(np.uint64)
    return masks


def fold_subsets(combine: np.ufunc, by_action: NDArray[Any]) -> NDArray[Any]:
    """Turns axis 1 from actions into every subset of them, by mask, combining their entries.

    The empty subset gets 0. Each action doubles the table, so a subset costs one operation.
    """
    rollouts, actions, *rest = by_action.shape
    folded = np.empty((rollouts, 2**actions, *rest), by_action.dtype)
    folded[:, 0] = 0
    for action in range(actions):
        size = 2**action
        combine(folded[:, :size], by_action[:, action, None], out=folded[:, size : 2 * size])
    return folded


def ordered_sum(terms: Floats) -> Floats:
    """Sums the last axis from left to right.

    `np.sum` groups its terms by the axis's length, so the padding that other rollouts bring to a
    batch would change its rounding. Adding 0.0 keeps it from changing the sign of a zero.
    """
    total: Floats = terms.cumsum(axis=-1)[..., -1] + 0.0
    return total


def numbered(outer: Indexes, inner: Indexes) -> Indexes:
    """Numbers the distinct pairs, from 0."""
    return np.unique(outer << 32 | inner, return_inverse=True)[1]


def runs(items: NDArray[Any], labels: NDArray[np.integer]) -> list[NDArray[Any]]:
    """Splits the items wherever their label changes."""
    changes = (np.flatnonzero(labels[1:] != labels[:-1]) + 1).tolist()
    return [items[start:stop] for start, stop in itertools.pairwise([0, *changes, len(items)])]
