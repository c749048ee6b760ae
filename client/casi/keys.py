"""The string that a candidate's key stands for, whatever type an index or a table gave it."""

from __future__ import annotations

import numbers
import uuid
from typing import Any

from casi.errors import InvalidInputError

_EXACT_BELOW = {2: 2**8, 4: 2**24, 8: 2**53}  # by a float's bytes; larger ids may have been rounded


def key_strings(keys: Any) -> list[str]:
    """`key_string` for each key of a list, an array or a tensor."""
    listed = keys.tolist() if hasattr(keys, "tolist") else list(keys)
    kinds = set(map(type, listed))
    if kinds <= {str}:
        return listed
    return list(map(str, listed) if kinds <= {str, int} else map(key_string, keys))


def key_string(key: Any) -> str:
    """7, 7.0, b"7" and a tensor of 7 are all "7", and a UUID is its usual string."""
    width = getattr(getattr(key, "dtype", None), "itemsize", 8)
    if getattr(key, "ndim", None) == 0:
        key = key.item()
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, uuid.UUID):
        return str(key)
    if isinstance(key, bytes):
        return key.decode(errors="backslashreplace")
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        return str(int(key))
    if isinstance(key, float) and key.is_integer():
        if abs(key) < _EXACT_BELOW.get(width, 0):
            return str(int(key))
        raise InvalidInputError(f"the key {key!r} may have been rounded; give it as an integer")
    raise InvalidInputError(f"a key is a string, a whole number or a UUID, not {key!r:.80}")
