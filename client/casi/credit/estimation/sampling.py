"""A stratified sample of subsets, each paired with its complement."""

from __future__ import annotations

import itertools
import math

import numpy as np

from casi.credit.estimation.players import Members


def draw_pairs(actions: int, count: int, rng: np.random.Generator) -> Members:
    """Draw about `count` distinct subsets, each to be used with its complement.

    The sizes up to half take turns, so that any leading part of the list is a stratified sample.
    Singletons weigh the most in a Shapley value, and take every other turn until they run out.
    """
    sizes = np.arange(1, actions // 2 + 1)
    rates = np.where(2 * sizes == actions, 0.5, 1.0)
    rates[:1] = max(rates[1:].sum(), 1)
    left = count
    strata, turns = [np.empty((0, actions), dtype=bool)], [np.empty(0)]
    for index, size in enumerate(sizes.tolist()):
        # What a small size cannot use passes on to the larger ones.
        share = math.ceil(left * (rates[index] / rates[index:].sum()))
        stratum = _draw_size(actions, size, share, rng)
        left -= len(stratum)
        strata.append(stratum)
        turns.append((np.arange(len(stratum)) + rng.random()) / rates[index])
    return np.concatenate(strata)[np.argsort(np.concatenate(turns), kind="stable")]


def pairs_of_size(actions: int, size: int) -> int:
    """Count the subsets of a size, taking a subset and its complement as one."""
    return math.comb(actions, size) // (2 if 2 * size == actions else 1)


def _draw_size(actions: int, size: int, count: int, rng: np.random.Generator) -> Members:
    available = pairs_of_size(actions, size)
    if available <= 2 * count:
        # At half size, the first half of the combinations are the complements of the second.
        listed = itertools.islice(itertools.combinations(range(actions), size), available)
        chosen = rng.permutation(np.array(list(listed)))[:count]
        members = np.zeros((len(chosen), actions), dtype=bool)
        np.put_along_axis(members, chosen, True, axis=1)
        return members
    spare = count * count // available + 2
    members = rng.permuted(np.tile(np.arange(actions) < size, (count + spare, 1)), axis=1)
    names = (members ^ members[:, :1]) @ (np.uint64(1) << np.arange(actions, dtype=np.uint64))
    return members[np.sort(np.unique(names, return_index=True)[1])[:count]]
