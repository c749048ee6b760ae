"""What can be read off a game's subset values, whether the server's or a user's reference.

`tables` is always (rollouts, 2**actions), indexed by bit mask.
"""

from __future__ import annotations

import math

import numpy as np

from casi.credit.subsets import Floats


def members(action_count: int) -> Floats:
    """(2**actions, actions): 1 where the subset has the action."""
    masks = np.arange(2**action_count)[:, None]
    return (masks >> np.arange(action_count) & 1).astype(np.float64)


def interaction_share(tables: Floats, tolerance: Floats | float) -> Floats:
    """The share of the variance of v(S) that the best additive game leaves unexplained.

    It is 0 for an additive game, and NaN for one whose values do not vary.
    """
    signs = 2 * _members_of(tables) - 1  # orthogonal columns, so least squares is one product
    centred = tables - tables.mean(axis=1, keepdims=True)
    residual = (centred - centred @ signs @ signs.T / len(signs)).std(axis=1)
    residual[residual <= tolerance] = 0
    spread = centred.std(axis=1)
    ratio: Floats = residual / np.where(spread > tolerance, spread, np.nan)
    return ratio**2


def interaction_index(tables: Floats, i: int, j: int) -> Floats:
    """The Shapley interaction index of two actions, for each rollout.

    I_ij = sum over S without i and j of
           (v(S + i + j) - v(S + i) - v(S + j) + v(S)) / ((m - 1) * C(m - 2, |S|)).
    """
    m, a, b = tables.shape[1].bit_length() - 1, 1 << i, 1 << j
    s = np.flatnonzero(np.arange(2**m) & (a | b) == 0)
    weights = np.array([1 / ((m - 1) * math.comb(m - 2, size)) for size in range(m - 1)])
    change = tables[:, s | a | b] - tables[:, s | a] - tables[:, s | b] + tables[:, s]
    index: Floats = change @ weights[members(m - 2).sum(axis=1, dtype=int)]
    return index


def marginals_by_size(tables: Floats) -> Floats:
    """(rollouts, sizes, actions): the mean of v(S + i) - v(S), over the S of each size without i.

    Size 0 is `singleton`, the largest size is `loo`, and the mean over sizes is the Shapley value.
    """
    inside = _members_of(tables)
    sizes, m = inside.sum(axis=1), inside.shape[1]

    def at(size: int) -> Floats:
        joined, alone = sizes == size + 1, sizes == size
        change: Floats = tables[:, joined] @ inside[joined] - tables[:, alone] @ (1 - inside[alone])
        return change / math.comb(m - 1, size)

    return np.stack([at(size) for size in range(m)], axis=1)


def _members_of(tables: Floats) -> Floats:
    return members(tables.shape[1].bit_length() - 1)
