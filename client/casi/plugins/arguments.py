"""Turns calls into what a plug-in is given.

A batch has tens of thousands of rows, and most plug-ins read few columns, so a column of a pool or
of a table is built when it is first read.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from casi.plugins.calls import CandidateTable, PoolCalls
from casi.pools import Candidate, Pool, PoolTable

_lazy: Any = functools.cached_property


def _fields(instance: Any) -> tuple[Any, ...]:
    return tuple(getattr(instance, field.name) for field in dataclasses.fields(instance))


class _Columns:
    """The columns of all of a table's pools, end to end. Each pool takes its own span of them."""

    def __init__(self, calls: PoolCalls) -> None:
        self.calls = calls
        self.table = calls.candidates

    def _gathered(self, column: Any) -> Any:
        if isinstance(column, list | tuple):
            column = np.fromiter(column, object, len(column))
        # `take` would first widen the rows into a second array, whose fresh pages cost as much.
        return None if column is None else column[self.calls.rows]

    keys = _lazy(lambda self: self._gathered(self.table.keys()))
    texts = _lazy(lambda self: self._gathered(self.table.texts))
    payloads = _lazy(lambda self: self._gathered(self.table.payloads))
    values = _lazy(lambda self: self._gathered(self.table.values))
    rank_scores = _lazy(lambda self: np.require(self.calls.row_scores(), requirements="W"))


class _Span:
    """A pool's part of one of the `_Columns`, cut out when it is first read."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, pool: Any, _: type | None = None) -> Any:
        if pool is None:
            return self
        columns, start, end = pool._place
        if (part := getattr(columns, self._name)) is not None:
            part = part[start:end]
            part = part.tolist() if part.dtype.hasobject else part
        pool.__dict__[self._name] = part
        return part


class LazyPool(Pool):
    _place: tuple[_Columns, int, int]

    query = _lazy(lambda self: self._place[0].table.query)
    context = _lazy(lambda self: dict(self._place[0].table.context))
    keys: Any = _Span()
    rank_scores: Any = _Span()
    values: Any = _Span()
    texts: Any = _Span()
    payloads: Any = _Span()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pool that is sent to another process does not take the whole table along."""
        return Pool, _fields(self)


class LazyTable(PoolTable):
    _calls: PoolCalls

    query = _lazy(lambda self: self._calls.candidates.query)
    context = _lazy(lambda self: dict(self._calls.candidates.context))
    keys = _lazy(lambda self: self._calls.candidates.keys())
    texts = _lazy(lambda self: self._calls.candidates.texts)
    payloads = _lazy(lambda self: self._calls.candidates.payloads)
    values = _lazy(lambda self: copy.copy(self._calls.candidates.values))
    rows = _lazy(lambda self: _padded(self._calls, self._calls.rows, -1, np.intp))
    rank_scores = _lazy(lambda self: _padded(self._calls, self._calls.row_scores(), -np.inf, float))

    def __len__(self) -> int:
        return len(self._calls) if "_calls" in vars(self) else len(self.rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return PoolTable, _fields(self)


def pools_of(calls: PoolCalls) -> list[LazyPool]:
    columns, pools = _Columns(calls), []
    for start, end in itertools.pairwise([0, *calls.sizes.cumsum().tolist()]):
        pool = LazyPool.__new__(LazyPool)
        pool.__dict__["_place"] = columns, start, end
        pools.append(pool)
    return pools


def leading_keys(pool: LazyPool, count: int | None) -> list[str]:
    """In pool order, whatever a plug-in has done to the list that it was given."""
    columns, start, end = pool._place
    keys: list[str] = columns.keys[start:end][:count].tolist()
    return keys


def table_of(calls: PoolCalls) -> PoolTable:
    table = LazyTable.__new__(LazyTable)
    table.__dict__["_calls"] = calls
    return table


def candidates_of(table: CandidateTable) -> list[Candidate]:
    query, context = table.query, dict(table.context)
    rows = itertools.zip_longest(table.keys(), table.texts or (), table.payloads or ())
    return [Candidate(query, context.copy(), key, text, payload) for key, text, payload in rows]


def occupied(calls: PoolCalls) -> NDArray[np.bool_]:
    """Which cells of a table of these pools are not padding."""
    return np.arange(calls.sizes.max(), dtype=calls.sizes.dtype) < calls.sizes[:, None]


def _padded(calls: PoolCalls, cells: NDArray[Any], padding: float, dtype: type) -> NDArray[Any]:
    mask = occupied(calls)
    table: NDArray[Any] = np.full(mask.shape, padding, dtype)
    table[mask] = cells
    return table
