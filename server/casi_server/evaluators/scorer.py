"""Fills in snapshots' columns from a user's scorer, for the built-in evaluator to read."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from casi.credit.cost import Workload, candidates_that_count
from casi.credit.keys import key_spans, key_words
from casi.credit.plans import BlockPlan
from casi.credit.pools import rank_pools
from casi.credit.snapshot import Snapshot
from casi.credit.subsets import Floats, Indexes
from casi.credit.validation import read_entries
from casi.plugins.calls import CandidateTable
from casi_server.batches import Batch, plan_snapshots
from casi_server.evaluators.builtin import top_k_values
from casi_server.evaluators.calls import CallSet
from casi_server.evaluators.candidates import BatchCandidates, distinct
from casi_server.evaluators.plugin import PlugInEvaluator

_WORK_PER_ENTRY = 256


class ScorerEvaluator(PlugInEvaluator):
    """The candidates that are scored are its calls, and the built-in evaluator's work is free."""

    kind = "scorer"

    def plan(self, batch: Batch) -> list[BlockPlan]:
        """No plan can be made before the order is known, but whatever one could refuse, is."""
        if "rank_score" not in batch.info.provides:
            return super().plan(batch)
        rules, workload = batch.rules, Workload(batch.rules)
        for snapshot in batch.snapshots:
            count = len(np.unique(read_entries([snapshot], rules.options.fusion).candidates))
            most = candidates_that_count(len(snapshot.counts), count, rules)
            workload.add(snapshot.split_turns(), most)
        by_turns = {each.split_turns(): each for each in reversed(batch.snapshots)}
        plan_snapshots(
            list(map(_with_distinct_pools, by_turns.values())), replace(rules, depth=None)
        )
        return []

    async def prepare(self, batch: Batch, plans: list[BlockPlan]) -> tuple[Batch, list[BlockPlan]]:
        needed = await self._calls(batch, plans)
        batch, answers = await self._ask(needed)

        def fill_and_plan() -> tuple[Batch, list[BlockPlan]]:
            filled = _filled(batch, needed.by_entry(answers), needed.candidates.starts)
            return filled, plan_snapshots(filled.snapshots, batch.rules)

        return await self._offload.run("plan", _work(batch), fill_and_plan)

    async def evaluate(self, batch: Batch, plans: list[BlockPlan]) -> tuple[Batch, list[Floats]]:
        return batch, await top_k_values(batch, plans, self._offload)

    async def _calls(self, batch: Batch, plans: list[BlockPlan]) -> DistinctCandidates:
        return await self._offload.run(
            "score", _work(batch), lambda: DistinctCandidates(batch, plans)
        )


class DistinctCandidates(CallSet):
    """What a scorer is asked: every candidate or, with the order known, those that are kept."""

    work = _WORK_PER_ENTRY
    keep = 2

    def __init__(self, batch: Batch, plans: list[BlockPlan]) -> None:
        self.candidates = candidates = BatchCandidates(batch, with_values=False)
        ids = candidates.hashes(np.arange(len(candidates.rollouts))).T
        firsts, self._numbers = distinct(ids, batch.groups[candidates.rollouts])
        self._is_needed = np.full(len(firsts), "rank_score" in batch.info.provides)
        for plan in plans:
            for entries in _kept(plan, candidates.entries_of(plan.table)):
                self._is_needed[self._numbers[entries]] = True
        self._entries = entries = firsts[self._is_needed]
        super().__init__(batch, ids[entries], candidates.rollouts[entries], np.ones_like(entries))

    def _build_alike(self, places: Indexes) -> CandidateTable:
        return self.candidates.table(self._entries[places])

    def by_entry(self, answers: Floats) -> Floats:
        """(2, entries) The rank scores and the values, with 0 for what no pool keeps."""
        numbers = np.zeros((2, len(self._is_needed)))
        numbers[:, self._is_needed] = answers.T
        return numbers.take(self._numbers, axis=1)


def _kept(plan: BlockPlan, entries: Indexes) -> Iterator[Indexes]:
    """Of the columns' `entries`, those that can be in a pool once the values are filled in."""
    if plan.rules.options.method == "shapley" and not all(turn.exact for turn in plan.turns):
        # Its sample goes by the values, so it will be drawn again.
        yield entries[plan.table.found.any(axis=1)]
        return
    for pools in rank_pools(plan.table, plan.pooled):
        yield entries[np.nonzero(pools.present)[0], pools.columns[pools.present]]


def _filled(batch: Batch, numbers: Floats, starts: Indexes) -> Batch:
    snapshots = []
    spans = itertools.pairwise([*starts.tolist(), numbers.shape[1]])
    for snapshot, (start, stop) in zip(batch.snapshots, spans, strict=True):
        scores, values = numbers[:, start:stop]
        if "rank_score" in batch.info.provides:
            is_rrf = batch.rules.options.fusion == "rrf"
            snapshot = replace(snapshot, scores=scores if is_rrf else _untied(scores, snapshot))
        if "value" in batch.info.provides:
            snapshot = replace(snapshot, values=values)
        snapshots.append(snapshot)
    return replace(batch, snapshots=snapshots)


def _untied(scores: Floats, snapshot: Snapshot) -> Floats:
    """Scores of the same order, by score and then by key, but with no ties between candidates.

    Ties would widen the table past what `plan` allowed for.
    """
    words = key_words(snapshot.packed_keys, *key_spans(snapshot.packed_keys)).byteswap()
    order = np.lexsort((*words.T[::-1], -scores))
    ranks = np.zeros(len(scores))
    ranks[order[1:]] = (words[order[1:]] != words[order[:-1]]).any(axis=1).cumsum()
    return -ranks


def _with_distinct_pools(snapshot: Snapshot) -> Snapshot:
    """The same turns, with every subset's pool different: the most that a method can face."""
    actions = len(snapshot.counts)
    keys = b"%d\0" * actions % tuple(range(actions))
    return replace(
        snapshot, counts=[1] * actions, packed_keys=keys, values=None, texts=None, payloads=None
    )


def _work(batch: Batch) -> int:
    return _WORK_PER_ENTRY * sum(sum(snapshot.counts) for snapshot in batch.snapshots)
