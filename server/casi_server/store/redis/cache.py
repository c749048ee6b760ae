"""The cache that replicas share, and what stands in for it when Redis cannot serve."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from casi_server.store.contract import Claim, Tier
from casi_server.store.lookups import count_lookups
from casi_server.store.memory import MemoryStore
from casi_server.store.redis.entries import Entries, Found
from casi_server.store.redis.keys import entry_names
from casi_server.store.redis.link import RedisFault


class RedisStore:
    """A `Store` in Redis. What Redis cannot take goes to `spare`, and moves on when next read."""

    def __init__(self, entries: Entries, spare: MemoryStore) -> None:
        self._entries = entries
        self._spare = spare

    async def get(self, tier: Tier, keys: Sequence[bytes]) -> list[bytes | None]:
        found = await self._read(tier, keys)
        await self._add_spares(tier, keys, found)
        values = [what if type(what) is bytes else None for what in found]
        misses, corrupt = values.count(None), found.count(Found.GARBAGE)
        count_lookups(tier, hit=len(keys) - misses, miss=misses - corrupt, corrupt=corrupt)
        return values

    async def put(self, tier: Tier, keys: Sequence[bytes], values: Sequence[bytes]) -> list[bytes]:
        try:
            found = await self._entries.write(entry_names(tier, keys), values)
        except RedisFault:
            # A full Redis takes no values, but those that it has still come first.
            found = await self._read(tier, keys)
            return await self._spare.put(tier, keys, _standing(found, values))
        return _standing(found, values)

    async def claim(self, tier: Tier, keys: Sequence[bytes], owner: str) -> list[bytes | Claim]:
        try:
            found = await self._entries.lease(entry_names(tier, keys), owner)
        except RedisFault:
            return await self._claim_spares(tier, keys, owner)
        await self._add_spares(tier, keys, found)
        misses, corrupt = found.count(Found.NOTHING), found.count(Found.GARBAGE)
        hits = sum(type(what) is bytes for what in found)
        count_lookups(tier, hit=hits, miss=misses, corrupt=corrupt)
        mine, theirs, their_lease = Claim.MINE, Claim.THEIRS, Found.THEIR_LEASE
        return [
            what if type(what) is bytes else theirs if what is their_lease else mine
            for what in found
        ]

    async def release(self, tier: Tier, keys: Sequence[bytes], owner: str) -> None:
        await self._spare.release(tier, keys, owner)
        with suppress(RedisFault):  # the leases expire
            await self._entries.release(entry_names(tier, keys), owner)

    async def _read(self, tier: Tier, keys: Sequence[bytes]) -> list[bytes | Found]:
        try:
            return await self._entries.read(entry_names(tier, keys))
        except RedisFault:
            return [Found.NOTHING] * len(keys)

    async def _add_spares(
        self, tier: Tier, keys: Sequence[bytes], found: list[bytes | Found]
    ) -> None:
        """Fills misses with values kept during a fault, unless Redis has had another since."""
        kept = {
            i: value
            for i, value in self._spare.find(tier, keys).items()
            if type(found[i]) is not bytes
        }
        if kept:
            standing = await self.put(tier, [keys[i] for i in kept], list(kept.values()))
            for i, value in zip(kept, standing, strict=True):
                found[i] = value

    async def _claim_spares(
        self, tier: Tier, keys: Sequence[bytes], owner: str
    ) -> list[bytes | Claim]:
        """A full Redis gives no leases, but its values can still be read."""
        found = await self._read(tier, keys)
        missing = [key for key, what in zip(keys, found, strict=True) if type(what) is not bytes]
        count_lookups(tier, hit=len(keys) - len(missing))
        claims = iter(await self._spare.claim(tier, missing, owner))
        return [what if type(what) is bytes else next(claims) for what in found]


def _standing(found: Sequence[bytes | Found], values: Sequence[bytes]) -> list[bytes]:
    return [old if type(old) is bytes else new for old, new in zip(found, values, strict=True)]
