"""How many groups, and how many bytes of them, may be in flight."""

from __future__ import annotations

from casi_server.allowance import Allowance


class Capacity:
    def __init__(self, groups: int, size: int) -> None:
        self.groups = Allowance(groups)
        self.size = Allowance(size)

    def part(self, share: float) -> Capacity:
        """A separate capacity, of this share of the limits."""
        return Capacity(max(int(share * self.groups.limit), 1), int(share * self.size.limit))

    def has_room(self, share: float = 1.0) -> bool:
        return self.groups.has_room(share) and self.size.has_room(share)

    async def freed(self) -> None:
        await self.groups.freed()

    def take(self, groups: int, size: int) -> None:
        self.groups.take(groups)
        self.size.take(size)

    def give_back(self, groups: int, size: int) -> None:
        self.size.give_back(size)
        self.groups.give_back(groups)
