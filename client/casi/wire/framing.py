"""Protobuf's length-delimited framing.

A packed column of fixed-width numbers is its little-endian bytes in such a frame, and messages
merge by concatenation. Framing whole columns avoids the runtime's loop over their entries.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from google.protobuf.message import DecodeError

_VARINT, _FRAMED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def frame(field_number: int, *parts: bytes) -> bytes:
    """The encoding of one field whose content is `parts` joined."""
    return b"".join((frame_header(field_number, sum(map(len, parts))), *parts))


@functools.lru_cache(maxsize=1024)
def frame_header(field_number: int, size: int) -> bytes:
    """What goes before `size` bytes of content."""
    header = bytearray()
    for number in (field_number << 3 | _FRAMED, size):
        while number >= 0x80:
            header.append(number & 0x7F | 0x80)
            number >>= 7
        header.append(number)
    return bytes(header)


def frames(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The number and content of each field of a message, without parsing or copying them."""
    end = 0
    while end < len(message):
        tag, start = _varint(message, end)
        if tag & 7 == _FRAMED:
            size, start = _varint(message, start)
            end = start + size
        elif tag & 7 == _VARINT:
            _, end = _varint(message, start)
        elif tag & 7 in _FIXED_SIZES:
            end = start + _FIXED_SIZES[tag & 7]
        else:
            raise DecodeError("a field has an unknown wire type")
        if end > len(message):
            raise DecodeError("a field runs past the end of its message")
        yield tag >> 3, message[start:end]


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    """The number at `start`, and where it ends."""
    if start < len(message) and (number := message[start]) < 0x80:
        return number, start + 1
    number = 0
    for index, byte in enumerate(message[start : start + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, start + index + 1
    raise DecodeError("a number is cut short")
