"""The pool of a subset: its actions' candidates, merged and put in order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from casi_server.credit.subsets import Floats, Indexes, Masks, fold_subsets, masks_of
from casi_server.credit.table import RRF_UNIT, Table

_COLUMN_BITS = 20  # enough for one rollout's candidates, and leaves 43 for a fused score
_CHUNK_CELLS = 2**18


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
        ranked = _fuse(combine, strengths, masks[start : start + step])
        np.subtract(np.arange(width), ranked, out=ranked)
        if width > 8 * depth:
            ranked.partition(depth)
            ranked = ranked[..., :depth]
        ranked.sort()
        yield Pools(ranked[..., :depth], levels)


def listed_pools(table: Table, masks: Masks) -> Iterator[tuple[Indexes, Floats, Indexes]]:
    """One rollout's pools end to end, a few at a time: their columns, scores and sizes."""
    if table.fusion == "none" and not table.depth:
        # The columns are in the order of every pool already, so there is nothing to sort.
        owners, scores = masks_of(table.found[0].T), table.scores[0].max(axis=0) + 0.0
        step = max(_CHUNK_CELLS // len(owners), 1)
        for start in range(0, len(masks), step):
            present = (masks[start : start + step, None] & owners) != 0
            columns = np.tile(np.arange(len(owners)), len(present)).compress(present.ravel())
            yield columns, scores.take(columns), present.sum(axis=1)
    else:
        for pools in rank_pools(table, masks):
            present = pools.present[0]
            yield pools.columns[0][present], pools.scores[0][present], present.sum(axis=1)


def _strengths(table: Table) -> tuple[NDArray[np.int64], Floats | None]:
    """Scores as positive integers of the same order, and 0 where not found."""
    if table.fusion == "rrf":
        return table.scores.clip(min=0).astype(np.int64) << _COLUMN_BITS, None
    found = table.found
    levels, ranks = np.unique(table.scores[found] + 0.0, return_inverse=True)  # + 0.0 unsigns -0.0
    strengths = np.zeros(found.shape, np.int64)
    strengths[found] = (ranks + 1) << _COLUMN_BITS
    return strengths, np.append(0.0, levels)


def _fuse(combine: np.ufunc, strengths: NDArray[np.int64], masks: Masks) -> NDArray[np.int64]:
    """Combines each subset's rows, from a table of the subsets of a few actions at a time."""
    span = min(max((len(masks) - 1).bit_length(), 1), 8)

    def part(first: int) -> NDArray[np.int64]:
        picks = (masks >> np.uint64(first)) & np.uint64(2**span - 1)
        return fold_subsets(combine, strengths[:, first : first + span]).take(picks.view(int), 1)

    fused = part(0)
    for first in range(span, strengths.shape[1], span):
        combine(fused, part(first), out=fused)
    return fused
