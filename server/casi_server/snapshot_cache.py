"""The first tier of the store: a snapshot's subset values, or under `pr_filter` its gains."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

import numpy as np

from casi_server.batches import Batch
from casi_server.credit.plans import Plan
from casi_server.credit.subsets import Floats
from casi_server.store.contract import Store

_KEY_BYTES = 24


class Lookup:
    """What the store has for a batch's plans. Equal snapshots in the batch share one entry."""

    def __init__(self, store: Store, batch: Batch, plans: list[Plan]) -> None:
        self.missing: list[Plan] = []
        """The plans, cut down to the rollouts that have to be evaluated."""
        self._missing_keys: dict[bytes, None] = {}  # in the order of those rollouts
        self._store = store
        self._reruns = batch.rules.options.backend == "pr_rerun"
        self._planned = [(plan, _keys(batch, plan)) for plan in plans]
        self._entries = {b"": b""}
        self.keys = {key for _, keys in self._planned for key in keys} - {b""}

    async def read(self) -> None:
        keys = list(self.keys)
        found = zip(keys, await self._store.get("snapshot", keys), strict=True)
        self._entries.update((key, entry) for key, entry in found if entry is not None)
        for plan, keys in self._planned:
            rows = []
            for row, key in enumerate(keys):
                if key not in self._entries and key not in self._missing_keys:
                    self._missing_keys[key] = None
                    rows.append(row)
            if rows:
                self.missing.append(plan if len(rows) == len(keys) else plan.take(rows))

    async def fill(self, evaluated: list[Floats]) -> None:
        """Stores what was evaluated for each plan that is `missing`."""
        entries = [
            row.tobytes() if self._reruns else row[:width].tobytes()
            for plan, rows in zip(self.missing, evaluated, strict=True)
            for row, width in zip(rows, plan.table.widths.tolist(), strict=True)
        ]
        standing = await self._store.put("snapshot", list(self._missing_keys), entries)
        self._entries.update(zip(self._missing_keys, standing, strict=True))

    def evaluated(self) -> Iterator[tuple[Plan, Floats]]:
        """Each plan, with a row of subset values or of gains for each of its rollouts."""
        for plan, keys in self._planned:
            size = 8 * (len(plan.valued) if self._reruns else plan.table.values.shape[1])
            rows = b"".join([self._entries[key].ljust(size, b"\0") for key in keys])
            yield plan, np.frombuffer(rows).reshape(len(keys), -1)


class SnapshotCache:
    """If `exclusive`, batches that share a snapshot take turns, so that only the first pays.

    A user's evaluator needs no turns here, because its pools are claimed one by one.
    """

    def __init__(self, store: Store, *, exclusive: bool) -> None:
        self._store = store
        self._exclusive = exclusive
        self._in_use: dict[bytes, asyncio.Event] = {}

    async def peek(self, batch: Batch, plans: list[Plan]) -> Lookup:
        lookup = Lookup(self._store, batch, plans)
        await lookup.read()
        return lookup

    @asynccontextmanager
    async def open(self, batch: Batch, plans: list[Plan]) -> AsyncIterator[Lookup]:
        """For a caller that fills what is missing before it leaves."""
        lookup = Lookup(self._store, batch, plans)
        keys = lookup.keys if self._exclusive else set()
        while taken := self._in_use.keys() & keys:
            await self._in_use[taken.pop()].wait()
        done = asyncio.Event()
        self._in_use.update(dict.fromkeys(keys, done))
        try:
            await lookup.read()
            yield lookup
        finally:
            for key in keys:
                del self._in_use[key]
            done.set()


def _keys(batch: Batch, plan: Plan) -> list[bytes]:
    """Covers all that changes a value. The method counts only through the subsets that it values.

    A snapshot with no candidates is worth 0 throughout. Its key and its entry are empty.
    """
    options = batch.rules.options
    discount = options.discount if batch.rules.built_in else None
    game = (batch.identity.digest, options.backend, options.fusion, batch.rules.depth, discount)
    prefix = hashlib.sha256(repr(game).encode() + plan.pooled.tobytes()).digest()
    rollouts = [batch.rollouts[position] for position in plan.table.positions.tolist()]
    return [
        hashlib.sha256(prefix + each.fingerprint + each.scope).digest()[:_KEY_BYTES]
        if each.snapshot.packed_keys
        else b""
        for each in rollouts
    ]
