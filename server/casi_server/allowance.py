"""A bound on how much of something is in use at once."""

from __future__ import annotations

import asyncio


class Allowance:
    """Has room while less than its limit is in use, so that an item of any size gets its turn."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._freed = asyncio.Event()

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
