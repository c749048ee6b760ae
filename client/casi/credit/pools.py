"""The pool of a subset: its actions' candidates, merged and put in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from casi.credit.keys import Words
from casi.credit.subsets import Floats, Indexes, Masks, fold_subsets, runs
from casi.credit.table import RRF_UNIT, Table

_COLUMN_BITS = 19  # enough for one rollout's candidates, and leaves 44 for a fused score
_CHUNK_CELLS = 2**18
_HALF, _LOW_HALF = np.uint64(32), np.uint64(2**32 - 1)


@dataclass(frozen=True)
class Pools:
    """Pools as (rollouts, subsets, positions) arrays, cut to the table's depth."""

    ranked: NDArray[np.int64]
    """The column, less the fused strength in the high bits: so ascending, and padding is >= 0."""
    levels: Floats | None
    """The score of each strength, for fusions that pick a score and do not add them."""

    @property
    def present(self) -> NDArray[np.bool_]:
        return self.ranked < 0

    @property
    def columns(self) -> Indexes:
        return self.ranked & np.int64(2**_COLUMN_BITS - 1)

    @property
    def scores(self) -> Floats:
        strengths = -(self.ranked >> _COLUMN_BITS)
        return strengths / RRF_UNIT if self.levels is None else self.levels.take(strengths)


def rank_pools(table: Table, masks: Masks) -> Iterator[Pools]:
    """The pools of `masks`, a few subsets at a time so that memory stays bounded.

    Order is by fused score, then by key. Both go into one integer, which makes it one plain sort.
    """
    strengths, levels = _strengths(table)
    combine = np.add if table.fusion == "rrf" else np.maximum
    rollouts, _, width = strengths.shape
    depth = min(table.depth or width, width)
    step = max(_CHUNK_CELLS // (rollouts * width), 1)
    for start in range(0, len(masks), step):
        ranked = fuse(combine, strengths, masks[start : start + step])
        np.subtract(np.arange(width), ranked, out=ranked)
        if width > 8 * depth:
            ranked.partition(depth)
            ranked = ranked[..., :depth]
        ranked.sort()
        yield Pools(ranked[..., :depth], levels)


def list_pools(
    table: Table, rows: Indexes, masks: Masks
) -> tuple[Indexes, NDArray[np.bool_], Floats]:
    """The pool of `masks[i]` in rollout `rows[i]`, for each i, end to end.

    Returns its candidates as `i * width + column`, which (rollouts, columns) are in any of the
    pools, and the candidates' scores unless fusion is "none".
    """
    if _is_in_order(table):
        finders, masks = table.finders, masks.astype(table.finders.dtype)
        np.bitwise_or.at(wanted := np.zeros(len(finders), masks.dtype), rows, masks)
        cells = np.flatnonzero((finders.take(rows, axis=0) & masks[:, None]) != 0)
        return cells, (finders & wanted[:, None]) != 0, np.empty(0)
    listed, scores, is_used = [], [], np.zeros(table.values.shape, bool)
    for alike in runs(np.arange(len(rows)), rows):
        first, row = alike[0], rows[alike[0]]
        for pools in rank_pools(table.take(slice(row, row + 1)), masks[alike]):
            columns, present = pools.columns[0], pools.present[0]
            starts = (first + np.arange(len(columns))) * table.values.shape[1]
            listed.append((columns + starts[:, None])[present])
            scores.append(pools.scores[0][present])
            is_used[row, columns[present]] = True
            first += len(columns)
    return np.concatenate(listed), is_used, np.concatenate(scores)


def sum_pools(
    table: Table, masks: Masks, terms: Words, with_scores: Callable[[Words, Floats], Words] | None
) -> tuple[Words, Indexes]:
    """The wrapping sum of (2, rollouts, columns) terms over each pool, and the pools' sizes.

    `with_scores` changes each term by its candidate's score in that pool.
    """
    rollouts, width = table.values.shape
    sums, sizes = [], []
    if _is_in_order(table):
        # In halves of 32 bits, the sums are exact in doubles, and so one matrix product.
        parts = np.concatenate([terms & _LOW_HALF, terms >> _HALF, np.ones_like(terms[:1])])
        weights, finders = parts.astype(float), table.finders[:, None]
        if (kinds := 2**table.actions) < min(width, 4 * len(masks)):
            # Columns that the same actions found are in the same pools, so they are added up first.
            slots = (table.finders + kinds * np.arange(rollouts)[:, None]).ravel()
            weights = np.array([np.bincount(slots, w.ravel(), rollouts * kinds) for w in weights])
            finders = np.arange(kinds)[None, None]
        by_column = weights.reshape(len(parts), rollouts, -1).transpose(1, 2, 0)
        step = max(_CHUNK_CELLS // (rollouts * width), 1)
        for start in range(0, len(masks), step):
            present = (finders & masks[start : start + step, None].astype(finders.dtype)) != 0
            totals = (present.astype(float) @ by_column).astype(np.uint64).transpose(2, 0, 1)
            sums.append(totals[:2] + (totals[2:4] << _HALF))
            sizes.append(totals[4].astype(np.intp))
    else:
        offsets = width * np.arange(rollouts)[:, None, None]
        for pools in rank_pools(table, masks):
            listed = terms.reshape(2, -1).take(pools.columns + offsets, axis=1)
            listed = with_scores(listed, pools.scores) if with_scores else listed
            sums.append((listed * pools.present).sum(axis=3))
            sizes.append(pools.present.sum(axis=2))
    return np.concatenate(sums, axis=2), np.concatenate(sizes, axis=1)


def _is_in_order(table: Table) -> bool:
    """Whether a pool is just the columns that its actions found, with nothing to sort or cut."""
    return table.fusion == "none" and not table.depth


def _strengths(table: Table) -> tuple[NDArray[np.int64], Floats | None]:
    """Scores as positive integers of the same order, and 0 where not found."""
    if table.fusion == "rrf":
        return table.scores.clip(min=0).astype(np.int64) << _COLUMN_BITS, None
    found = table.found
    levels, ranks = np.unique(table.scores[found] + 0.0, return_inverse=True)  # + 0.0 unsigns -0.0
    strengths = np.zeros(found.shape, np.int64)
    strengths[found] = (ranks + 1) << _COLUMN_BITS
    return strengths, np.append(0.0, levels)


def fuse(combine: np.ufunc, strengths: NDArray[np.int64], masks: Masks) -> NDArray[np.int64]:
    """Combines each subset's rows, from a table of the subsets of a few actions at a time."""
    span = min(max((len(masks) - 1).bit_length(), 1), 8)

    def part(first: int) -> NDArray[np.int64]:
        picks = (masks >> np.uint64(first)) & np.uint64(2**span - 1)
        return fold_subsets(combine, strengths[:, first : first + span]).take(picks.view(int), 1)

    fused = part(0)
    for first in range(span, strengths.shape[1], span):
        combine(fused, part(first), out=fused)
    return fused
