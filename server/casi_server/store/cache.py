"""What the server needs from a cache: rows of numbers by id, read and written many at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from casi.credit.subsets import Floats, Indexes

Tier = Literal["snapshot", "pool", "candidate"]

Ids = NDArray[np.uint64]
"""(entries, 2) A 128-bit hash for each entry."""


@dataclass(frozen=True)
class Page:
    """Entries that are likely to be wanted together, such as an evaluator's for one query."""

    tier: Tier
    digest: bytes
    shared: bool
    """Whether it serves every query, and so can grow large."""
    ttl: float = math.inf
    """The most seconds that its entries may live, where that is less than the cache's own TTL."""


@dataclass(frozen=True)
class Keys:
    """Distinct entries."""

    ids: Ids
    pages: Sequence[Page]
    homes: Indexes
    """Each one's place in `pages`."""

    @classmethod
    def on(cls, page: Page, ids: Ids) -> Keys:
        return cls(ids, [page], np.zeros(len(ids), np.intp))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, places: Indexes) -> Keys:
        return Keys(self.ids.take(places, axis=0), self.pages, self.homes.take(places))

    def by_page(self) -> Iterator[tuple[Page, Indexes]]:
        for home, page in enumerate(self.pages):
            if len(places := np.flatnonzero(self.homes == home)):
                yield page, places


class Rows:
    """A row of numbers for each of some ids, where one is `found`. Rows go on in zeros."""

    def __init__(self, count: int, keep: int | None = None) -> None:
        """Only the first `keep` numbers of each row are kept, if that is given."""
        self.found = np.zeros(count, bool)
        self.numbers = np.zeros((count, keep or 0))
        self._keep = keep

    @property
    def missing(self) -> Indexes:
        return np.flatnonzero(~self.found)

    def fill(self, places: Indexes, numbers: Floats) -> None:
        numbers = numbers[:, : self._keep]
        self.numbers = widened(self.numbers, numbers.shape[1])
        self.numbers[places] = widened(numbers, self.numbers.shape[1])
        self.found[places] = True

    def merge(self, places: Indexes, other: Rows) -> None:
        """Takes what `other` has, whose rows are for `places`."""
        if other.found.any():
            self.fill(places[other.found], other.numbers[other.found])

    def over(self, numbers: Floats) -> Floats:
        """These rows, with those of `numbers` where none was found."""
        if not self.found.any():
            return numbers
        self.fill(self.missing, numbers[self.missing])
        return self.numbers


def widened(numbers: Floats, width: int) -> Floats:
    """With at least `width` numbers in each row."""
    lacking = width - numbers.shape[1]
    return np.hstack([numbers, np.zeros((len(numbers), lacking))]) if lacking > 0 else numbers


def stacked(blocks: Sequence[Floats]) -> Floats:
    width = max(block.shape[1] for block in blocks)
    return np.concatenate([widened(block, width) for block in blocks])


class Cache(Protocol):
    """Entries expire, and may be evicted sooner. A fault of the cache is a miss, never an error."""

    async def get(self, keys: Keys) -> Rows: ...

    async def put(self, keys: Keys, numbers: Floats) -> Floats:
        """Stores each row unless its id has one, and returns the rows that stand."""

    def claiming(self, keys: Keys) -> AbstractAsyncContextManager[NDArray[np.bool_]]:
        """Which of the entries this replica is to fill inside the block, since no other is."""
