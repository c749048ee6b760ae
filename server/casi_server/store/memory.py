"""A cache in this process, bounded in bytes."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Sequence

from casi_server.store.contract import LEASE_SECONDS, Claim, Tier
from casi_server.store.lookups import count_lookups

# What Python spends on an entry besides its value: the key, the tuples and the dictionary's slot.
ENTRY_OVERHEAD_BYTES = 440


class MemoryStore:
    """A `Store` that drops the least recently used entries once it holds `max_bytes`."""

    def __init__(self, *, ttl: float, max_bytes: int) -> None:
        self._ttl = ttl
        self._max_bytes = self._free_bytes = max_bytes
        self._entries: OrderedDict[tuple[Tier, bytes], tuple[bytes, float]] = OrderedDict()
        # In order of expiry, since every lease is equally long.
        self._leases: OrderedDict[tuple[Tier, bytes], tuple[str, float]] = OrderedDict()

    async def get(self, tier: Tier, keys: Sequence[bytes]) -> list[bytes | None]:
        now = time.monotonic()
        values = [self._read((tier, key), now) for key in keys]
        misses = values.count(None)
        count_lookups(tier, hit=len(keys) - misses, miss=misses)
        return values

    async def put(self, tier: Tier, keys: Sequence[bytes], values: Sequence[bytes]) -> list[bytes]:
        now = time.monotonic()
        standing = []
        for key, value in zip(keys, values, strict=True):
            name = tier, key
            first = self._read(name, now)
            self._leases.pop(name, None)
            if first is None and len(value) + ENTRY_OVERHEAD_BYTES <= self._max_bytes:
                self._entries[name] = value, now + self._ttl
                self._free_bytes -= len(value) + ENTRY_OVERHEAD_BYTES
            standing.append(value if first is None else first)
        while self._free_bytes < 0:
            self._drop(next(iter(self._entries)))
        return standing

    async def claim(self, tier: Tier, keys: Sequence[bytes], owner: str) -> list[bytes | Claim]:
        now = time.monotonic()
        while self._leases and next(iter(self._leases.values()))[1] <= now:
            self._leases.popitem(last=False)
        lease = owner, now + LEASE_SECONDS
        answers: list[bytes | Claim] = []
        hits = misses = 0
        for key in keys:
            name = tier, key
            if (value := self._read(name, now)) is not None:
                answers.append(value)
                hits += 1
            elif self._leases.get(name, lease)[0] == owner:
                misses += self._leases.pop(name, None) is None
                self._leases[name] = lease
                answers.append(Claim.MINE)
            else:
                answers.append(Claim.THEIRS)
        count_lookups(tier, hit=hits, miss=misses)
        return answers

    async def release(self, tier: Tier, keys: Sequence[bytes], owner: str) -> None:
        for key in keys:
            if (lease := self._leases.get((tier, key))) and lease[0] == owner:
                del self._leases[tier, key]

    def find(self, tier: Tier, keys: Sequence[bytes]) -> dict[int, bytes]:
        """The values that are here, by their keys' places. It does not count as a lookup."""
        if not self._entries:
            return {}
        now = time.monotonic()
        values = (self._read((tier, key), now) for key in keys)
        return {i: value for i, value in enumerate(values) if value is not None}

    def _read(self, name: tuple[Tier, bytes], now: float) -> bytes | None:
        entry = self._entries.get(name)
        if entry is None:
            return None
        if entry[1] <= now:
            self._drop(name)
            return None
        self._entries.move_to_end(name)
        return entry[0]

    def _drop(self, name: tuple[Tier, bytes]) -> None:
        self._free_bytes += len(self._entries.pop(name)[0]) + ENTRY_OVERHEAD_BYTES
