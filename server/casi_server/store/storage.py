"""Opens the cache and the ledger that the flags ask for."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from casi.errors import InvalidInputError
from casi_server.store.contract import Ledger, Store
from casi_server.store.memory import MemoryStore
from casi_server.store.unmetered import NEEDS_REDIS, UnmeteredLedger


@dataclass(frozen=True)
class Storage:
    store: Store
    ledger: Ledger
    description: str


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
    memory = MemoryStore(ttl=ttl, max_bytes=cache_bytes)
    if redis_url is None:
        if default_budget is not None:
            raise InvalidInputError(NEEDS_REDIS)
        yield Storage(memory, UnmeteredLedger(), f"in-process, at most {cache_bytes / 2**20:g} MiB")
        return

    # redis-py is slow to import, and `casi assign` starts a server each time.
    from casi_server.store.redis.cache import RedisStore
    from casi_server.store.redis.entries import Entries
    from casi_server.store.redis.ledger import open_ledger
    from casi_server.store.redis.link import open_link

    async with (
        open_link(redis_url, redis_timeout) as link,
        open_ledger(link, default_budget) as ledger,
    ):
        yield Storage(RedisStore(Entries(link, ttl), memory), ledger, link.address)
