"""Values plans with the built-in evaluator, a whole batch at a time."""

from __future__ import annotations

import numpy as np

from casi.credit import top_k
from casi.credit.plans import Plan
from casi.credit.rules import BUILT_IN_TOLERANCE
from casi.credit.subsets import Floats
from casi.plugins.runners.base import EvaluatorInfo
from casi_server import metrics
from casi_server.batches import Batch, work_of
from casi_server.evaluators.base import Evaluator
from casi_server.offload import Offload
from casi_server.store.budgets import Budgets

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


class BuiltInEvaluator(Evaluator):
    kind = "builtin"
    name = NAME
    info = _INFO
    is_quick = True

    def __init__(self, budgets: Budgets, offload: Offload) -> None:
        self._budgets = budgets
        self._offload = offload

    async def identify(self) -> EvaluatorInfo:
        return self.info

    async def price(self, batch: Batch, plans: list[Plan]) -> int:
        return sum(_calls_by_group(batch, plans))

    async def evaluate(self, batch: Batch, plans: list[Plan]) -> list[Floats]:
        calls = _calls_by_group(batch, plans)
        batch.mode.check_may_call(sum(calls))
        async with self._budgets.reservation(batch.run, costly=False) as reservation:
            await reservation.charge(sum(calls))
        metrics.count_calls(batch.rules.options.backend, self.name, batch.run, sum(calls))
        for request, count in zip(batch.requests, calls, strict=True):
            request.calls += count
        return await top_k_values(batch, plans, self._offload)


async def top_k_values(batch: Batch, plans: list[Plan], offload: Offload) -> list[Floats]:
    discount = batch.rules.options.discount

    def values(plan: Plan) -> Floats:
        if batch.rules.backend.needs_gains:
            return top_k.column_gains(plan.table, discount)
        return top_k.subset_values(plan.table, plan.pooled, discount)

    work = work_of((plan.table for plan in plans), batch.rules)
    return await offload.run("evaluate", work, lambda: list(map(values, plans)))


def _calls_by_group(batch: Batch, plans: list[Plan]) -> list[int]:
    """The non-empty pools. An action that found nothing makes no new one."""
    calls = np.zeros(len(batch.requests), np.intp)
    for plan in plans:
        np.add.at(calls, batch.groups[plan.table.positions], plan.count_pools())
    counts: list[int] = calls.tolist()
    return counts
