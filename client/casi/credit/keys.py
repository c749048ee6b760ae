"""Compares candidates' keys in NumPy, without making a Python string for each."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import NDArray

from casi.credit.subsets import Indexes

Words = NDArray[np.uint64]

_MOST_WORDS = 8  # longer keys are numbered in Python, so that one of them cannot widen every row
_GOLDEN = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio, for Fibonacci hashing


def key_spans(packed_keys: bytes) -> tuple[Indexes, Indexes]:
    """Where each key starts, and its length without the zero byte after it."""
    codes, step = np.frombuffer(packed_keys, np.uint8), packed_keys.find(0) + 1
    count = len(codes) - np.count_nonzero(codes)
    if step and count * step == len(codes) and not codes[step - 1 :: step].any():
        return np.arange(0, len(codes), step), np.full(count, step - 1)  # as with UUIDs and hashes
    ends = np.flatnonzero(np.frombuffer(b"\0" + packed_keys, np.uint8) == 0)
    return ends[:-1], ends[1:] - ends[:-1] - 1


def key_words(packed_keys: bytes, starts: Indexes, lengths: Indexes) -> Words:
    """A row of words for each key.

    Rows are equal when the keys are. Read as big-endian, they are in the keys' order: UTF-8 sorts
    by code point.
    """
    width = max(-(-int(lengths.max(initial=0)) // 8), 1)
    if width > _MOST_WORDS:
        keys = packed_keys.split(b"\0")[:-1]
        ranks = {key: rank for rank, key in enumerate(sorted(set(keys)))}
        return np.array([ranks[key] for key in keys], ">u8").view(np.uint64)[:, None]
    padded = packed_keys + bytes(8 * width)
    windows = np.ndarray(len(packed_keys), f"V{8 * width}", padded, strides=(1,))
    words: Words = windows[starts].view(np.uint64).reshape(-1, width)
    words &= _prefixes(width).take(lengths, axis=0)
    return words


def representatives(words: Words, rollouts: Indexes, attempt: int = 0) -> Indexes:
    """For each entry, one entry of its rollout that stands for all those with the same key.

    Entries write themselves into a hash table, and match the one that was left in their slot.
    The few that met another key there try again with a new hash, so the answer is exact.
    """
    multiplier = np.uint64(pow(_GOLDEN, attempt + 1, 2**64))
    hashes = rollouts.astype(np.uint64)
    for column in words.T:
        hashes *= multiplier
        hashes += column
        hashes ^= hashes >> np.uint64(32)
    hashes *= multiplier
    bits = (2 * len(hashes) + 2**12).bit_length()
    hashes >>= np.uint64(64 - bits)
    slots = hashes.view(np.intp)
    table = np.empty(2**bits, np.int32)
    table[slots] = np.arange(len(slots), dtype=np.int32)
    chosen = table.take(slots).astype(np.intp)
    differs = rollouts.take(chosen) != rollouts
    for column in (words.take(chosen, axis=0) != words).T:
        differs |= column
    if len(again := np.flatnonzero(differs)):
        retried = representatives(words.take(again, axis=0), rollouts.take(again), attempt + 1)
        chosen[again] = again.take(retried)
    return chosen


@functools.cache
def _prefixes(width: int) -> Words:
    """Row n keeps the first n bytes of `width` words."""
    return (np.tri(8 * width + 1, 8 * width, -1, np.uint8) * np.uint8(0xFF)).view(np.uint64)
