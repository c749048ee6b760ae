"""From credits to offsets: centre by rollout, scale by group, and project.

Rollouts come in blocks of (rollouts, actions), since their numbers of actions may differ.
"""

from __future__ import annotations

import numpy as np

from casi_server.credit.subsets import Floats, Indexes


def centre(credits: Floats) -> Floats:
    """d = c - mean(c), within each rollout."""
    centred: Floats = credits - credits.sum(axis=1, keepdims=True) / max(credits.shape[1], 1)
    return centred


def group_stds(
    squares: Floats, actions: Indexes, groups: Indexes, magnitudes: Floats, tolerance: float
) -> Floats:
    """The population standard deviation of each group's centred credits, or 0 if it is rounding.

    `squares` is each rollout's sum of (d / its group's magnitude) ** 2, a unit in which squaring
    neither overflows nor underflows.
    """
    relative = np.sqrt(np.bincount(groups, squares) / np.bincount(groups, actions).clip(min=1))
    return np.where(relative > tolerance, relative * magnitudes, 0.0)


def project(scaled: Floats, kappa: float) -> Floats:
    """The nearest z to each row u with sum z = 0 and |z_i| <= kappa.

    It is clip(u - shift, -kappa, kappa). The sum of that falls piecewise linearly in the shift,
    bending only at u_i ± kappa, so the root lies on the line between two of those points.
    """
    if not scaled.size:
        return scaled
    # A bound that cannot bind is tightened, or it would swamp u in u ± kappa.
    bound = np.minimum(np.ptp(scaled, axis=1, keepdims=True), kappa)
    bends = np.sort(np.concatenate([scaled - bound, scaled + bound], axis=1), axis=1)
    sums = np.zeros(bends.shape)
    for column in scaled.T:
        sums += np.minimum(np.maximum(column[:, None] - bends, -bound), bound)
    rows = np.arange(len(scaled))
    after = (sums > 0).sum(axis=1).clip(1, bends.shape[1] - 1)
    high, fall = sums[rows, after - 1], sums[rows, after - 1] - sums[rows, after]
    fraction = np.divide(high, fall, out=np.zeros(len(rows)), where=fall > 0)
    shift = bends[rows, after - 1] + fraction * (bends[rows, after] - bends[rows, after - 1])
    offsets: Floats = np.clip(scaled - shift[:, None], -bound, bound)
    return offsets
