"""Values plans with the built-in evaluator, a whole batch at a time."""

from __future__ import annotations

import asyncio
from dataclasses import replace

import numpy as np

from casi.credit import top_k
from casi.credit.plans import BlockPlan
from casi.credit.rules import BUILT_IN_TOLERANCE
from casi.credit.subsets import Floats, Indexes
from casi.plugins.runners.base import EvaluatorInfo
from casi_server import metrics
from casi_server.batches import Batch, work_of
from casi_server.evaluators.base import ServedEvaluator
from casi_server.evaluators.single_flight import SingleFlight
from casi_server.evaluators.snapshot_cache import SnapshotLookup
from casi_server.offload import Offload, detached
from casi_server.requests import Mode
from casi_server.store.storage import Storage

NAME = "builtin"
# The digest covers the layout of cached gains too: a new order of columns needs a new one.
_INFO = EvaluatorInfo(
    label=f"{NAME}@1",
    name=NAME,
    digest=b"builtin@1",
    depth=None,
    tolerance=BUILT_IN_TOLERANCE,
    uses_query=False,
    uses_context=False,
)


class BuiltInEvaluator(ServedEvaluator):
    kind = "builtin"
    name = NAME
    info = _INFO
    is_quick = True

    def __init__(self, storage: Storage, offload: Offload) -> None:
        self._storage = storage
        self._offload = offload
        self._flights = SingleFlight()

    async def identify(self) -> EvaluatorInfo:
        return self.info

    async def price(self, batch: Batch, plans: list[BlockPlan]) -> int:
        if batch.mode is Mode.PLAN:
            plans = await SnapshotLookup(self._storage.cache, batch, plans).read()
        return int(_calls_by_group(batch, plans).sum())

    async def evaluate(self, batch: Batch, plans: list[BlockPlan]) -> tuple[Batch, list[Floats]]:
        """Nothing stops it between paying and storing, or the values would be paid for twice."""
        lookup = SnapshotLookup(self._storage.cache, batch, plans)
        calls = await asyncio.shield(detached(self._fill(batch, lookup)))
        return replace(batch, calls=batch.calls + calls), lookup.values()

    async def _fill(self, batch: Batch, lookup: SnapshotLookup) -> Indexes:
        """Batches that share a snapshot take turns. Returns each group's calls."""
        await self._flights.wait(ids := lookup.wanted)
        with self._flights.holding(ids):
            lacking = await lookup.read()
            calls = _calls_by_group(batch, lacking)
            batch.check_may_call(total := int(calls.sum()))
            if lacking:
                async with self._storage.budgets.paying(batch.run, total, costly=False) as bill:
                    values = await top_k_values(batch, lacking, self._offload)
                    bill.made = total
                metrics.count_calls(batch.rules.options.backend, self.name, batch.run, total)
                await lookup.store(values)
        return calls


async def top_k_values(batch: Batch, plans: list[BlockPlan], offload: Offload) -> list[Floats]:
    discount = batch.rules.options.discount

    def values(plan: BlockPlan) -> Floats:
        if batch.rules.backend.needs_gains:
            return top_k.column_gains(plan.table, discount)
        return top_k.subset_values(plan.table, plan.pooled, discount)

    work = work_of((plan.table for plan in plans), batch.rules)
    return await offload.run("evaluate", work, lambda: list(map(values, plans)))


def _calls_by_group(batch: Batch, plans: list[BlockPlan]) -> Indexes:
    """The non-empty pools. An action that found nothing makes no new one."""
    calls = np.zeros(len(batch.requests), np.intp)
    for plan in plans:
        np.add.at(calls, batch.groups[plan.table.positions], plan.count_pools())
    return calls
