"""Packs an action's columns, from the lists, arrays and tensors that retrievers return.

A column that cannot be read for certain raises a TypeError or a ValueError that says why.
"""

from __future__ import annotations

import functools
import numbers
import struct
import uuid
from collections.abc import Callable, KeysView, Mapping, Set, Sized
from typing import Any

import numpy as np

_EPSILONS = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23}


def length(column: Any) -> int:
    """The number of entries, if they have an order and are all there."""
    if type(column) is list:
        return len(column)
    if isinstance(column, np.ndarray) or hasattr(column, "ndim"):
        if column.ndim != 1:
            raise ValueError(f"expected one dimension, not shape {tuple(column.shape)}")
        if hasattr(column, "filled") and np.ma.is_masked(column):
            raise ValueError(f"entry {column.mask.argmax()} is missing (masked)")
    elif problem := _why_not_a_column(column):
        raise TypeError(f"expected a list or an array, not {problem}")
    return len(column)


def pack_keys(keys: Any) -> bytes:
    if isinstance(keys, np.ndarray) and keys.dtype.kind in "iu":
        return b"%d\0" * len(keys) % tuple(keys.tolist())
    if hasattr(keys, "tolist"):
        keys = keys.tolist()
    try:
        packed = "\0".join(keys) + "\0"
    except TypeError:
        for kind in set(map(type, keys)):
            if kind is bool or not issubclass(kind, str | numbers.Integral | uuid.UUID):
                raise TypeError(
                    f"a key is a string, an integer or a UUID, not {kind.__name__}"
                ) from None
        packed = "%s\0" * len(keys) % tuple(keys)
    return packed.encode()


def pack_doubles(column: Any) -> bytes:
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        return column.astype("<f8", copy=False).tobytes()
    if hasattr(column, "tolist"):  # a tensor, of any type and on any device
        column = column.tolist()
    try:
        return _doubles_packer(len(column))(*column)
    except struct.error:
        raise TypeError(next(filter(None, map(_fault, range(len(column)), column)))) from None


def epsilon(column: Any) -> float:
    """The machine epsilon of a numeric column's narrowest type, or 0 for doubles and integers."""
    if isinstance(column, list | tuple):
        if _is_plain(column):
            return 0.0
        dtypes = {getattr(entry, "dtype", None) for entry in column}
    else:
        dtypes = {column.dtype if hasattr(column, "dtype") else np.asarray(column).dtype}
    return max(map(_epsilon_of, dtypes), default=0.0)


def _is_plain(column: list[Any] | tuple[Any, ...]) -> bool:
    """Whether all entries are Python's own numbers. Their sum is the quickest way to tell."""
    try:
        return type(column[0]) in (float, int) and type(sum(column)) in (float, int)
    except (TypeError, OverflowError):
        return False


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
