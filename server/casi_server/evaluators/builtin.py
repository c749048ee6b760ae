"""Values plans with the built-in evaluator, a whole batch at a time."""

from __future__ import annotations

import asyncio

import numpy as np

from casi_server import metrics
from casi_server.batches import Batch, workload_of
from casi_server.cpu import Cpu
from casi_server.credit import top_k
from casi_server.credit.plans import Plan
from casi_server.credit.rules import BUILT_IN_TOLERANCE
from casi_server.credit.subsets import Floats, Indexes, Masks, masks_of
from casi_server.evaluators.questions import Identity
from casi_server.snapshot_cache import Lookup
from casi_server.store.contract import Ledger

# The digest covers the layout of cached gains too: a new order of columns needs a new one.
IDENTITY = Identity(
    label="builtin@1",
    name="builtin",
    digest=b"builtin@1",
    depth=None,
    tolerance=BUILT_IN_TOLERANCE,
    uses_query=False,
    uses_context=False,
    provides=frozenset(),
)


class BuiltInEvaluator:
    """Under a scorer, the scorings are the calls, and these are not `counted`."""

    def __init__(self, ledger: Ledger, cpu: Cpu, *, counted: bool) -> None:
        self._ledger = ledger
        self._cpu = cpu
        self._counted = counted

    async def price(self, batch: Batch, plans: list[Plan]) -> Indexes:
        calls = np.zeros(len(batch.requests), np.intp)
        if self._counted:
            for plan in plans:
                np.add.at(calls, batch.groups[plan.table.positions], _calls(plan))
        return calls

    async def evaluate(self, batch: Batch, lookup: Lookup) -> Indexes:
        paying = asyncio.create_task(self._pay_and_evaluate(batch, lookup))
        try:
            return await asyncio.shield(paying)
        except asyncio.CancelledError:
            # Stopped between paying and storing, a request that is sent again would pay twice.
            await asyncio.gather(paying, return_exceptions=True)
            raise

    async def _pay_and_evaluate(self, batch: Batch, lookup: Lookup) -> Indexes:
        plans = lookup.missing
        calls = await self.price(batch, plans)
        if total := int(calls.sum()):
            async with self._ledger.reservation(batch.run, costly=False) as reservation:
                await reservation.charge(total)
            labels = batch.rules.options.backend, IDENTITY.name, metrics.run_label(batch.run)
            metrics.evaluator_calls.labels(*labels).inc(total)
        work = workload_of(plans).work
        await lookup.fill(await self._cpu.run("evaluate", work, lambda: [*map(_evaluate, plans)]))
        return calls


def _evaluate(plan: Plan) -> Floats:
    options = plan.rules.options
    if plan.rules.backend.needs_gains:
        return top_k.column_gains(plan.table, options.discount)
    return top_k.subset_values(plan.table, plan.pooled, options.discount)


def _calls(plan: Plan) -> list[int]:
    """Each rollout's non-empty pools. An action that found nothing makes no new one."""
    finders = masks_of(np.logical_or.reduce(plan.table.found, axis=2)).tolist()
    pools = {mask: _distinct_nonzero(plan.pooled & np.uint64(mask)) for mask in set(finders)}
    return [pools[mask] for mask in finders]


def _distinct_nonzero(masks: Masks) -> int:
    return len(set(masks.tolist()) - {0})
