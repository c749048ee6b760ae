"""How many of an evaluator's groups, and bytes of them, may be in flight."""

from __future__ import annotations

import asyncio
from collections import Counter

_SENDER_SHARE = 0.25
# The rest is kept for senders with nothing in flight, so that none starves.
_BUSY_SENDERS_SHARE = 0.75


class Admission:
    """Each evaluator has its own, so that one that is stuck holds up no other."""

    def __init__(self, most_groups: int, most_bytes: int) -> None:
        self.groups = self.size = 0
        self._most = most_groups, most_bytes
        self._groups_of, self._size_of = Counter[object](), Counter[object]()
        self._freed = asyncio.Event()

    def has_room(self, sender: object) -> bool:
        """True while anything is left, so that a group of any size gets its turn."""
        in_all = self._share(self.groups, self.size)
        if sender not in self._groups_of:
            return in_all < 1
        own = self._share(self._groups_of[sender], self._size_of[sender])
        return own < _SENDER_SHARE and in_all < _BUSY_SENDERS_SHARE

    async def room(self, sender: object) -> None:
        while not self.has_room(sender):
            await self._freed.wait()

    def take(self, sender: object, groups: int, size: int) -> None:
        self.groups, self.size = self.groups + groups, self.size + size
        self._groups_of[sender] += groups
        self._size_of[sender] += size
        if not self._groups_of[sender]:
            del self._groups_of[sender], self._size_of[sender]

    def give_back(self, sender: object, groups: int, size: int) -> None:
        self.take(sender, -groups, -size)
        self._freed.set()
        self._freed.clear()

    def _share(self, groups: int, size: int) -> float:
        return max(groups / self._most[0], size / self._most[1])
