"""The backends, each a game on a block of rollouts. They differ, and neither corrects the other."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from casi.credit.subsets import (
    Floats,
    Indexes,
    Masks,
    Turn,
    every_subset,
    fold_subsets,
    masks_of,
    ordered_sum,
)
from casi.credit.table import Table
from casi.limits import MAX_MASK_ACTIONS
from casi.options import Backend

_CHUNK_CELLS = 2**18

Odds = Callable[[int, int], int]
"""Given m and |S|: an action's marginal v(S + i) - v(S) has the weight 1 / odds."""


class Game(Protocol):
    """v(S), for each rollout of a block."""

    needs_gains: ClassVar[bool]
    """Whether the evaluator gives each candidate's gain in one pool, or a total for every pool."""

    @staticmethod
    def pooled(masks: Masks) -> Masks:
        """The subsets whose pools the evaluator must see, to value `masks`."""

    @classmethod
    def of(cls, table: Table, masks: Masks, evaluated: Floats) -> Game:
        """From the evaluator's answers: gains by column, or totals by mask."""

    def __len__(self) -> int:
        """The number of rollouts."""

    def subset_values(self, masks: Masks) -> Floats:
        """(rollouts, subsets)"""

    def turn(self, turn: Turn) -> Game:
        """w(S) = v(E + S) - v(E), over the turn's actions, where E is all the earlier ones."""

    def mean_marginals(self, actions: int, odds: Odds) -> Floats:
        """(rollouts, actions) The sum over S without i of (v(S + i) - v(S)) / odds(m, |S|)."""

    def magnitudes(self, masks: Masks) -> Floats:
        """(rollouts,) The largest of the numbers that credits computed from `masks` come from."""


@dataclass(frozen=True)
class RerunGame:
    """`pr_rerun`: v(S) is the evaluator's value for the pool of S."""

    needs_gains: ClassVar[bool] = False

    masks: Masks
    """(subsets,) Those that were valued, ascending."""
    values: Floats
    """(rollouts, subsets)"""

    @staticmethod
    def pooled(masks: Masks) -> Masks:
        return masks

    @classmethod
    def of(cls, table: Table, masks: Masks, evaluated: Floats) -> RerunGame:
        return cls(masks, evaluated)

    def __len__(self) -> int:
        return len(self.values)

    def subset_values(self, masks: Masks) -> Floats:
        if masks is self.masks:
            return self.values
        places = self.masks.searchsorted(masks)
        if self.masks.take(places, mode="clip").tobytes() != masks.tobytes():
            raise LookupError(f"the subset {np.setdiff1d(masks, self.masks)[0]:#b} was not valued")
        return self.values.take(places, axis=1)

    def turn(self, turn: Turn) -> RerunGame:
        if not turn.start:
            return self
        masks = self.masks >> np.uint64(turn.start)
        within = (turn.lift(masks) == self.masks) & (masks <= np.uint64(2**turn.size - 1))
        within_turn = RerunGame(masks.compress(within), self.values.compress(within, axis=1))
        earlier = within_turn.subset_values(every_subset(0))
        return RerunGame(within_turn.masks, within_turn.values - earlier)

    def mean_marginals(self, actions: int, odds: Odds) -> Floats:
        """Weighting differences, not values, gives an action that changes nothing exactly 0."""
        values = self.subset_values(every_subset(actions))
        credits = np.empty((len(values), actions))
        for action, (joined, without, weights) in enumerate(_marginals(actions, odds)):
            marginals = values.take(joined, axis=1)
            marginals -= values.take(without, axis=1)
            marginals *= weights
            credits[:, action] = marginals.sum(axis=1)
        return credits

    def magnitudes(self, masks: Masks) -> Floats:
        largest: Floats = np.abs(self.subset_values(masks)).max(axis=1)
        return largest


@dataclass(frozen=True)
class FilterGame:
    """`pr_filter`: v(S) is the sum of fixed gains over the candidates that S found."""

    needs_gains: ClassVar[bool] = True

    found: NDArray[np.bool_]
    """(rollouts, actions, candidates)"""
    gains: Floats
    """(rollouts, candidates)"""

    @staticmethod
    def pooled(masks: Masks) -> Masks:
        return masks[-1:]

    @classmethod
    def of(cls, table: Table, masks: Masks, evaluated: Floats) -> FilterGame:
        """Keeps only the candidates that gain anything."""
        idle = evaluated == 0
        kept = np.argsort(idle, axis=1, kind="stable")[:, : max((~idle).sum(axis=1).max(), 1)]
        rows = np.arange(len(kept))[:, None]
        return cls(table.found[rows, :, kept].swapaxes(1, 2), evaluated[rows, kept])

    def __len__(self) -> int:
        return len(self.gains)

    def subset_values(self, masks: Masks) -> Floats:
        owners, gains = masks_of(self.found)[:, None], self.gains[:, None]
        step = max(_CHUNK_CELLS // gains.size, 1)
        chunks = [
            ordered_sum(gains * (owners & masks[start : start + step, None] != 0))
            for start in range(0, len(masks), step)
        ]
        return np.concatenate(chunks, axis=1)

    def turn(self, turn: Turn) -> FilterGame:
        is_new = ~self.found[:, : turn.start].any(axis=1)
        return FilterGame(self.found[:, turn.actions], self.gains * is_new)

    def mean_marginals(self, actions: int, odds: Odds) -> Floats:
        """Exact with no enumeration, since each gain is a game among the actions that found it.

        An action adds the gain only when S holds none of the others.
        """
        shares = self.gains / _odds_of_none(odds).take(self.found.sum(axis=1))
        return ordered_sum(self.found * shares[:, None])

    def magnitudes(self, masks: Masks) -> Floats:
        largest: Floats = np.maximum(np.abs(self.gains).max(axis=1), abs(ordered_sum(self.gains)))
        return largest


BACKENDS: dict[Backend, type[Game]] = {"pr_rerun": RerunGame, "pr_filter": FilterGame}


@functools.cache
def _marginals(actions: int, odds: Odds) -> list[tuple[Indexes, Indexes, Floats]]:
    """For each action: the subsets with it, the same without it, and their weights."""
    masks = np.arange(2**actions)
    sizes = fold_subsets(np.add, np.ones((1, actions), np.intp))[0]
    by_size = np.array([1 / odds(actions, size) for size in range(actions)])
    withouts = [masks[masks & 2**action == 0] for action in range(actions)]
    return [(each + 2**i, each, by_size[sizes[each]]) for i, each in enumerate(withouts)]


@functools.cache
def _odds_of_none(odds: Odds) -> Floats:
    return np.array([odds(max(finders, 1), 0) for finders in range(MAX_MASK_ACTIONS + 1)], float)
