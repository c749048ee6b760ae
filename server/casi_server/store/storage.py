"""Opens the cache and the budgets that the flags ask for."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from casi.errors import UnavailableError
from casi.plugins.runners.base import EvaluatorInfo
from casi_server.offload import in_background
from casi_server.store.budgets import Budgets
from casi_server.store.cache import Cache
from casi_server.store.memory import MemoryCache


@dataclass(frozen=True)
class Storage:
    cache: Cache
    budgets: Budgets
    description: str

    def cache_for(self, evaluator: EvaluatorInfo) -> Cache:
        return self.cache if evaluator.cacheable else MemoryCache(ttl=0, max_bytes=0)


@asynccontextmanager
async def open_storage(
    *,
    redis_url: str | None,
    redis_timeout: float,
    ttl: int,
    cache_bytes: int,
    default_budget: int | None,
    caps: Callable[[], Mapping[str, int | None]] = dict,
) -> AsyncIterator[Storage]:
    """Starts even if Redis is away. Raises `InvalidInputError` for what waiting cannot mend."""
    memory = MemoryCache(ttl=ttl, max_bytes=cache_bytes)
    if redis_url is None:
        description = f"in-process, at most {cache_bytes / 2**20:g} MiB"
        yield Storage(memory, Budgets(None, default_budget, caps), description)
        return

    # redis-py is slow to import, and `casi assign` starts a server each time.
    from casi_server.store.connection import open_connection
    from casi_server.store.redis_cache import RedisCache

    async with open_connection(redis_url, redis_timeout) as redis:
        budgets, cache = Budgets(redis, default_budget, caps), RedisCache(redis, ttl, memory)
        with suppress(UnavailableError):  # they are read as soon as Redis is there
            if budgets.has_limits:
                await budgets.refuse_eviction()
            await budgets.refresh()
        async with in_background(budgets.refresh_forever(), cache.renew_locks_forever()):
            yield Storage(cache, budgets, redis.address)
