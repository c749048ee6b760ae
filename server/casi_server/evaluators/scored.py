"""Fills in snapshots' columns from a user's scorer, for the built-in evaluator to read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from casi_server.batches import Batch, plan_batch
from casi_server.cpu import Cpu
from casi_server.credit.cost import Workload, candidates_that_count
from casi_server.credit.pools import rank_pools
from casi_server.credit.snapshot import fingerprint
from casi_server.credit.subsets import Floats, Indexes
from casi_server.credit.validation import read_entries
from casi_server.evaluators.oracle import Oracle
from casi_server.evaluators.questions import Question
from casi_server.evaluators.sources import KeyDigests, key_maker, read_source
from casi_server.requests.reader import Rollout
from casi_server.store.contract import Ledger

_WORK_FACTOR = 64  # a candidate is a Python object here, not an entry of an array


@dataclass(frozen=True)
class _Inquiry:
    """A group's distinct candidates, and for each rollout, its keys' places in the store."""

    questions: dict[bytes, Question]
    places: dict[int, dict[str, bytes]]


class Scorer:
    """Takes batches of one group."""

    def __init__(self, oracle: Oracle, ledger: Ledger, cpu: Cpu) -> None:
        self._ledger = ledger
        self._oracle = oracle
        self._cpu = cpu

    async def price(self, batch: Batch) -> Indexes:
        inquiry = await self._inquire(batch)
        return np.array([await self._oracle.price(list(inquiry.questions.values()))])

    async def score(self, batch: Batch) -> tuple[Batch, Indexes]:
        """The batch with its columns filled in, and the calls that took."""
        inquiry = await self._inquire(batch)
        async with self._ledger.reservation(batch.run) as reservation:
            answers, calls = await self._oracle.ask(
                list(inquiry.questions.values()),
                identity=batch.identity,
                reservation=reservation,
                run=batch.run,
                backend=batch.rules.options.backend,
                need_gains=False,
            )
        by_place = dict(zip(inquiry.questions, answers, strict=True))
        rollouts = await self._cpu.run(
            "score", batch.work, lambda: list(_filled(batch, inquiry, by_place))
        )
        return Batch([replace(batch.requests[0], rollouts=rollouts)]), np.array([calls])

    async def _inquire(self, batch: Batch) -> _Inquiry:
        return await self._cpu.run("score", _WORK_FACTOR * batch.work, lambda: _inquire(batch))


def _inquire(batch: Batch) -> _Inquiry:
    inquiry = _Inquiry({}, {})
    key_digests = KeyDigests()
    no_score = np.zeros(1)
    for position, entries in _needed(batch):
        rollout = batch.rollouts[position]
        source, records = read_source(rollout, entries, key_digests, with_values=False)
        places = list(map(key_maker(batch.identity, rollout, source), records))
        inquiry.places[position] = dict(zip(source.keys, places, strict=True))
        for row, place in enumerate(places):
            if place not in inquiry.questions:
                inquiry.questions[place] = Question(place, source, np.array([row]), no_score)
    return inquiry


def _needed(batch: Batch) -> list[tuple[int, Indexes]]:
    """Each rollout's position, and an entry for each of its candidates that must be scored."""
    rollouts = list(_filled(batch, _Inquiry({}, {}), {}))
    blank = Batch([replace(batch.requests[0], rollouts=rollouts)])
    return list(_distinct(blank) if "rank_score" in batch.identity.provides else _kept(blank))


def _distinct(batch: Batch) -> Iterator[tuple[int, Indexes]]:
    """With the order unknown, every candidate. What would be refused once scored is refused now."""
    workload = Workload(batch.rules)
    for position, rollout in enumerate(batch.rollouts):
        entries = np.unique(read_entries([rollout.snapshot], batch.rules.options.fusion).candidates)
        actions = len(rollout.snapshot.counts)
        counting = candidates_that_count(actions, len(entries), batch.rules)
        workload.add(rollout.snapshot.split_turns(), counting)
        yield position, entries


def _kept(batch: Batch) -> Iterator[tuple[int, Indexes]]:
    """With the order known, only the candidates that some planned pool keeps."""
    for plan in plan_batch(batch):
        table = plan.table
        kept = np.zeros(table.values.shape, bool)
        for pools in rank_pools(table, plan.pooled):
            kept[np.nonzero(pools.present)[0], pools.columns[pools.present]] = True
        for row, position in enumerate(table.positions.tolist()):
            yield position, table.entries[row, kept[row]]


def _filled(batch: Batch, inquiry: _Inquiry, answers: dict[bytes, Floats]) -> Iterator[Rollout]:
    """The rollouts with the scorer's columns replaced, by 0 where a candidate was not scored."""
    unscored = np.zeros(2)
    for position, rollout in enumerate(batch.rollouts):
        snapshot = rollout.snapshot
        scored = {key: answers[place] for key, place in inquiry.places.get(position, {}).items()}
        columns = np.array([scored.get(key, unscored) for key in snapshot.decoded_keys()]).reshape(
            -1, 2
        )
        if "rank_score" in batch.identity.provides:
            snapshot = replace(snapshot, scores=columns[:, 0].copy(), unscored=[])
        if "value" in batch.identity.provides:
            snapshot = replace(snapshot, values=columns[:, 1].copy())
        yield replace(rollout, snapshot=snapshot, scope=fingerprint(snapshot))
