"""What a user's evaluator and a scorer share: their calls go through the cache to a runner."""

from __future__ import annotations

from abc import abstractmethod
from typing import Protocol

import numpy as np

from casi.credit.plans import Plan
from casi.credit.snapshot import digest
from casi.credit.subsets import Floats, Indexes, runs
from casi.plugins.calls import Calls
from casi.plugins.runners.base import EvaluatorInfo
from casi_server.batches import Batch
from casi_server.calls.cached import CachedCalls
from casi_server.calls.jobs import CallSet
from casi_server.evaluators.base import Evaluator
from casi_server.evaluators.candidates import Candidates
from casi_server.offload import Offload
from casi_server.requests import Mode
from casi_server.store.cache import Ids, Keys, Page, Tier, widened


class Needs(Protocol):
    """A batch's calls: its distinct pools or candidates, in the order of their groups."""

    candidates: Candidates
    ids: Ids
    rollouts: Indexes
    """For each call, a rollout of the first group that needs it."""
    sizes: Indexes
    work: int
    keep: int | None

    def build(self, calls: Indexes) -> Calls:
        """For calls of one group, with one heading."""


class PlugInEvaluator(Evaluator):
    def __init__(self, name: str, calls: CachedCalls, offload: Offload) -> None:
        self.name = name
        self._calls = calls
        self._offload = offload

    @property
    def info(self) -> EvaluatorInfo:
        return self._calls.runner.info

    @property
    def is_quick(self) -> bool:
        return self._calls.batcher.is_quick and self.info.cacheable

    async def identify(self) -> EvaluatorInfo:
        return await self._calls.runner.identify()

    async def price(self, batch: Batch, plans: list[Plan]) -> int:
        calls = _call_set(batch, await self._needs(batch, plans))
        return await self._calls.price(calls, use_cache=batch.mode is Mode.PLAN)

    @abstractmethod
    async def _needs(self, batch: Batch, plans: list[Plan]) -> Needs: ...

    async def _ask(self, batch: Batch, needs: Needs) -> Floats:
        """A row of `Answers.numbers` for each call."""
        return widened(await self._calls.ask(_call_set(batch, needs)), 2)


def _call_set(batch: Batch, needs: Needs) -> CallSet:
    tier: Tier = "candidate" if batch.info.provides else "pool"
    queries = [request.query if batch.info.uses_query else "" for request in batch.requests]
    homes = {query: home for home, query in enumerate(dict.fromkeys(queries))}
    pages = [Page(tier, digest(batch.info.digest + q.encode()), shared=not q) for q in homes]
    owners = batch.groups.take(needs.rollouts)
    headings = needs.candidates.headings[0].take(needs.rollouts)

    def build(calls: Indexes) -> list[Calls]:
        """Rollouts share a table as long as they have the same context and the same columns."""
        return list(map(needs.build, runs(calls, headings.take(calls))))

    return CallSet(
        info=batch.info,
        backend=batch.rules.options.backend,
        requests=batch.requests,
        owners=owners,
        keys=Keys(needs.ids, pages, np.take([homes[query] for query in queries], owners)),
        sizes=needs.sizes,
        build=build,
        work=needs.work,
        keep=needs.keep,
    )
