"""A bound on how much of something is in use at once."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Allowance:
    """Has room while less than its limit is in use, so that an item of any size gets its turn."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._freed = asyncio.Event()
        self._queue = asyncio.Lock()

    def has_room(self, share: float = 1.0) -> bool:
        return self.used < share * self.limit

    async def freed(self) -> None:
        """Waits until something is given back."""
        await self._freed.wait()

    def take(self, amount: int) -> None:
        self.used += amount

    def give_back(self, amount: int) -> None:
        self.used -= amount
        self._freed.set()
        self._freed.clear()

    @asynccontextmanager
    async def holding(self, amount: int) -> AsyncIterator[None]:
        """Waits in line for room."""
        async with self._queue:
            while not self.has_room():
                await self.freed()
            self.take(amount)
        try:
            yield
        finally:
            self.give_back(amount)
