"""From credits to offsets: centre among peers, scale by group, and project.

An action's peers are its rollout's actions, or its group's actions of the same turn. Sets of peers
come in blocks of (sets, actions), since their sizes differ.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from casi.credit.subsets import Floats, Indexes, numbered, ordered_sum
from casi.options import Baseline


class Peers:
    """The sets of actions that are compared with one another."""

    def __init__(self, numbers: Indexes) -> None:
        """`numbers` has each action's set, counting from 0."""
        self.numbers = numbers
        order, sizes = numbers.argsort(kind="stable"), np.bincount(numbers)
        starts = sizes.cumsum() - sizes
        self._blocks = [
            order[starts[sizes == size, None] + np.arange(size)]
            for size in set(sizes.tolist()) - {0}
        ]

    @classmethod
    def of(
        cls,
        groups: Indexes,
        rollouts: Indexes,
        turns: Indexes,
        has_turns: NDArray[np.bool_],
        baseline: Baseline,
    ) -> Peers:
        """Given, for each action, where it is and whether its group has turns."""
        by_turn = has_turns if baseline == "auto" else np.full(len(turns), baseline == "group")
        if not by_turn.any():
            return cls(rollouts)
        return cls(numbered(groups, np.where(by_turn, turns, rollouts)))

    def apply(self, to_blocks: Callable[[Floats], Floats], by_action: Floats) -> Floats:
        applied = np.empty(len(by_action))
        for actions in self._blocks:
            applied[actions] = to_blocks(by_action[actions])
        return applied


def centre(credits: Floats) -> Floats:
    """d = c - mean(c), within each set of peers."""
    centred: Floats = credits - credits.sum(axis=1, keepdims=True) / credits.shape[1]
    return centred


def group_stds(centred: Floats, groups: Indexes, magnitudes: Floats, tolerances: Floats) -> Floats:
    """The population standard deviation of each group's centred credits, or 0 if it is rounding.

    `groups` goes by action, and `magnitudes`, which are positive, and `tolerances` by group.
    """
    # In this unit, squaring neither overflows nor underflows.
    squares = np.bincount(groups, (centred / magnitudes[groups]) ** 2, len(magnitudes))
    relative = np.sqrt(squares / np.maximum(np.bincount(groups, minlength=len(squares)), 1))
    return np.where(relative > tolerances, relative * magnitudes, 0.0)


def project(scaled: Floats, kappa: float) -> Floats:
    """The nearest z to each row u with sum z = 0 and |z_i| <= kappa.

    It is clip(u - shift, -kappa, kappa). The sum of that falls piecewise linearly in the shift,
    bending only at u_i ± kappa, so the root lies on the line between two of those points.
    """
    # A bound that cannot bind is tightened, or it would swamp u in u ± kappa.
    bound = np.minimum(np.ptp(scaled, axis=1, keepdims=True), kappa)
    bends = np.sort(np.concatenate([scaled - bound, scaled + bound], axis=1), axis=1)
    rows, last = np.arange(len(scaled)), bends.shape[1] - 1

    def clipped(shifts: Floats) -> Floats:
        offsets: Floats = np.minimum(np.maximum(scaled - shifts[:, None], -bound), bound)
        return offsets

    before = np.zeros(len(rows), np.intp)  # by bisection, the last bend where the sum is positive
    for bit in reversed(range((last - 1).bit_length())):
        trial = np.minimum(before + 2**bit, last - 1)
        before = np.where(ordered_sum(clipped(bends[rows, trial])) > 0, trial, before)
    left, right = bends[rows, before], bends[rows, before + 1]
    high = ordered_sum(clipped(left))
    fall = high - ordered_sum(clipped(right))
    fraction = np.divide(high, fall, out=np.zeros(len(rows)), where=fall > 0)
    return clipped(left + fraction * (right - left))
