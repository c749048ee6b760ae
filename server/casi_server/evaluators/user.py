"""Values plans with a user's evaluator, asking it once for each distinct pool."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from casi.credit.plans import BlockPlan
from casi.credit.pools import list_pools, rank_pools, sum_pools
from casi.credit.subsets import Floats, Indexes, runs
from casi.plugins.calls import PoolCalls
from casi_server.batches import Batch, GroupErrors, work_of
from casi_server.evaluators.base import NoGainsError
from casi_server.evaluators.calls import CallSet
from casi_server.evaluators.candidates import BatchCandidates, Hashes, distinct, with_numbers
from casi_server.evaluators.plugin import PlugInEvaluator
from casi_server.store.cache import widened


class UserEvaluator(PlugInEvaluator):
    kind = "evaluator"

    async def evaluate(self, batch: Batch, plans: list[BlockPlan]) -> tuple[Batch, list[Floats]]:
        pools = await self._calls(batch, plans)
        batch, answers = await self._ask(pools)
        if not batch.rules.backend.needs_gains:
            return batch, list(pools.totals(answers[:, 0]))
        if len(lacking := pools.groups[answers[:, 1] == 0]):
            error = NoGainsError(
                f"the evaluator {self.name} returns only totals, but pr_filter needs each "
                "candidate's gain: use backend pr_rerun, or return {key: gain} for each pool"
            )
            raise GroupErrors(dict.fromkeys(lacking.tolist(), error), batch.calls)
        return batch, list(pools.gains(answers[:, 2:]))

    async def _calls(self, batch: Batch, plans: list[BlockPlan]) -> DistinctPools:
        work = work_of((plan.table for plan in plans), batch.rules)
        return await self._offload.run("pools", work, lambda: DistinctPools(batch, plans))


class DistinctPools(CallSet):
    """The pools of some plans. A pool is a rollout and a mask here, until it is built.

    Its id is the sum of its candidates' hashes, scores included, since those decide its order.
    """

    def __init__(self, batch: Batch, plans: list[BlockPlan]) -> None:
        self.candidates = BatchCandidates(batch, with_values=True)
        self.keep = None if batch.rules.backend.needs_gains else 1
        self.work = 4 * max((plan.table.values.shape[1] for plan in plans), default=0)
        self._plans = plans
        self._fused = batch.rules.options.fusion != "none"
        # Columns are numbered through, plan after plan and rollout after rollout. So are subsets.
        self._first_columns = np.cumsum([0, *(plan.table.values.size for plan in plans)])
        self._first_subsets = np.cumsum([0, *(len(p.table.widths) * len(p.pooled) for p in plans)])
        columns, subsets = self._first_columns[-1], self._first_subsets[-1]
        self._entries, self._scores = np.zeros(columns, np.intp), np.zeros(columns)
        self._hashes = np.zeros((2, columns), np.uint64)

        ids, (sizes, rollouts) = np.empty((2, subsets), np.uint64), np.empty((2, subsets), np.intp)
        spans = zip(plans, _spans(self._first_columns), _spans(self._first_subsets), strict=True)
        for plan, its_columns, its_subsets in spans:
            ids[:, its_subsets], sizes[its_subsets] = self._hash_pools(plan, its_columns)
            rollouts[its_subsets] = plan.table.positions.repeat(len(plan.pooled))

        filled = np.flatnonzero(sizes)
        firsts, numbers = distinct(ids.T[filled], batch.groups[rollouts[filled]])
        self._subsets = asked = filled[firsts]
        """For each call, a subset that has its pool."""
        self._calls = np.full(subsets, -1)
        """For each subset, its call, or -1 if its pool is empty."""
        self._calls[filled] = numbers
        super().__init__(batch, ids.T[asked], rollouts[asked], sizes[asked])

    def _build_alike(self, places: Indexes) -> PoolCalls:
        listings, scores, used = [], [], []
        subsets = self._subsets.take(places)
        for alike in runs(subsets, self._plan_numbers(subsets)):
            plan = self._plans[number := self._plan_numbers(alike[:1])[0]]
            rows, masks = np.divmod(alike - self._first_subsets[number], len(plan.pooled))
            cells, is_used, fused = list_pools(plan.table, rows, plan.pooled.take(masks))
            listings.append((self._first_columns[number], is_used.shape, rows, cells))
            used.append(np.flatnonzero(is_used) + self._first_columns[number])
            scores.append(fused)
        # Rollouts share most of their candidates, and each is sent once.
        columns = np.concatenate(used)
        firsts, numbers = distinct(self._hashes.take(columns, axis=1).T)
        sent = np.empty(len(self._entries), np.uint16 if len(firsts) <= 2**16 else np.uint32)
        sent[columns] = numbers
        listed = [
            sent[first : first + count * width].reshape(count, width).take(rows, 0).take(cells)
            for first, (count, width), rows, cells in listings
        ]
        return PoolCalls(
            self.candidates.table(self._entries[columns[firsts]]),
            self.sizes.take(places),
            np.concatenate(listed),
            np.concatenate(scores) if self._fused else self._scores[columns[firsts]],
            self._fused,
        )

    def totals(self, answers: Floats) -> Iterator[Floats]:
        """For each plan, (rollouts, subsets)."""
        return map(np.append(answers, 0.0).take, self._calls_by_plan())

    def gains(self, answers: Floats) -> Iterator[Floats]:
        """For each plan, (rollouts, columns), from gains in the order of each rollout's pool."""
        answers = np.vstack([answers, np.zeros(answers.shape[1])])
        for plan, calls in zip(self._plans, self._calls_by_plan(), strict=True):
            (pools,) = rank_pools(plan.table, plan.pooled)
            columns = pools.columns[:, 0]
            in_order = widened(answers[calls[:, 0], : columns.shape[1]], columns.shape[1])
            gains = np.zeros(plan.table.values.shape)
            np.put_along_axis(gains, columns, in_order * pools.present[:, 0], axis=1)
            yield gains

    def _plan_numbers(self, subsets: Indexes) -> Indexes:
        return self._first_subsets[1:].searchsorted(subsets, side="right")

    def _calls_by_plan(self) -> Iterator[Indexes]:
        for plan, span in zip(self._plans, _spans(self._first_subsets), strict=True):
            yield self._calls[span].reshape(-1, len(plan.pooled))

    def _hash_pools(self, plan: BlockPlan, span: slice) -> tuple[Hashes, Indexes]:
        """The ids and sizes of a plan's pools. Also notes the candidates of its span of columns."""
        table = plan.table
        is_column = np.arange(table.values.shape[1]) < table.widths[:, None]
        real = span.start + np.flatnonzero(is_column)
        self._entries[real] = self.candidates.entries_of(table)[is_column]
        hashes = self.candidates.hashes(self._entries[real])
        if not self._fused:
            self._scores[real] = table.scores.max(axis=1, initial=-np.inf)[is_column] + 0.0
            hashes = with_numbers(hashes, self._scores[real])
        self._hashes[0, real], self._hashes[1, real] = hashes
        by_column = self._hashes[:, span].reshape(2, *is_column.shape)
        ids, sizes = sum_pools(table, plan.pooled, by_column, with_numbers if self._fused else None)
        return ids.reshape(2, -1), sizes.ravel()


def _spans(firsts: Indexes) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise(firsts.tolist()))
