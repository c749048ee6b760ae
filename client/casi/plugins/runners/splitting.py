"""Splits a batch into requests that a remote evaluator will take."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from casi.plugins.calls import Calls, CandidateTable, PoolCalls

Encoder = Callable[[Sequence[Calls]], bytes]

_OVERSIZE_MARGIN = 1.25


def split(
    batch: Sequence[Calls], encode: Encoder, limit: float
) -> Iterator[tuple[Sequence[Calls], bytes]]:
    """The calls in order, with their requests of at most `limit` bytes, as evaluator.proto says."""
    request = encode(batch)
    if len(request) > limit and len(batch) == 1 and isinstance(pools := batch[0], PoolCalls):
        # A remote must take the longest pool in any case, and sending the others apart from it
        # would repeat its texts for each of them.
        longest = int(pools.sizes.argmax())
        if (least := len(encode([_part(pools, longest, longest + 1)]))) > limit:
            limit = _OVERSIZE_MARGIN * least
    if len(request) <= limit or sum(map(len, batch)) == 1:
        yield batch, request
        return
    del request
    if len(batch) == 1:
        count = len(batch[0])
        batch = [_part(batch[0], 0, count // 2), _part(batch[0], count // 2, count)]
    yield from split(batch[: len(batch) // 2], encode, limit)
    yield from split(batch[len(batch) // 2 :], encode, limit)


def _part(calls: Calls, first: int, last: int) -> Calls:
    """Some of the calls, with only the candidates that they need."""
    if isinstance(calls, CandidateTable):
        return _subtable(calls, np.arange(first, last))
    cells = slice(int(calls.sizes[:first].sum()), int(calls.sizes[:last].sum()))
    needed, rows = np.unique(calls.rows[cells], return_inverse=True)
    scores = calls.rank_scores[cells] if calls.fused else calls.rank_scores[needed]
    table = _subtable(calls.candidates, needed)
    return PoolCalls(table, calls.sizes[first:last], rows, scores, calls.fused)


def _subtable(table: CandidateTable, rows: NDArray[np.integer]) -> CandidateTable:
    def take(column: Sequence[Any] | None) -> Any:
        return None if column is None else [column[row] for row in rows.tolist()]

    return CandidateTable(
        table.query,
        table.context,
        b"\0".join([*take(table.packed_keys.split(b"\0")), b""]),
        None if table.values is None else table.values.take(rows),
        take(table.texts),
        take(table.payloads),
    )
