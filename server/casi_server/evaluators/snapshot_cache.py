"""The built-in evaluator's cache: a snapshot's subset values, or under `pr_filter` its gains."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from casi.credit.plans import BlockPlan
from casi.credit.snapshot import digest
from casi.credit.subsets import Floats, Indexes
from casi_server import metrics
from casi_server.batches import Batch
from casi_server.store.cache import Cache, Ids, Keys, Page, Rows, stacked, widened


class SnapshotLookup:
    """The values of some plans, as far as they are known."""

    def __init__(self, cache: Cache, batch: Batch, plans: list[BlockPlan]) -> None:
        self._cache = cache
        self._plans = plans
        self._blocks = list(_blocks(batch, plans))

    @property
    def wanted(self) -> Ids:
        return np.concatenate([block.keys.ids[block.rows.missing] for block in self._blocks])

    async def read(self) -> list[BlockPlan]:
        """The plans, cut down to the rollouts that would have to be evaluated."""
        for block in self._blocks:
            wanted = block.rows.missing
            cached = await self._cache.get(block.keys[wanted])
            metrics.count_lookups("snapshot", len(wanted), misses=len(cached.missing))
            block.rows.merge(wanted, cached)
            block.find_lacking()
        return [plan for block in self._blocks for plan in block.lacking]

    async def store(self, values: list[Floats]) -> None:
        """Takes the values of the plans that `read` gave."""
        evaluated = iter(values)
        for block in self._blocks:
            if own := [next(evaluated) for _ in block.lacking]:
                missing = block.rows.missing
                block.rows.fill(missing, await self._cache.put(block.keys[missing], stacked(own)))

    def values(self) -> list[Floats]:
        values = {id(plan): rows for block in self._blocks for plan, rows in block.values()}
        return [values[id(plan)] for plan in self._plans]


@dataclass
class _LikePlans:
    """Plans whose rows are of like width. Equal snapshots among them share one entry."""

    keys: Keys
    rows: Rows
    plans: list[tuple[BlockPlan, Indexes]]
    """With each rollout's entry. Entries are numbered as they are first met."""
    lacking: list[BlockPlan]

    def find_lacking(self) -> None:
        met = 0
        for plan, entries in self.plans:
            highest_before = np.maximum.accumulate(np.append(met - 1, entries))
            rows = np.flatnonzero((entries > highest_before[:-1]) & ~self.rows.found[entries])
            if len(rows):
                self.lacking.append(plan if len(rows) == len(entries) else plan.take(rows.tolist()))
            met = highest_before[-1] + 1

    def values(self) -> Iterator[tuple[BlockPlan, Floats]]:
        for plan, entries in self.plans:
            width = _width(plan)
            yield plan, widened(self.rows.numbers[entries, :width], width)


def _blocks(batch: Batch, plans: list[BlockPlan]) -> Iterator[_LikePlans]:
    """An id covers all that changes a value. The method counts only through its subsets."""
    rules, options = batch.rules, batch.rules.options
    game = repr((batch.info.digest, options.backend, options.fusion, rules.depth, options.discount))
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
                subsets + batch.fingerprints[position] for position in plan.table.positions.tolist()
            ]
            entries.append(np.array([numbers.setdefault(name, len(numbers)) for name in names]))
            empty += entries[-1][plan.table.widths == 0].tolist()
        # The sum of two independent hashes is as good as a hash of them.
        ids = np.frombuffer(b"".join(numbers), np.uint64).reshape(-1, 2, 2).sum(axis=1)
        rows = Rows(len(ids))
        rows.found[empty] = True  # with no candidates, it is worth 0 throughout
        page = Page("snapshot", digest(game.encode()), shared=True)
        yield _LikePlans(Keys.on(page, ids), rows, list(zip(alike, entries, strict=True)), [])


def _width(plan: BlockPlan) -> int:
    return plan.table.values.shape[1] if plan.rules.backend.needs_gains else len(plan.pooled)
