"""Compares candidates' keys in NumPy, without making a Python string for each."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import NDArray

from casi_server.credit.subsets import Indexes

Words = NDArray[np.uint64]

_MOST_WORDS = 8  # longer keys are numbered in Python, so that one of them cannot widen every row
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio, for Fibonacci hashing


def key_words(packed_keys: bytes, ends: Indexes) -> Words:
    """A row of words for each key, whose terminator is at `ends`.

    Rows are equal when the keys are. Read as big-endian, they are in the keys' order: UTF-8 sorts
    by code point.
    """
    starts = np.empty_like(ends)
    starts[:1] = 0
    np.add(ends[:-1], 1, out=starts[1:])
    lengths = ends - starts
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


def representatives(words: Words, rollouts: Indexes) -> Indexes:
    """For each entry, one entry of its rollout that stands for all those with the same key.

    Entries write themselves into a hash table, and match the one that was left in their slot.
    The few that collided with another key are sorted instead, so the answer is exact.
    """
    hashes = rollouts.astype(np.uint64)
    for column in words.T:
        hashes *= _GOLDEN
        hashes ^= hashes >> np.uint64(32)
        hashes += column
    hashes *= _GOLDEN
    bits = (4 * len(hashes)).bit_length()
    slots = (hashes >> np.uint64(64 - bits)).view(np.intp)
    table = np.empty(2**bits, np.int32)
    table[slots] = np.arange(len(slots), dtype=np.int32)
    chosen = table.take(slots).astype(np.intp)
    differs = rollouts.take(chosen) != rollouts
    for column in (words.take(chosen, axis=0) != words).T:
        differs |= column
    collided = np.flatnonzero(differs)
    chosen[collided] = collided[_sorted_representatives(words[collided], rollouts[collided])]
    return chosen


def _sorted_representatives(words: Words, rollouts: Indexes) -> Indexes:
    order = np.lexsort((*words.T, rollouts))
    words, rollouts = words[order], rollouts[order]
    is_new = np.ones(len(order), bool)
    is_new[1:] = (words[1:] != words[:-1]).any(axis=1) | (rollouts[1:] != rollouts[:-1])
    chosen = np.empty_like(order)
    chosen[order] = order[is_new][is_new.cumsum() - 1]
    return chosen


@functools.cache
def _prefixes(width: int) -> Words:
    """Row n keeps the first n bytes of `width` words."""
    return (np.tri(8 * width + 1, 8 * width, -1, np.uint8) * np.uint8(0xFF)).view(np.uint64)
