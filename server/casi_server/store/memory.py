"""A cache in this process, bounded in bytes.

A page is a few runs of entries sorted by id, so that an entry takes no more than its own bytes.
Runs of like size and width are merged, which keeps them few.
"""

from __future__ import annotations

import time
from collections import OrderedDict
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from casi.credit.subsets import Floats
from casi_server.store.cache import Ids, Keys, Page, Rows, stacked

RUN_OVERHEAD_BYTES = 1200  # what Python spends on a run and its page, besides the numbers
_MAX_RUN_BYTES = 2**24  # merging more would stall the event loop


@dataclass(frozen=True, eq=False, slots=True)
class _Run:
    page: Page
    halves: NDArray[np.uint64]
    """(2, entries) The ids, ascending in their first halves."""
    numbers: Floats
    expires: float

    @classmethod
    def of(cls, page: Page, ids: Ids, numbers: Floats, expires: float) -> _Run:
        order = ids[:, 0].argsort(kind="stable")
        return cls(page, ids.T.take(order, axis=1), numbers.take(order, axis=0), expires)

    @property
    def size(self) -> int:
        return self.halves.nbytes + self.numbers.nbytes + RUN_OVERHEAD_BYTES


class MemoryCache:
    """A `Cache` that drops the least recently used runs once it holds `max_bytes`."""

    def __init__(self, *, ttl: float, max_bytes: int) -> None:
        self._ttl = ttl
        self._max_bytes = self._free_bytes = max_bytes
        self._pages: dict[Page, list[_Run]] = {}
        self._by_last_use: OrderedDict[_Run, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._by_last_use)

    async def get(self, keys: Keys) -> Rows:
        rows, now = Rows(len(keys)), time.monotonic()
        for page, wanted in keys.by_page():
            halves = keys.ids[wanted].T
            for run in list(self._pages.get(page, ())):
                if run.expires <= now:
                    self._drop(run)
                    continue
                places = run.halves[0].searchsorted(halves[0])
                equal = run.halves.take(places, axis=1, mode="clip") == halves
                if len(hits := np.flatnonzero(equal[0] & equal[1])):
                    rows.fill(wanted[hits], run.numbers[places[hits]])
                    self._by_last_use.move_to_end(run)
        return rows

    async def put(self, keys: Keys, numbers: Floats) -> Floats:
        stored = await self.get(keys)
        for page, given in keys.by_page():
            new = given[~stored.found[given]]
            expires = time.monotonic() + min(self._ttl, page.ttl)
            run = _Run.of(page, keys.ids[new], numbers[new], expires)
            if len(new) and run.size <= self._max_bytes:
                self._add(run)
        return stored.over(numbers)

    def claiming(self, keys: Keys) -> nullcontext[NDArray[np.bool_]]:
        return nullcontext(np.ones(len(keys), bool))

    def _add(self, run: _Run) -> None:
        while (last := self._last_as_wide(run)) and self._can_merge(last, run):
            self._drop(last)
            ids = np.hstack([last.halves, run.halves]).T
            run = _Run.of(run.page, ids, stacked([last.numbers, run.numbers]), last.expires)
        self._pages.setdefault(run.page, []).append(run)
        self._by_last_use[run] = None
        self._free_bytes -= run.size
        while self._free_bytes < 0:
            self._drop(next(iter(self._by_last_use)))

    def _last_as_wide(self, run: _Run) -> _Run | None:
        """Within a factor of two, since a merged run has its widest row's width."""
        bits = run.numbers.shape[1].bit_length()
        runs = reversed(self._pages.get(run.page, ()))
        return next((each for each in runs if each.numbers.shape[1].bit_length() == bits), None)

    def _can_merge(self, older: _Run, newer: _Run) -> bool:
        """A merged run has its oldest entry's life."""
        return (
            len(older.numbers) <= 2 * len(newer.numbers)
            and older.size + newer.size <= min(self._max_bytes // 8, _MAX_RUN_BYTES)
            and older.expires > time.monotonic() + min(self._ttl, older.page.ttl) / 2
        )

    def _drop(self, run: _Run) -> None:
        del self._by_last_use[run]
        self._free_bytes += run.size
        self._pages[run.page].remove(run)
        if not self._pages[run.page]:
            del self._pages[run.page]
