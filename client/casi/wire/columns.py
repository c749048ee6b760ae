"""Packs an action's columns, from the lists, arrays and tensors that retrievers return.

A column that cannot be read for certain raises a TypeError or a ValueError that says why.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, KeysView, Mapping, Set, Sized
from typing import Any

import numpy as np

from casi.keys import key_strings

_EPSILONS = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23}
_PLAIN_NUMBERS = (float, int)


def pack_keys(column: Any) -> bytes:
    """Each key in UTF-8, and a zero byte."""
    if type(column) is not list:
        _length(column)
        if isinstance(column, np.ndarray) and column.dtype.kind in "iu":
            return b"%d\0" * len(column) % tuple(column.tolist())
    keys = column if type(column) is list else _as_list(column)
    try:
        return "\0".join(keys).encode() + b"\0" if len(keys) else b""
    except TypeError:
        if set(map(type, keys)) == {int}:
            return b"%d\0" * len(keys) % tuple(keys)
        return "\0".join([*key_strings(column), ""]).encode()


def pack_doubles(column: Any, count: int) -> bytes:
    """Zeros, for a column that was left out."""
    if type(column) is not list or len(column) != count:
        if column is None:
            return bytes(8 * count)
        _check_length(column, count)
        if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
            return column.astype("<f8", copy=False).tobytes()
        column = _as_list(column)
    try:
        return _doubles_packer(count)(*column)
    except struct.error:
        raise TypeError(next(filter(None, map(_fault, range(count), column)))) from None


class Numbering(dict[Any, int]):
    """Numbers each distinct text, or payload, of a group. The number of None is -1."""

    def __init__(self, kind: type) -> None:
        self[None], self._kind = -1, kind

    def __missing__(self, item: object) -> int:
        if not isinstance(item, self._kind):
            raise TypeError(f"expected {self._kind.__name__}, not {type(item).__name__}")
        return self.setdefault(item, len(self) - 1)

    def pack(self, column: Any, count: int) -> bytes:
        if column is None:
            return b"\xff" * 4 * count
        _check_length(column, count)
        return struct.pack(f"<{count}i", *map(self.__getitem__, column))


def epsilon(*columns: Any) -> float:
    """The machine epsilon of the narrowest type in numeric columns: 0 for doubles and integers."""
    if _are_plain(columns):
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


def _length(column: Any) -> int:
    """The number of entries, if they have an order and are all there."""
    if type(column) is list:
        return len(column)
    kind = type(column).__name__
    if hasattr(column, "ndim"):
        if column.ndim != 1:
            raise ValueError(f"expected one dimension, not shape {tuple(column.shape)}")
        if hasattr(column, "filled") and np.ma.is_masked(column):
            raise ValueError(f"entry {column.mask.argmax()} is missing (masked)")
    elif isinstance(column, str | bytes | bytearray):
        raise TypeError("expected a list or an array, not one string")
    elif isinstance(column, Mapping):
        raise TypeError(f"expected a list or an array in the order of keys, not a {kind}")
    elif isinstance(column, Set) and not isinstance(column, KeysView):
        raise TypeError(f"expected a list or an array, not a {kind}, which has no order")
    elif not isinstance(column, Sized):
        raise TypeError(f"expected a list or an array, not a {kind}")
    return len(column)


def _check_length(column: Any, count: int) -> None:
    if (entries := _length(column)) != count:
        raise ValueError(f"{entries} entries for {count} keys")


def _are_plain(columns: tuple[Any, ...]) -> bool:
    """Whether all entries are Python's own numbers. Their sum is the quickest way to tell."""
    try:
        for each in columns:
            if type(each) is not list or (each and type(each[0]) not in _PLAIN_NUMBERS):
                return False
        return type(sum(map(sum, columns))) in _PLAIN_NUMBERS
    except TypeError:
        return False


def _as_list(column: Any) -> Any:
    """Also a tensor, of any type and on any device."""
    return column.tolist() if hasattr(column, "tolist") else column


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
