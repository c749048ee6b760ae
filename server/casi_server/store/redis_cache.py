"""The cache that replicas share, and what stands in for it when Redis cannot serve."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import NDArray
from redis.asyncio.lock import Lock
from redis.exceptions import LockError

from casi.credit.subsets import Floats, Indexes
from casi.errors import UnavailableError
from casi_server.store.cache import Keys, Page, Rows
from casi_server.store.connection import Command, RedisConnection
from casi_server.store.memory import MemoryCache

LOCK_SECONDS = 2.0
"""How long a lock outlives its replica."""
MAX_HASH_BYTES = 2**29
JOINING_SECONDS = 10.0  # an older lock takes no more groups, so that other replicas get a turn
# Redis serves nobody else during a command, and Lua cannot unpack 8,000 values.
_COMMAND_IDS, _COMMAND_BYTES = 3072, 2**20
_FORMAT = 3  # raise it when an entry's bytes change meaning; the old entries expire
_SCRIPT = (files(__package__) / "page.lua").read_bytes()


@dataclass
class _PageLock:
    lock: Lock
    users: int = 0
    taken_at: float = field(default_factory=time.monotonic)


class RedisCache:
    """A `Cache` in Redis. What Redis cannot take goes to `spare`, and moves on when next read."""

    def __init__(self, redis: RedisConnection, ttl: float, spare: MemoryCache) -> None:
        self._redis = redis
        self._ttl = ttl
        self._spare = spare
        self._locks: dict[Page, _PageLock] = {}

    async def get(self, keys: Keys) -> Rows:
        rows = await self._read(keys)
        if len(self._spare):
            missing = rows.missing
            kept = await self._spare.get(keys[missing])
            if len(places := missing[kept.found]):
                rows.fill(places, await self.put(keys[places], kept.numbers[kept.found]))
        return rows

    async def put(self, keys: Keys, numbers: Floats) -> Floats:
        entries = np.empty((len(keys), 1 + numbers.shape[1]), "<f8")
        entries[:, 0], entries[:, 1:] = entries.shape[1], numbers
        try:
            return (await self._visit(keys, entries)).over(numbers)
        except UnavailableError:
            # A full Redis takes no rows, but those that it has still come first.
            return await self._spare.put(keys, (await self._read(keys)).over(numbers))

    @asynccontextmanager
    async def claiming(self, keys: Keys) -> AsyncIterator[NDArray[np.bool_]]:
        """Locks the page of each query. One for all queries would let only one replica work."""
        is_ours, joined = np.ones(len(keys.pages), bool), list[Page]()

        async def claim(home: int, page: Page) -> None:
            with suppress(UnavailableError):  # without Redis, each replica works by itself
                is_ours[home] = await self._join(page)
                if is_ours[home]:
                    joined.append(page)

        try:
            homes = set(keys.homes.tolist())
            await _all([claim(h, keys.pages[h]) for h in homes if not keys.pages[h].shared])
            yield is_ours.take(keys.homes)
        finally:
            await _all(list(map(self._leave, joined)))

    async def renew_locks_forever(self) -> None:
        while True:
            await asyncio.sleep(LOCK_SECONDS / 3)
            await _all([self._tend(each.lock, Lock.reacquire) for each in self._locks.values()])

    async def _join(self, page: Page) -> bool:
        """The groups of one replica share its lock."""
        if page not in self._locks:
            name = f"{_name(page)}:lock"

            async def acquire(redis: Any) -> Lock | None:
                lock = Lock(redis, name, LOCK_SECONDS, blocking=False, thread_local=False)
                return lock if await lock.acquire() else None

            if not (lock := await self._redis.call([name], acquire)):
                return False
            self._locks.setdefault(page, _PageLock(lock)).lock = lock
        elif time.monotonic() - self._locks[page].taken_at > JOINING_SECONDS:
            return False
        self._locks[page].users += 1
        return True

    async def _leave(self, page: Page) -> None:
        self._locks[page].users -= 1
        if not self._locks[page].users:
            await self._tend(self._locks.pop(page).lock, Lock.release)

    async def _tend(self, lock: Lock, action: Any) -> None:
        """A lock that has lapsed, or cannot be reached, costs at most some repeated calls."""

        async def act(_: object) -> None:
            with suppress(LockError):
                await action(lock)

        with suppress(UnavailableError):
            await self._redis.call([str(lock.name)], act)

    async def _read(self, keys: Keys) -> Rows:
        try:
            return await self._visit(keys, np.empty((len(keys), 0)))
        except UnavailableError:
            return Rows(len(keys))

    async def _visit(self, keys: Keys, entries: Floats) -> Rows:
        """Runs page.lua on each page, and gives the rows that Redis already had."""
        rows = Rows(len(keys))
        most = min(max(_COMMAND_BYTES // max(8 * entries.shape[1], 1), 1), _COMMAND_IDS)

        def command(page: Page, places: Indexes) -> Command:
            name, ttl_ms = _name(page), round(1000 * min(self._ttl, page.ttl))
            arguments = (
                keys.ids[places].tobytes(),
                entries[places].tobytes(),
                ttl_ms,
                MAX_HASH_BYTES,
            )
            return [f"{name}:even", f"{name}:odd"], arguments

        async def send(part: Indexes) -> None:
            pages = [(page, part[places]) for page, places in keys[part].by_page()]
            replies = await self._redis.run(_SCRIPT, *itertools.starmap(command, pages))
            for (_, places), reply in zip(pages, replies, strict=True):
                if reply:
                    had = np.frombuffer(reply, "<f8").reshape(len(places), -1)
                    rows.fill(places[had[:, 0] > 0], had[had[:, 0] > 0, 1:])

        places = np.arange(len(keys))
        await _all([send(places[start : start + most]) for start in range(0, len(keys), most)])
        return rows


def _name(page: Page) -> str:
    """The part in braces picks a cluster's slot, so a page's keys are on one node."""
    return f"casi:{_FORMAT}:{page.tier}:{{{page.digest.hex()}}}"


async def _all(work: Sequence[Coroutine[Any, Any, None]]) -> None:
    await (work[0] if len(work) == 1 else asyncio.gather(*work))
