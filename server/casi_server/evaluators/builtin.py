"""Values plans with the built-in evaluator, a whole batch at a time."""

from __future__ import annotations

import asyncio

import numpy as np

from casi_server import metrics
from casi_server.batches import Batch, table_work
from casi_server.cpu import Cpu
from casi_server.credit import top_k
from casi_server.credit.plans import Plan
from casi_server.credit.rules import BUILT_IN_TOLERANCE, Rules
from casi_server.credit.subsets import Floats, Indexes, Masks, masks_of
from casi_server.evaluators.questions import Identity
from casi_server.snapshot_cache import Keep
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
                np.add.at(calls, batch.groups[plan.table.positions], _calls(plan, batch.rules))
        return calls

    async def evaluate(self, batch: Batch, plans: list[Plan], keep: Keep) -> Indexes:
        # Cancelled between paying and storing, a request that is sent again would pay twice.
        return await asyncio.shield(self._pay_and_evaluate(batch, plans, keep))

    async def _pay_and_evaluate(self, batch: Batch, plans: list[Plan], keep: Keep) -> Indexes:
        rules = batch.rules
        calls = await self.price(batch, plans)
        if total := int(calls.sum()):
            async with self._ledger.reservation(batch.run, costly=False) as reservation:
                await reservation.charge(total)
            labels = rules.options.backend, IDENTITY.name, metrics.run_label(batch.run)
            metrics.evaluator_calls.labels(*labels).inc(total)
        work = sum(table_work(plan.table, rules) for plan in plans)
        evaluated = await self._cpu.run(
            "evaluate", work, lambda: [_evaluate(plan, rules) for plan in plans]
        )
        await keep(plans, evaluated)
        return calls


def _evaluate(plan: Plan, rules: Rules) -> Floats:
    if rules.options.backend == "pr_filter":
        return top_k.column_gains(plan.table, rules.options.discount)
    return top_k.subset_values(plan.table, plan.valued, rules.options.discount)


def _calls(plan: Plan, rules: Rules) -> list[int]:
    """Each rollout's non-empty pools. An action that found nothing makes no new one."""
    finders = masks_of(np.logical_or.reduce(plan.table.found, axis=2)).tolist()
    if rules.options.backend == "pr_filter":
        return [mask != 0 for mask in finders]
    pools = {mask: _distinct_nonzero(plan.valued & np.uint64(mask)) for mask in set(finders)}
    return [pools[mask] for mask in finders]


def _distinct_nonzero(masks: Masks) -> int:
    return int(np.count_nonzero(np.diff(np.sort(masks), prepend=np.uint64(0))))
