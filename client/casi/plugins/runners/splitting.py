"""Splits a batch into requests that a remote evaluator will take."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from casi.plugins.calls import Calls, CandidateTable, PoolCalls

_FIELD_BYTES = 6  # at most, for a tag and a length
_CANDIDATE_BYTES = 24 + 3 * _FIELD_BYTES  # at most, besides its key, text and payload
_ROW_BYTES = 12  # an index and a score
_OVERSIZE_MARGIN = 1.25


def split(batch: Sequence[Calls], limit: int) -> Iterator[list[Calls]]:
    """The calls in order, in requests of at most `limit` bytes, as evaluator.proto promises."""
    request: list[Calls] = []
    used = 0
    for calls in batch:
        rough = _rough_bytes(calls)
        for piece, size in [(calls, rough)] if used + rough <= limit else _pieces(calls, limit):
            if request and used + size > limit:
                yield request
                request, used = [], 0
            request.append(piece)
            used += size
    yield request


def _pieces(calls: Calls, limit: int) -> Iterator[tuple[Calls, int]]:
    """Halves until each piece fits. Neighbouring pools share most, so few texts go twice."""
    table = _table(calls)
    keys = table.packed_keys.split(b"\0")[:-1]
    weights = _CANDIDATE_BYTES + _lengths(keys) + _lengths(table.payloads or [b""])
    weights += _lengths([text.encode() for text in table.texts or [""]])
    if isinstance(calls, PoolCalls):
        sizes, rows = calls.sizes.astype(np.intp), calls.rows
    else:
        sizes, rows = np.ones(len(keys), np.intp), np.arange(len(keys))
    edges = np.concatenate([[0], sizes.cumsum()])
    heading = _heading_bytes(table)
    largest = heading + (np.add.reduceat(weights.take(rows), edges[:-1]) + _ROW_BYTES * sizes).max()
    # A remote must take the largest pool in any case, and sending the others apart from it would
    # repeat its texts for each of them.
    room = limit if largest <= limit else _OVERSIZE_MARGIN * largest
    ranges = [(0, len(sizes))]
    while ranges:
        first, last = ranges.pop()
        cells = slice(edges[first], edges[last])
        needed = np.zeros(len(keys), bool)
        needed[rows[cells]] = True
        size = heading + weights[needed].sum() + _ROW_BYTES * len(rows[cells]) + 4 * (last - first)
        if size > room and last - first > 1:
            middle = (first + last) // 2
            ranges += [(middle, last), (first, middle)]
            continue
        piece: Calls = _subtable(table, keys, needed.nonzero()[0])
        if isinstance(calls, PoolCalls) and isinstance(piece, CandidateTable):
            scores = calls.rank_scores[cells if calls.fused else needed]
            renumbered = (needed.cumsum() - 1).take(rows[cells])
            piece = PoolCalls(piece, sizes[first:last], renumbered, scores, calls.fused)
        yield piece, int(size)


def _subtable(table: CandidateTable, keys: list[bytes], rows: NDArray[np.intp]) -> CandidateTable:
    chosen = rows.tolist()

    def take(column: Sequence[Any] | None) -> Any:
        return None if column is None else [column[row] for row in chosen]

    return CandidateTable(
        table.query,
        table.context,
        b"\0".join([*take(keys), b""]),
        None if table.values is None else table.values.take(rows),
        take(table.texts),
        take(table.payloads),
    )


def _rough_bytes(calls: Calls) -> int:
    """A loose bound that is quick to find."""
    table = _table(calls)
    size = _heading_bytes(table) + len(table.packed_keys) + _CANDIDATE_BYTES * len(table)
    size += 4 * sum(map(len, table.texts or ())) + sum(map(len, table.payloads or ()))
    if isinstance(calls, PoolCalls):
        size += _ROW_BYTES * len(calls.rows) + 4 * len(calls)
    return size


def _heading_bytes(table: CandidateTable) -> int:
    heading = [table.query, *table.context, *table.context.values()]
    return sum(len(text.encode()) + 2 * _FIELD_BYTES for text in heading) + 128


def _lengths(column: Sequence[bytes]) -> NDArray[np.int64]:
    return np.fromiter(map(len, column), np.int64, len(column))


def _table(calls: Calls) -> CandidateTable:
    return calls.candidates if isinstance(calls, PoolCalls) else calls
