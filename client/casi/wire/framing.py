"""Protobuf's length-delimited framing.

A packed column of fixed-width numbers is its little-endian bytes in such a frame, and messages
merge by concatenation. Framing whole columns avoids the runtime's loop over their entries.
"""

from __future__ import annotations


def frame(field_number: int, *parts: bytes) -> bytes:
    """The encoding of one field, numbered below 16, whose content is `parts` joined."""
    header = [field_number << 3 | 2]
    size = sum(map(len, parts))
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return b"".join((bytes((*header, size)), *parts))
