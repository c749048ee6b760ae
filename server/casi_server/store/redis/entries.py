"""Cache entries in Redis: their checksums, and the commands that move them."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from enum import Enum
from itertools import chain
from typing import Any

from xxhash import xxh3_64_digest

from casi_server.store.contract import LEASE_SECONDS
from casi_server.store.redis.link import Link

# Redis serves nobody else during a command, and Lua cannot unpack 8,000 values.
MAX_COMMAND_KEYS = 512
MAX_COMMAND_BYTES = 2**20

_CHECKSUM_BYTES = 8
_LEASE = b"lease:"


class Found(Enum):
    """What a key held, if not a value. The first three are also fill.lua's replies."""

    NOTHING = 0
    MY_LEASE = 1
    GARBAGE = 2
    THEIR_LEASE = 3


_WITHOUT_ENTRY = {None: Found.NOTHING} | {found.value: found for found in Found}


def _seal(name: bytes, value: bytes) -> bytes:
    """The checksum covers the name, so that an entry is corrupt under any other."""
    return xxh3_64_digest(name + value) + value


def _unseal(name: bytes, entry: bytes) -> bytes | Found:
    value = entry[_CHECKSUM_BYTES:]
    if entry.startswith(xxh3_64_digest(name + value)):
        return value
    return Found.THEIR_LEASE if entry.startswith(_LEASE) else Found.GARBAGE


def _interpret(names: Sequence[bytes], replies: Sequence[Any]) -> list[bytes | Found]:
    return [
        _unseal(name, reply) if type(reply) is bytes else _WITHOUT_ENTRY[reply]
        for name, reply in zip(names, replies, strict=True)
    ]


class Entries:
    """Each method says what it found under each name, or raises `RedisFault`."""

    def __init__(self, link: Link, ttl: float) -> None:
        self._link = link
        self._ttl_ms = round(ttl * 1000)

    async def read(self, names: Sequence[bytes]) -> list[bytes | Found]:
        replies = await self._in_parts(lambda part, _: self._link.command("MGET", *part), names)
        return _interpret(names, replies)

    async def write(self, names: Sequence[bytes], values: Sequence[bytes]) -> list[bytes | Found]:
        """Stores the values under the names that have none."""
        entries = [_seal(name, value) for name, value in zip(names, values, strict=True)]
        return await self._fill(names, [self._ttl_ms, ""], entries)

    async def lease(self, names: Sequence[bytes], owner: str) -> list[bytes | Found]:
        """Leases the names that have neither a value nor another's lease."""
        return await self._fill(names, [round(LEASE_SECONDS * 1000), _LEASE + owner.encode()], [])

    async def release(self, names: Sequence[bytes], owner: str) -> None:
        await self._discard(names, [_LEASE + owner.encode()] * len(names))

    async def _fill(
        self, names: Sequence[bytes], terms: list[Any], entries: Sequence[bytes], mend: bool = True
    ) -> list[bytes | Found]:
        replies = await self._in_parts(
            lambda part, new: self._link.run("fill", part, [*terms, *new]), names, entries
        )
        found = _interpret(names, replies)
        if mend and Found.GARBAGE in found:
            # The script cannot check a checksum, so it returned these in place of replacing them.
            garbage = (i for i, what in enumerate(found) if what is Found.GARBAGE)
            corrupt = [i for i in garbage if type(replies[i]) is bytes]
            await self._discard(_pick(names, corrupt), _pick(replies, corrupt))
            again = await self._fill(_pick(names, corrupt), terms, _pick(entries, corrupt), False)
            for i, what in zip(corrupt, again, strict=True):
                if what not in (Found.NOTHING, Found.MY_LEASE):
                    found[i] = what
        return found

    async def _discard(self, names: Sequence[bytes], entries: Sequence[bytes]) -> None:
        await self._in_parts(lambda part, old: self._link.run("discard", part, old), names, entries)

    async def _in_parts(
        self, send: _Send, names: Sequence[bytes], entries: Sequence[bytes] = ()
    ) -> list[Any]:
        """A reply for each name. In a cluster, a command's keys must share a hash tag."""
        if not self._link.clustered:
            return await _in_turn(send, names, entries)
        by_tag = defaultdict(list)
        for i, name in enumerate(names):
            by_tag[name[: name.index(b"}")]].append(i)
        parts = await asyncio.gather(
            *(_in_turn(send, _pick(names, part), _pick(entries, part)) for part in by_tag.values())
        )
        replies = dict(zip(chain(*by_tag.values()), chain(*parts), strict=True))
        return [replies[i] for i in range(len(names))]


_Send = Callable[[Sequence[bytes], Sequence[bytes]], Awaitable[list[Any]]]


async def _in_turn(send: _Send, names: Sequence[bytes], entries: Sequence[bytes]) -> list[Any]:
    replies: list[Any] = []
    while (start := len(replies)) < len(names):
        count = MAX_COMMAND_KEYS
        while count > 1 and sum(map(len, entries[start : start + count])) > MAX_COMMAND_BYTES:
            count //= 2
        replies += await send(names[start : start + count], entries[start : start + count])
    return replies


def _pick(items: Sequence[bytes], places: list[int]) -> list[bytes]:
    return [items[i] for i in places] if items else []
