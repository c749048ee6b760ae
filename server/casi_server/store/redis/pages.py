"""The cache's pages as hashes in Redis, and the leases on entries that are being evaluated.

A lease names its replica, and holds while that replica's one heartbeat does.
"""

from __future__ import annotations

import asyncio
import functools
import math
import secrets
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from casi.credit.subsets import Floats, Indexes
from casi_server import metrics
from casi_server.store.cache import Ids, Keys, Rows
from casi_server.store.redis.keys import SHARDS, heartbeat_name, shard_names
from casi_server.store.redis.link import Argument, Link, RedisFault

LEASE_SECONDS = 1.5
"""How long a lease outlives its replica."""
MAX_HASH_BYTES = 2**25  # Redis evicts a hash whole, and serves nobody while it does
# Nor does it serve others during a command, and Lua cannot unpack 8,000 values.
_COMMAND_IDS, _COMMAND_BYTES = 3072, 2**20
_LEASE = b"lease:"  # with a replica's name, no multiple of 8 bytes as an entry is


class Pages:
    """Its methods return the rows that Redis already had, or raise `RedisFault`."""

    def __init__(self, link: Link, ttl: float) -> None:
        self._link = link
        self._ttl_ms = round(ttl * 1000)
        self.forfeit_leases()

    def forfeit_leases(self) -> None:
        """For leases that could not be ended. They lapse, as those of a replica that has died."""
        self._lease = _LEASE + secrets.token_hex(8).encode()
        self._beaten_at = -math.inf

    async def read(self, keys: Keys) -> Rows:
        return (await self._visit(keys))[0]

    async def write(self, keys: Keys, numbers: Floats) -> Rows:
        entries = np.empty((len(keys), 1 + numbers.shape[1]))
        entries[:, 1:] = numbers
        words = entries.view(np.uint64)
        words[:, 0] = _checksums(keys.ids, words[:, 1:])
        return (await self._visit(keys, entries=words))[0]

    async def lease(self, keys: Keys) -> tuple[Rows, NDArray[np.bool_]]:
        """Also returns which misses are now leased to this replica, and not to another."""
        if time.monotonic() - self._beaten_at > LEASE_SECONDS / 2:
            await self._beat()
        rows, theirs = await self._visit(keys, lease=self._lease)
        return rows, ~(rows.found | theirs)

    async def release(self, keys: Keys) -> None:
        if len(keys):
            await self._visit(keys, void=[self._lease])

    async def beat_forever(self) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 4)
            if self._beaten_at > -math.inf:
                with suppress(RedisFault):
                    await self._beat()

    async def _beat(self) -> None:
        begun = time.monotonic()
        name = heartbeat_name(self._lease.removeprefix(_LEASE))
        await self._link.command("SET", name, "", "PX", round(LEASE_SECONDS * 1000))
        self._beaten_at = begun

    async def _visit(
        self,
        keys: Keys,
        *,
        entries: NDArray[np.uint64] | None = None,
        lease: bytes = b"",
        void: Collection[bytes] = (),
    ) -> tuple[Rows, NDArray[np.bool_]]:
        """The rows, and the ids that another replica has leased. Debris is replaced."""
        places, found = await self._run_script(keys, entries, lease, void)
        rows, theirs = Rows(len(keys)), np.zeros(len(keys), bool)
        if not found:
            return rows, theirs
        width = max(max(map(len, found)) // 8, 1)
        padded = np.array(found, f"S{8 * width}").view(np.uint64).reshape(-1, width)
        sound = padded[:, 0] == _checksums(keys.ids[places], padded[:, 1:])
        rows.fill(places[sound], padded[sound, 1:].view(np.float64))
        if sound.all() or not (lease or entries is not None):
            return rows, theirs

        others = {found[i] for i in np.flatnonzero(~sound).tolist()} - {self._lease}
        live = {each for each in others if await self._is_live_lease(each)}
        theirs[places] = [each in live for each in found]
        if (debris := others - live) and not void:
            again = places[[each in debris for each in found]]
            corrupt = sum(not each.startswith(_LEASE) for each in debris)
            metrics.cache_lookups.labels(keys.pages[0].tier, "corrupt").inc(corrupt)
            anew = None if entries is None else entries[again]
            late, theirs[again] = await self._visit(
                keys[again], entries=anew, lease=lease, void=debris
            )
            rows.merge(again, late)
        return rows, theirs

    async def _is_live_lease(self, entry: bytes) -> bool:
        name = heartbeat_name(entry.removeprefix(_LEASE))
        return entry.startswith(_LEASE) and bool(await self._link.command("EXISTS", name))

    async def _run_script(
        self,
        keys: Keys,
        entries: NDArray[np.uint64] | None,
        lease: bytes,
        void: Collection[bytes],
    ) -> tuple[Indexes, list[bytes]]:
        """The places of the ids that had something, and what they had."""
        is_shared = np.array([page.shared for page in keys.pages]).take(keys.homes)
        shards = SHARDS * keys.homes + is_shared * (keys.ids[:, 1] % SHARDS).astype(np.intp)
        terms: list[Argument] = [lease, self._ttl_ms, MAX_HASH_BYTES, *void]
        places, found = [np.empty(0, np.intp)], []

        async def send(part: Indexes) -> None:
            counts = np.bincount(shards[part])
            names = [
                name
                for shard in np.flatnonzero(counts).tolist()
                for name in shard_names(keys.pages[shard // SHARDS], shard % SHARDS)
            ]
            new = b"" if entries is None else entries[part].tobytes()
            sizes = counts[counts > 0].astype("<u2").tobytes()
            reply = await self._link.run(
                "pages", names, [keys.ids[part].tobytes(), sizes, new, *terms]
            )
            places.append(part.take(reply[0]))
            found.extend(reply[1])

        width = 8 if entries is None else 8 * entries.shape[1]
        parts = list(self._commands(shards, min(max(_COMMAND_BYTES // width, 1), _COMMAND_IDS)))
        await (send(parts[0]) if len(parts) == 1 else asyncio.gather(*map(send, parts)))
        return np.concatenate(places), found

    def _commands(self, shards: Indexes, most: int) -> Iterator[Indexes]:
        """The places that each command takes, by shard. In a cluster, shards are far apart."""
        order = shards.argsort(kind="stable")
        ends: list[int] = np.bincount(shards).cumsum().tolist() if self._link.clustered else []
        for together in np.split(order, ends):
            for start in range(0, len(together), most):
                yield together[start : start + most]


def _checksums(ids: Ids, words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Changed by any one word of a row or its id, and not by zeros at the row's end."""
    checksums: NDArray[np.uint64] = ids[:, 0] + words @ _odd_multipliers(words.shape[1])
    return checksums


@functools.lru_cache(maxsize=64)
def _odd_multipliers(count: int) -> NDArray[np.uint64]:
    return np.full(count, 0x9E3779B97F4A7C15, np.uint64).cumprod()
