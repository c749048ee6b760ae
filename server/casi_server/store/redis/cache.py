"""The cache that replicas share, and what stands in for it when Redis cannot serve."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from casi_server.credit.subsets import Floats
from casi_server.store.cache import Ids, Page, Rows
from casi_server.store.memory import MemoryCache
from casi_server.store.redis.link import RedisFault
from casi_server.store.redis.pages import Pages


class RedisCache:
    """A `Cache` in Redis. What Redis cannot take goes to `spare`, and moves on when next read."""

    def __init__(self, pages: Pages, spare: MemoryCache) -> None:
        self._pages = pages
        self._spare = spare

    async def get(self, page: Page, ids: Ids) -> Rows:
        return await self._with_spares(page, ids, await self._read(page, ids))

    async def put(self, page: Page, ids: Ids, numbers: Floats) -> Floats:
        try:
            return (await self._pages.write(page, ids, numbers)).over(numbers)
        except RedisFault:
            self._pages.forfeit_leases()
            # A full Redis takes no rows, but those that it has still come first.
            return await self._spare.put(page, ids, (await self._read(page, ids)).over(numbers))

    async def claim(self, page: Page, ids: Ids) -> tuple[Rows, NDArray[np.bool_]]:
        try:
            rows, leased = await self._pages.lease(page, ids)
        except RedisFault:
            self._pages.forfeit_leases()
            rows, leased = await self._read(page, ids), np.ones(len(ids), bool)
        rows = await self._with_spares(page, ids, rows)
        return rows, leased & ~rows.found

    async def release(self, page: Page, ids: Ids) -> None:
        try:
            await self._pages.release(page, ids)
        except RedisFault:
            self._pages.forfeit_leases()

    async def _read(self, page: Page, ids: Ids) -> Rows:
        try:
            return await self._pages.read(page, ids)
        except RedisFault:
            return Rows(len(ids))

    async def _with_spares(self, page: Page, ids: Ids, rows: Rows) -> Rows:
        """Fills misses with rows kept during a fault, unless Redis has had another since."""
        if page in self._spare:
            missing = rows.missing
            kept = await self._spare.get(page, ids[missing])
            if len(places := missing[kept.found]):
                rows.fill(places, await self.put(page, ids[places], kept.numbers[kept.found]))
        return rows
