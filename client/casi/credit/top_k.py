"""The built-in evaluator's maths: keep a pool's first `top_k`, and sum their gains.

Every sum runs in pool order, so each route to a subset's value gives the same bits.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from casi.credit.pools import Pools, fuse, rank_pools
from casi.credit.subsets import Floats, Masks, all_actions, ordered_sum
from casi.credit.table import Table, rrf_share
from casi.options import Discount

_WORD_BITS = 63
# Rollouts are valued a few at a time, so that the arrays stay in the processor's cache.
_CHUNK_SUBSETS = 2**14
_CHUNK_CELLS = 2**16


def subset_values(table: Table, masks: Masks, discount: Discount) -> Floats:
    """(rollouts, subsets) The values of distinct, ascending masks. `top_k` is the table's depth."""
    top_k = table.depth
    if table.actions and table.fusion == "none" and top_k and top_k <= _WORD_BITS:
        return _bit_set_values(table, masks, top_k, discount)
    rollouts, width = table.values.shape
    step = max(_CHUNK_CELLS // (len(masks) * width), 1)
    parts = (table.take(slice(start, start + step)) for start in range(0, rollouts, step))
    return np.concatenate([_ranked_values(part, masks, discount) for part in parts])


def column_gains(table: Table, discount: Discount) -> Floats:
    """(rollouts, columns) Each candidate's gain in the pool of all actions."""
    (pools,) = rank_pools(table, all_actions(table.actions))
    gains = np.zeros(table.values.shape)
    np.put_along_axis(gains, pools.columns[:, 0], _gains(table, pools, discount)[:, 0], axis=1)
    return gains


def largest_kept(table: Table) -> Floats:
    """(rollouts,) The largest magnitude of a value that is kept for some action alone."""
    found = table.found
    top_k = table.depth or found.shape[2]
    if table.fusion == "none":
        kept = found & (found.cumsum(axis=2) <= top_k)
    elif table.fusion == "rrf":
        kept = table.scores >= rrf_share(top_k)
    else:
        kept = found & (np.argsort(-table.scores, kind="stable").argsort() < top_k)
    largest: Floats = (np.abs(table.values) * kept.any(axis=1)).max(axis=1)
    return largest


def _divisors(positions: int, discount: Discount) -> Floats:
    return np.log2(np.arange(2, positions + 2)) if discount == "dcg" else np.ones(positions)


def _gains(table: Table, pools: Pools, discount: Discount) -> Floats:
    rollouts, width = table.values.shape
    gains: Floats = table.values.take(pools.columns + width * np.arange(rollouts)[:, None, None])
    gains *= pools.present
    gains /= _divisors(gains.shape[-1], discount)
    return gains


def _ranked_values(table: Table, masks: Masks, discount: Discount) -> Floats:
    chunks = [ordered_sum(_gains(table, pools, discount)) for pools in rank_pools(table, masks)]
    return np.concatenate(chunks, axis=1)


def _bit_set_values(table: Table, masks: Masks, top_k: int, discount: Discount) -> Floats:
    """With one order for all pools, a pool is a bit set, and its top is its lowest bits."""
    found = table.found
    step = max(_CHUNK_SUBSETS // len(masks), 1)
    # Dividing by infinity drops the candidates past the cut-off.
    divisors = np.append(_divisors(top_k, discount), np.full(top_k, np.inf))
    chunks = [slice(start, start + step) for start in range(0, len(found), step)]
    return np.concatenate(
        [_sum_lowest_bits(found[rows], table.values[rows], masks, divisors) for rows in chunks]
    )


def _sum_lowest_bits(
    found: NDArray[np.bool_], values: Floats, masks: Masks, divisors: Floats
) -> Floats:
    rollouts, _, width = found.shape
    top_k = len(divisors) // 2
    totals = np.zeros(rollouts * len(masks))
    taken = np.zeros(len(totals), np.intp)
    for start in range(0, width, _WORD_BITS):
        word = slice(start, min(start + _WORD_BITS, width))
        bits = 1 << np.arange(word.stop - start)
        pools = fuse(np.bitwise_or, found[:, :, word] @ bits, masks).ravel()
        unfilled = np.flatnonzero((taken < top_k) & (pools != 0))
        pools, total, count = pools[unfilled], totals[unfilled], taken[unfilled]
        # frexp gives bit b the exponent b + 1, and an exhausted pool the exponent 0.
        by_exponent = np.zeros((rollouts, 64))
        by_exponent[:, 1 : 1 + len(bits)] = values[:, word]
        rows = unfilled // len(masks) * 64
        for _ in range(top_k - count.min(initial=top_k)):
            lowest = pools & -pools
            pools ^= lowest
            exponents = np.frexp(lowest)[1]
            total += by_exponent.take(rows + exponents) / divisors.take(count)
            count += exponents > 0
        totals[unfilled], taken[unfilled] = total, count
    return totals.reshape(rollouts, -1)
