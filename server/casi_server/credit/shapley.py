"""The exact Shapley value."""

from __future__ import annotations

import functools
import math

import numpy as np

from casi_server.credit.subsets import Floats, Indexes, fold_subsets


def shapley_values(subset_values: Floats) -> Floats:
    """c_i = sum over S without i of (v(S + i) - v(S)) / (m * C(m - 1, |S|)).

    Takes (rollouts, 2**m) values by mask, and returns (rollouts, m) credits. Weighting the
    differences, not the values, gives an action that changes nothing exactly 0.
    """
    rollouts, subsets = subset_values.shape
    actions = subsets.bit_length() - 1
    credits = np.empty((rollouts, actions))
    for action, (without, weights) in enumerate(_marginals(actions)):
        marginals = subset_values.take(without + 2**action, axis=1)
        marginals -= subset_values.take(without, axis=1)
        marginals *= weights
        credits[:, action] = marginals.sum(axis=1)
    return credits


@functools.cache
def _marginals(actions: int) -> list[tuple[Indexes, Floats]]:
    """For each action, the subsets without it and their weights."""
    masks = np.arange(2**actions)
    sizes = fold_subsets(np.add, np.ones((1, actions), np.intp))[0]
    by_size = np.array([1 / (actions * math.comb(actions - 1, size)) for size in range(actions)])
    withouts = [masks[masks & 2**action == 0] for action in range(actions)]
    return [(without, by_size[sizes[without]]) for without in withouts]
