"""The first tier of the store: a snapshot's subset values, or under `pr_filter` its gains."""

from __future__ import annotations

import hashlib
from collections.abc import Awaitable, Callable, Iterator

import numpy as np

from casi_server.batches import Batch
from casi_server.credit.plans import Plan
from casi_server.credit.subsets import Floats
from casi_server.store.contract import Store

Keep = Callable[[list[Plan], list[Floats]], Awaitable[None]]

_KEY_BYTES = 24


class CachedPlans:
    """What the store has for a batch's plans. Equal snapshots in the batch share one entry."""

    def __init__(self, store: Store, batch: Batch, plans: list[Plan]) -> None:
        self._store = store
        self._reruns = batch.rules.options.backend == "pr_rerun"
        self._plans = plans
        self._keys = [list(self._plan_keys(batch, plan)) for plan in plans]
        self._entries: dict[bytes, bytes] = {}
        self._missing_keys: list[bytes] = []

    async def missing(self) -> list[Plan]:
        """The plans, cut down to the rollouts that have to be evaluated."""
        distinct = list(dict.fromkeys(key for keys in self._keys for key in keys))
        found = zip(distinct, await self._store.get("snapshot", distinct), strict=True)
        self._entries = {key: entry for key, entry in found if entry is not None}
        missing = []
        for plan, keys in zip(self._plans, self._keys, strict=True):
            rows = []
            for row, key in enumerate(keys):
                if key not in self._entries:
                    self._entries[key] = b""
                    self._missing_keys.append(key)
                    rows.append(row)
            if rows:
                missing.append(plan if len(rows) == len(keys) else plan.take(rows))
        return missing

    async def fill(self, missing: list[Plan], evaluated: list[Floats]) -> None:
        """Stores what was evaluated for the `missing` plans."""
        entries = [
            row.tobytes() if self._reruns else row[:width].tobytes()
            for plan, rows in zip(missing, evaluated, strict=True)
            for row, width in zip(rows, plan.table.widths.tolist(), strict=True)
        ]
        standing = await self._store.put("snapshot", self._missing_keys, entries)
        self._entries.update(zip(self._missing_keys, standing, strict=True))

    def evaluated(self) -> Iterator[tuple[Plan, Floats]]:
        """Each plan, with a row of subset values or of gains for each of its rollouts."""
        for plan, keys in zip(self._plans, self._keys, strict=True):
            size = 8 * (len(plan.valued) if self._reruns else plan.table.values.shape[1])
            rows = b"".join([self._entries[key].ljust(size, b"\0") for key in keys])
            yield plan, np.frombuffer(rows).reshape(len(keys), -1)

    def _plan_keys(self, batch: Batch, plan: Plan) -> Iterator[bytes]:
        """Covers all that changes a value. The method counts only through the subsets it values."""
        options = batch.rules.options
        discount = options.discount if batch.rules.built_in else None
        game = (batch.identity.digest, options.backend, options.fusion, batch.rules.depth, discount)
        subsets = plan.valued.tobytes() if self._reruns else b""
        prefix = hashlib.sha256(repr(game).encode() + subsets).digest()
        for position in plan.table.positions.tolist():
            rollout = batch.rollouts[position]
            yield hashlib.sha256(prefix + rollout.fingerprint + rollout.scope).digest()[:_KEY_BYTES]
