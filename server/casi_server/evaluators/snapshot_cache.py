"""The cache's first tier: a snapshot's subset values, or under `pr_filter` its gains."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from casi.credit.plans import Plan
from casi.credit.snapshot import digest
from casi.credit.subsets import Floats, Indexes
from casi_server import metrics
from casi_server.batches import Batch
from casi_server.calls.single_flight import SingleFlight
from casi_server.evaluators.base import Evaluator
from casi_server.offload import detached
from casi_server.store.cache import Cache, Keys, Page, Rows, stacked, widened
from casi_server.store.storage import Storage


class SnapshotCache:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._flights = SingleFlight()

    async def lacks(self, batch: Batch, plans: list[Plan]) -> list[Plan]:
        """The plans, cut down to the rollouts that would have to be evaluated."""
        return await _read(self._storage.cache_for(batch.info), list(_lookups(batch, plans)))

    async def evaluate(self, evaluator: Evaluator, batch: Batch, plans: list[Plan]) -> list[Floats]:
        """As `evaluator.evaluate`, which is asked only about snapshots that are not cached."""
        lookups = list(_lookups(batch, plans))
        if evaluator.kind == "builtin":
            # Its calls are cached nowhere else. So batches that share a snapshot take turns, and
            # none stops between paying and storing, or the same values would be paid for twice.
            await asyncio.shield(detached(self._fill_in_turn(evaluator, batch, lookups)))
        else:
            await self._fill(evaluator, batch, lookups)
        values = {id(plan): rows for lookup in lookups for plan, rows in lookup.values()}
        return [values[id(plan)] for plan in plans]

    async def _fill_in_turn(
        self, evaluator: Evaluator, batch: Batch, lookups: list[_Lookup]
    ) -> None:
        ids = np.concatenate([lookup.keys.ids[lookup.rows.missing] for lookup in lookups])
        await self._flights.wait(ids)
        with self._flights.holding(ids):
            await self._fill(evaluator, batch, lookups)

    async def _fill(self, evaluator: Evaluator, batch: Batch, lookups: list[_Lookup]) -> None:
        cache = self._storage.cache_for(batch.info)
        if lacking := await _read(cache, lookups):
            evaluated = iter(await evaluator.evaluate(batch, lacking))
            for lookup in lookups:
                if blocks := [next(evaluated) for _ in lookup.lacking]:
                    missing = lookup.rows.missing
                    standing = await cache.put(lookup.keys[missing], stacked(blocks))
                    lookup.rows.fill(missing, standing)


@dataclass
class _Lookup:
    """Plans whose rows are of like width. Equal snapshots among them share one entry."""

    keys: Keys
    rows: Rows
    plans: list[tuple[Plan, Indexes]]
    """With each rollout's entry. Entries are numbered as they are first met."""
    lacking: list[Plan]

    def find_lacking(self) -> None:
        met = 0
        for plan, entries in self.plans:
            highest_before = np.maximum.accumulate(np.append(met - 1, entries))
            rows = np.flatnonzero((entries > highest_before[:-1]) & ~self.rows.found[entries])
            if len(rows):
                self.lacking.append(plan if len(rows) == len(entries) else plan.take(rows.tolist()))
            met = highest_before[-1] + 1

    def values(self) -> Iterator[tuple[Plan, Floats]]:
        for plan, entries in self.plans:
            width = _width(plan)
            yield plan, widened(self.rows.numbers[entries, :width], width)


async def _read(cache: Cache, lookups: list[_Lookup]) -> list[Plan]:
    for lookup in lookups:
        wanted = lookup.rows.missing
        cached = await cache.get(lookup.keys[wanted])
        metrics.count_lookups("snapshot", len(wanted), misses=len(cached.missing))
        lookup.rows.merge(wanted, cached)
        lookup.find_lacking()
    return [plan for lookup in lookups for plan in lookup.lacking]


def _lookups(batch: Batch, plans: list[Plan]) -> Iterator[_Lookup]:
    """An id covers all that changes a value. The method counts only through its subsets."""
    rules, options = batch.rules, batch.rules.options
    discount = options.discount if rules.built_in else None
    game = repr((batch.info.digest, options.backend, options.fusion, rules.depth, discount))
    by_width = defaultdict(list)
    for plan in plans:
        by_width[_width(plan).bit_length() // 8].append(plan)
    for alike in by_width.values():
        numbers: dict[bytes, int] = {}
        empty: list[int] = []
        entries = []
        for plan in alike:
            subsets = digest(plan.pooled.tobytes() + b"%d" % plan.table.start)
            names = [
                subsets + batch.scopes[position] + batch.fingerprints[position]
                for position in plan.table.positions.tolist()
            ]
            entries.append(np.array([numbers.setdefault(name, len(numbers)) for name in names]))
            empty += entries[-1][plan.table.widths == 0].tolist()
        # The sum of three independent hashes is as good as a hash of them.
        ids = np.frombuffer(b"".join(numbers), np.uint64).reshape(-1, 3, 2).sum(axis=1)
        rows = Rows(len(ids))
        rows.found[empty] = True  # with no candidates, it is worth 0 throughout
        page = Page("snapshot", digest(game.encode()), shared=True)
        yield _Lookup(Keys.on(page, ids), rows, list(zip(alike, entries, strict=True)), [])


def _width(plan: Plan) -> int:
    return plan.table.values.shape[1] if plan.rules.backend.needs_gains else len(plan.pooled)
