"""The cache that replicas share, and what stands in for it when Redis cannot serve."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from casi.credit.subsets import Floats
from casi_server.store.cache import Keys, Rows
from casi_server.store.memory import MemoryCache
from casi_server.store.redis.link import RedisFault
from casi_server.store.redis.pages import Pages


class RedisCache:
    """A `Cache` in Redis. What Redis cannot take goes to `spare`, and moves on when next read."""

    def __init__(self, pages: Pages, spare: MemoryCache) -> None:
        self._pages = pages
        self._spare = spare

    async def get(self, keys: Keys) -> Rows:
        return await self._with_spares(keys, await self._read(keys))

    async def put(self, keys: Keys, numbers: Floats) -> Floats:
        try:
            return (await self._pages.write(keys, numbers)).over(numbers)
        except RedisFault:
            self._pages.forfeit_leases()
            # A full Redis takes no rows, but those that it has still come first.
            return await self._spare.put(keys, (await self._read(keys)).over(numbers))

    async def claim(self, keys: Keys) -> tuple[Rows, NDArray[np.bool_]]:
        try:
            rows, leased = await self._pages.lease(keys)
        except RedisFault:
            self._pages.forfeit_leases()
            rows, leased = await self._read(keys), np.ones(len(keys), bool)
        rows = await self._with_spares(keys, rows)
        return rows, leased & ~rows.found

    async def release(self, keys: Keys) -> None:
        try:
            await self._pages.release(keys)
        except RedisFault:
            self._pages.forfeit_leases()

    async def _read(self, keys: Keys) -> Rows:
        try:
            return await self._pages.read(keys)
        except RedisFault:
            return Rows(len(keys))

    async def _with_spares(self, keys: Keys, rows: Rows) -> Rows:
        """Fills misses with rows kept during a fault, unless Redis has had another since."""
        if len(self._spare):
            missing = rows.missing
            kept = await self._spare.get(keys[missing])
            if len(places := missing[kept.found]):
                rows.fill(places, await self.put(keys[places], kept.numbers[kept.found]))
        return rows
