"""Packs a rollout's columns, from the lists, arrays and tensors that retrievers return.

The packers take one column for each action. A column that cannot be read for certain raises a
TypeError or a ValueError that says why.
"""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Callable, KeysView, Mapping, Sequence, Set, Sized
from typing import Any

import numpy as np

from casi.keys import key_strings

_EPSILONS = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23}
_PLAIN_NUMBERS = (float, int)


def lengths(columns: Sequence[Any]) -> list[int]:
    """The numbers of entries, if they have an order and are all there."""
    return [len(each) if type(each) is list else _any_length(each) for each in columns]


def pack_keys(columns: Sequence[Any]) -> list[bytes]:
    """Each key in UTF-8, and a zero byte."""
    if set(map(type, columns)) == {list}:
        with contextlib.suppress(TypeError):
            return ["\0".join([*map("\0".join, filter(None, columns)), ""]).encode()]
    return list(map(_pack_any_keys, columns))


def pack_doubles(columns: Sequence[Any]) -> list[bytes]:
    try:
        return [
            _doubles_packer(len(each))(*each) if type(each) is list else _pack_any_doubles(each)
            for each in columns
        ]
    except struct.error:
        faults = (_fault(*entry) for each in columns for entry in enumerate(_as_list(each)))
        raise TypeError(next(filter(None, faults))) from None


def epsilon(*columns: Any) -> float:
    """The machine epsilon of the narrowest type in numeric columns: 0 for doubles and integers."""
    if set(map(type, columns)) == {list} and _are_plain(columns):
        return 0.0
    dtypes = set()
    for column in columns:
        if hasattr(column, "dtype"):
            dtypes.add(column.dtype)
        elif hasattr(column, "tolist"):
            dtypes.add(np.asarray(column).dtype)
        else:
            dtypes.update(getattr(entry, "dtype", None) for entry in column)
    return max(map(_epsilon_of, dtypes), default=0.0)


def _any_length(column: Any) -> int:
    if hasattr(column, "ndim"):
        if column.ndim != 1:
            raise ValueError(f"expected one dimension, not shape {tuple(column.shape)}")
        if hasattr(column, "filled") and np.ma.is_masked(column):
            raise ValueError(f"entry {column.mask.argmax()} is missing (masked)")
    elif problem := _why_not_a_column(column):
        raise TypeError(f"expected a list or an array, not {problem}")
    return len(column)


def _are_plain(columns: Sequence[Any]) -> bool:
    """Whether all entries are Python's own numbers. Their sum is the quickest way to tell."""
    try:
        first = next(filter(None, columns), [0])[0]
        return type(first) in _PLAIN_NUMBERS and type(sum(map(sum, columns))) in _PLAIN_NUMBERS
    except TypeError:
        return False


def _as_list(column: Any) -> Any:
    """Also a tensor, of any type and on any device."""
    return column.tolist() if hasattr(column, "tolist") else column


def _pack_any_keys(column: Any) -> bytes:
    if isinstance(column, np.ndarray) and column.dtype.kind in "iu":
        return b"%d\0" * len(column) % tuple(column.tolist())
    return "\0".join([*key_strings(column), ""]).encode()


def _pack_any_doubles(column: Any) -> bytes:
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        return column.astype("<f8", copy=False).tobytes()
    return _doubles_packer(len(column))(*_as_list(column))


@functools.lru_cache(maxsize=64)
def _epsilon_of(dtype: object) -> float:
    """By name, which NumPy, torch, JAX and pandas agree on."""
    name = str(getattr(dtype, "name", dtype)).lower()
    return next((epsilon for narrow, epsilon in _EPSILONS.items() if narrow in name), 0.0)


@functools.lru_cache(maxsize=1024)
def _doubles_packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"<{count}d").pack


def _fault(index: int, entry: object) -> str | None:
    try:
        _doubles_packer(1)(entry)
    except struct.error:
        is_missing = repr(entry) in ("None", "<NA>")
        problem = "is missing" if is_missing else "is not a number that a double can hold"
        return f"entry {index} {problem} ({entry!r:.40})"
    return None


def _why_not_a_column(column: object) -> str | None:
    kind = type(column).__name__
    if isinstance(column, str | bytes | bytearray):
        return "one string"
    if isinstance(column, Mapping):
        return f"a {kind}; list one entry for each candidate, in the order of keys"
    if isinstance(column, Set) and not isinstance(column, KeysView):
        return f"a {kind}, which has no order"
    return None if isinstance(column, Sized) else f"a {kind}"
