"""Opens the cache and the budgets that the flags ask for."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from casi.errors import InvalidInputError
from casi.plugins.runners.base import EvaluatorInfo
from casi_server.store.budgets import Budgets
from casi_server.store.cache import Cache
from casi_server.store.memory import MemoryCache
from casi_server.store.unmetered import NEEDS_REDIS, UnmeteredBudgets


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
) -> AsyncIterator[Storage]:
    """Starts even if Redis is away. Raises `InvalidInputError` for what waiting cannot mend."""
    memory = MemoryCache(ttl=ttl, max_bytes=cache_bytes)
    if redis_url is None:
        if default_budget is not None:
            raise InvalidInputError(NEEDS_REDIS)
        yield Storage(
            memory, UnmeteredBudgets(), f"in-process, at most {cache_bytes / 2**20:g} MiB"
        )
        return

    # redis-py is slow to import, and `casi assign` starts a server each time.
    from casi_server.store.redis.budgets import open_budgets
    from casi_server.store.redis.cache import RedisCache
    from casi_server.store.redis.link import in_background, open_link
    from casi_server.store.redis.pages import Pages

    async with (
        open_link(redis_url, redis_timeout) as link,
        open_budgets(link, default_budget) as budgets,
    ):
        pages = Pages(link, ttl)
        async with in_background(pages.beat_forever()):
            yield Storage(RedisCache(pages, memory), budgets, link.address)
