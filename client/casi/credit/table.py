"""Snapshots as rectangular arrays: which action found which candidate, and with what score."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from casi import limits
from casi.credit.snapshot import Snapshot
from casi.credit.subsets import Floats, Indexes, Turn, masks_of
from casi.credit.validation import Entries, check_work, read_entries
from casi.errors import InvalidInputError
from casi.options import Fusion

RRF_UNIT = 2**40
_RRF_OFFSET = 60
_BLOCK_ENTRIES = 2**18  # bounds the memory of a block's columns


@dataclass(frozen=True)
class Table:
    """Rollouts with equal turns, and a column for each distinct candidate.

    Columns are in order of key or, with fusion "none", in the order of every pool. Rollouts with
    fewer candidates are padded with columns that no action found.
    """

    fusion: Fusion
    depth: int | None
    """Candidates that cannot be among any pool's first `depth` may have no column."""
    turns: tuple[Turn, ...]
    positions: Indexes
    """(rollouts,) Where each is among the snapshots that were tabulated."""
    widths: Indexes
    """(rollouts,) Columns before the padding."""
    scores: Floats
    """(rollouts, actions, columns) -inf where not found. With "rrf", the integer share."""
    values: Floats
    """(rollouts, columns)"""
    entries: Indexes
    """(rollouts, columns) An entry of the snapshot that lists the candidate."""
    start: int = 0
    is_window: bool = False
    """A window has only some turns of its rollout, from the action `start`. Before them is one
    action that stands for all the earlier ones, and after them one for all the later ones."""

    @property
    def actions(self) -> int:
        return int(self.scores.shape[1])

    @property
    def own(self) -> slice:
        """The actions that are the snapshot's own, and so get credit."""
        return slice(1, -1) if self.is_window else slice(None)

    @property
    def found(self) -> NDArray[np.bool_]:
        return self.scores > -np.inf

    @functools.cached_property
    def finders(self) -> NDArray[np.unsignedinteger]:
        """(rollouts, columns) The mask of the actions that found each, in the narrowest type."""
        return masks_of(self.found).astype(np.min_scalar_type(2**self.actions - 1))

    def take(self, rows: Sequence[int] | slice) -> Table:
        width = max(self.widths[rows].max(), 1)
        return Table(
            self.fusion,
            self.depth,
            self.turns,
            self.positions[rows],
            self.widths[rows],
            self.scores[rows, :, :width],
            self.values[rows, :width],
            self.entries[rows, :width],
            self.start,
            self.is_window,
        )


def rrf_share(rank: int | Indexes) -> int | Indexes:
    """2**40 // (60 + rank): in integers, so that the order of addition cannot break a tie."""
    return RRF_UNIT // (_RRF_OFFSET + rank)


def tabulate(snapshots: Sequence[Snapshot], fusion: Fusion, depth: int | None) -> Iterator[Table]:
    """Checks every candidate, and puts snapshots of like shape in the same table."""
    shapes: dict[tuple[int, int], list[int]] = defaultdict(list)
    for position, snapshot in enumerate(snapshots):
        longest = max(snapshot.counts, default=0)
        shapes[len(snapshot.counts), max(longest.bit_length(), 5)].append(position)
    for (actions, length_bits), positions in shapes.items():
        is_long = actions > limits.MAX_MASK_ACTIONS
        step = 1 if is_long else max(_BLOCK_ENTRIES // (max(actions, 1) << length_bits), 1)
        for start in range(0, len(positions), step):
            block = positions[start : start + step]
            entries = read_entries([snapshots[position] for position in block], fusion)
            table = _table(entries, np.array(block), fusion, depth)
            yield from (
                _windows(table, snapshots[block[0]]) if is_long else _by_turns(table, snapshots)
            )


def _by_turns(table: Table, snapshots: Sequence[Snapshot]) -> Iterator[Table]:
    alike: dict[tuple[Turn, ...], list[int]] = defaultdict(list)
    for row, position in enumerate(table.positions.tolist()):
        alike[snapshots[position].split_turns()].append(row)
    for turns, rows in alike.items():
        yield replace(table if len(alike) == 1 else table.take(rows), turns=turns)


def _windows(table: Table, snapshot: Snapshot) -> Iterator[Table]:
    """Splits a rollout whose subsets do not fit a mask.

    A subset holds all of the earlier turns or none of the later ones, so either can be one action.
    """
    runs: list[list[Turn]] = []
    for turn in snapshot.split_turns():
        if turn.size > limits.MAX_TURN_ACTIONS:
            raise InvalidInputError(
                f"rollout {snapshot.index}: {table.actions} actions, {turn.size} of them in one "
                f"turn; the limit is {limits.MAX_MASK_ACTIONS} actions, or {limits.MAX_ACTIONS} "
                f"in turns of at most {limits.MAX_TURN_ACTIONS}"
            )
        if not runs or turn.stop - runs[-1][0].start > limits.MAX_TURN_ACTIONS:
            runs.append([])
        runs[-1].append(turn)
    for run in runs:
        start, stop = run[0].start, run[-1].stop
        earlier, own, later = np.split(table.scores, [start, stop], axis=1)
        scores = np.hstack([_merged(earlier, table.fusion), own, _merged(later, table.fusion)])
        stops = [0, 1, *(turn.stop - start + 1 for turn in run), stop - start + 2]
        turns = tuple(itertools.starmap(Turn, itertools.pairwise(stops)))
        yield replace(table, turns=turns, scores=scores, start=start, is_window=True)


def _merged(scores: Floats, fusion: Fusion) -> Floats:
    """The scores of one action whose pool is that of all these."""
    best: Floats = scores.max(axis=1, keepdims=True, initial=-np.inf)
    if fusion != "rrf":
        return best
    return np.where(best > 0, scores.clip(min=0).sum(axis=1, keepdims=True), best)


def _table(entries: Entries, positions: Indexes, fusion: Fusion, depth: int | None) -> Table:
    lists, candidates, scores = _without_repeats(entries)
    counts = entries.counts.ravel()
    if len(lists) < len(entries.candidates):
        counts = np.bincount(lists, minlength=len(counts))
    if fusion == "rrf":
        scores = _rrf_shares(scores, counts)

    needed = np.zeros(len(entries.candidates), bool)
    needed[candidates.compress(scores >= _cutoffs(scores, counts, depth).repeat(counts))] = True
    # A candidate behind `depth` others in every list that has it is behind them in every pool,
    # unless reciprocal ranks from several lists add up.
    if fusion == "rrf":
        needed |= np.bincount(candidates, minlength=len(needed)) > 1

    columns, is_column = _columns(entries, np.flatnonzero(needed), fusion)
    column_of = np.empty(len(needed), np.intp)
    column_of[columns[is_column]] = np.nonzero(is_column)[1]
    kept = np.flatnonzero(needed.take(candidates))
    check_work("actions times candidates", len(counts) * columns.shape[1], limits.MAX_TABLE_CELLS)
    table = np.full(len(counts) * columns.shape[1], -np.inf)
    cells = lists.take(kept) * columns.shape[1] + column_of.take(candidates.take(kept))
    table[cells] = scores.take(kept)
    return Table(
        fusion,
        depth,
        (Turn(0, entries.counts.shape[1]),),
        positions,
        is_column.sum(axis=1),
        table.reshape(*entries.counts.shape, columns.shape[1]),
        _spread(entries.values[columns[is_column]], is_column, 0.0),
        columns - entries.starts[:, None],
    )


def _without_repeats(entries: Entries) -> tuple[Indexes, Indexes, Floats]:
    """Each entry's list, candidate and score. A key that a list repeats keeps its best place."""
    lists = np.arange(entries.counts.size).repeat(entries.counts.ravel())
    pairs = lists * len(lists) + entries.candidates
    ordered = pairs.astype(np.min_scalar_type(2**16 + entries.counts.size * len(lists)))
    ordered.sort()
    is_first = ordered[1:] != ordered[:-1]
    if is_first.all():
        return lists, entries.candidates, entries.scores
    best = np.sort(np.lexsort((-entries.scores, pairs))[np.append(True, is_first)])
    return lists[best], entries.candidates[best], entries.scores[best]


def _rrf_shares(scores: Floats, counts: Indexes) -> Floats:
    """Rank starts at 1, and goes by score, then by list order."""
    filled = _filled(counts)
    order = np.argsort(_spread(-scores, filled, np.inf), axis=1, kind="stable")
    shares = np.empty(filled.shape)
    np.put_along_axis(shares, order, rrf_share(np.arange(1, filled.shape[1] + 1)), axis=1)
    return shares[filled]


def _cutoffs(scores: Floats, counts: Indexes, depth: int | None) -> Floats:
    """The score at position `depth` of each list, or -inf if it is no longer than that."""
    if depth is None or depth >= counts.max(initial=0):
        return np.full(len(counts), -np.inf)
    return np.partition(_spread(scores, _filled(counts), -np.inf), -depth, axis=1)[:, -depth]


def _columns(
    entries: Entries, candidates: Indexes, fusion: Fusion
) -> tuple[Indexes, NDArray[np.bool_]]:
    """Each rollout's candidates in a sorted row, and which places of the rows are not padding."""
    filled = _filled(np.bincount(entries.rollouts[candidates], minlength=len(entries.counts)))
    rows = _spread(candidates, filled, 0)
    if not len(candidates):
        return rows, filled
    offsets = np.arange(0, rows.size, rows.shape[1])[:, None]
    by_score = np.where(filled, -entries.scores.take(rows) if fusion == "none" else 0.0, np.inf)
    order = by_score.argsort(axis=1) + offsets
    in_order = by_score.take(order)
    if ((in_order[:, 1:] == in_order[:, :-1]) & filled[:, 1:]).any():  # keys decide ties
        by_key = entries.words.take(rows, axis=0).byteswap().transpose(2, 0, 1)[::-1]
        order = np.lexsort((*by_key, by_score)) + offsets
    return rows.take(order), filled


def _filled(lengths: Indexes) -> NDArray[np.bool_]:
    return np.arange(lengths.max(initial=1)) < lengths[:, None]


def _spread(items: NDArray[Any], filled: NDArray[np.bool_], padding: float) -> NDArray[Any]:
    """Lays `items` out in rows, at the places that are `filled`."""
    if items.size == filled.size:
        return items.reshape(filled.shape)
    rows = np.full(filled.shape, padding, items.dtype)
    rows[filled] = items
    return rows
