"""Values plans with a user's evaluator, asking it once for each distinct pool."""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import numpy as np

from casi_server.allowance import Allowance
from casi_server.batches import Batch, workload_of
from casi_server.cpu import Cpu
from casi_server.credit.plans import Plan
from casi_server.credit.pools import listed_pools, rank_pools
from casi_server.credit.subsets import Floats, Indexes
from casi_server.evaluators.oracle import Oracle
from casi_server.evaluators.questions import Question
from casi_server.evaluators.sources import KeyDigests, key_maker, read_source
from casi_server.snapshot_cache import Lookup
from casi_server.store.contract import Ledger

_WORK_PER_ENTRY = 32
_WAITING_ENTRIES = 2**23
_SMALL_ENTRIES = 2**21


@dataclass(frozen=True)
class _Inquiry:
    """A group's distinct pools, and for each plan and rollout, those of its subsets."""

    questions: dict[bytes, Question]
    subsets: list[list[list[Question | None]]]
    """None is the empty pool."""


class PooledEvaluator:
    """Takes batches of one group."""

    def __init__(self, oracle: Oracle, ledger: Ledger, cpu: Cpu) -> None:
        self._ledger = ledger
        self._oracle = oracle
        self._cpu = cpu
        # Small groups have a line of their own, so that they never wait for a large one to end.
        self._small, self._large = Allowance(_WAITING_ENTRIES), Allowance(_WAITING_ENTRIES)

    async def price(self, batch: Batch, plans: list[Plan]) -> Indexes:
        async with self._inquiry(batch, plans) as inquiry:
            return np.array([await self._oracle.price(list(inquiry.questions.values()))])

    async def evaluate(self, batch: Batch, lookup: Lookup) -> Indexes:
        plans, backend = lookup.missing, batch.rules.options.backend
        async with (
            self._inquiry(batch, plans) as inquiry,
            self._ledger.reservation(batch.run) as reservation,
        ):
            answers, calls = await self._oracle.ask(
                list(inquiry.questions.values()),
                identity=batch.identity,
                reservation=reservation,
                run=batch.run,
                backend=backend,
                need_gains=backend == "pr_filter",
            )
        by_key = dict(zip(inquiry.questions, answers, strict=True))
        read = _gains if backend == "pr_filter" else _totals
        evaluated = [
            read(plan, subsets, by_key)
            for plan, subsets in zip(plans, inquiry.subsets, strict=True)
        ]
        await lookup.fill(evaluated)
        return np.array([calls])

    @asynccontextmanager
    async def _inquiry(self, batch: Batch, plans: list[Plan]) -> AsyncIterator[_Inquiry]:
        """Pools take far more memory than their group, so only so many wait at once."""
        workload = workload_of(plans)
        entries = workload.pool_entries
        work = workload.work + _WORK_PER_ENTRY * entries
        async with (self._small if entries <= _SMALL_ENTRIES else self._large).holding(entries):
            yield await self._cpu.run("pools", work, lambda: _inquire(batch, plans))


def _inquire(batch: Batch, plans: list[Plan]) -> _Inquiry:
    questions: dict[bytes, Question] = {}
    key_digests = KeyDigests()
    subsets = [
        [
            _rollout_questions(batch, plan.take([row]), questions, key_digests)
            for row in range(len(plan.table.positions))
        ]
        for plan in plans
    ]
    return _Inquiry(questions, subsets)


def _rollout_questions(
    batch: Batch, plan: Plan, questions: dict[bytes, Question], key_digests: KeyDigests
) -> list[Question | None]:
    """The question for each of one rollout's subsets, adding the new ones to `questions`."""
    table = plan.table
    masks = plan.pooled
    rollout = batch.rollouts[table.positions[0]]
    source, records = read_source(rollout, table.entries[0], key_digests, with_values=True)
    scored = np.empty((len(records), records.shape[1] // 8 + 1))  # with room for the fused score
    scored[:, :-1] = records.view(np.float64)
    make_key = key_maker(batch.identity, rollout, source)
    asked: list[Question | None] = []
    for columns, scores, sizes in listed_pools(table, masks):
        seen = scored.take(columns, axis=0)
        seen[:, -1] = scores
        start = 0
        for end in itertools.accumulate(sizes.tolist()):
            pool, start = slice(start, end), end
            if pool.start == end:
                asked.append(None)
                continue
            key = make_key(seen[pool])
            if key not in questions:
                questions[key] = Question(key, source, columns[pool], scores[pool])
            asked.append(questions[key])
    return asked


def _totals(
    plan: Plan, subsets: list[list[Question | None]], answers: dict[bytes, Floats]
) -> Floats:
    return np.array([[answers[q.key][0] if q else 0.0 for q in row] for row in subsets])


def _gains(
    plan: Plan, subsets: list[list[Question | None]], answers: dict[bytes, Floats]
) -> Floats:
    gains = np.zeros(plan.table.values.shape)
    (pools,) = rank_pools(plan.table, plan.pooled)
    for row, (question,) in enumerate(subsets):
        if question:
            gains[row, pools.columns[row, 0, : len(question.rows)]] = answers[question.key][1:]
    return gains
