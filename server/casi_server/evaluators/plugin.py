"""What a user's evaluator and a scorer share: their calls go through the cache to a runner."""

from __future__ import annotations

import asyncio
import functools
import itertools
from abc import abstractmethod
from collections.abc import Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from casi.evaluators.calls import Calls
from casi_server.batches import Batch
from casi_server.calls.cached import CachedCalls
from casi_server.calls.jobs import CallSet
from casi_server.credit.plans import Plan
from casi_server.credit.snapshot import digest
from casi_server.credit.subsets import Floats, Indexes
from casi_server.evaluators.base import Evaluator, GroupErrors
from casi_server.evaluators.candidates import Candidates
from casi_server.offload import Offload
from casi_server.requests import Mode, Request
from casi_server.runners.base import EvaluatorInfo
from casi_server.store.cache import Ids, Page, stacked


class Needs(Protocol):
    """A batch's calls: each group's distinct pools or candidates, group after group."""

    candidates: Candidates
    ids: Ids
    rollouts: Indexes
    """For each call, a rollout that needs it."""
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
        call_sets = _by_group(batch, await self._needs(batch, plans))
        use_cache = batch.mode is Mode.PLAN
        return sum([await self._calls.price(calls, use_cache=use_cache) for _, calls in call_sets])

    @abstractmethod
    async def _needs(self, batch: Batch, plans: list[Plan]) -> Needs: ...

    async def _ask(self, batch: Batch, needs: Needs) -> Floats:
        """A row of `Answers.numbers` for each call. Each group pays, and fails, by itself."""
        backend = batch.rules.options.backend
        asked = {r: self._calls.ask(calls, r, backend) for r, calls in _by_group(batch, needs)}
        answers = await asyncio.gather(*asked.values(), return_exceptions=True)
        errors = {r: it for r, it in zip(asked, answers, strict=True) if isinstance(it, Exception)}
        if errors:
            raise GroupErrors(errors)
        return stacked([np.zeros((0, 2)), *map(np.asarray, answers)])


def _by_group(batch: Batch, needs: Needs) -> Iterator[tuple[Request, CallSet]]:
    bounds = batch.groups[needs.rollouts].searchsorted(np.arange(len(batch.requests) + 1)).tolist()
    for request, (start, stop) in zip(batch.requests, itertools.pairwise(bounds), strict=True):
        if start < stop:
            query = batch.prompts[needs.rollouts[start]].query
            page = Page(
                "candidate" if batch.info.provides else "pool",
                digest(batch.info.digest + query.encode()),
                shared=not query,
            )
            ids, sizes = needs.ids[start:stop], needs.sizes[start:stop]
            build = functools.partial(_build, needs, start)
            yield request, CallSet(batch.info, page, ids, sizes, build, needs.work, needs.keep)


def _build(needs: Needs, start: int, places: Indexes) -> list[Calls]:
    """Rollouts share a table as long as they have the same context and the same columns."""
    calls = start + places
    headings = needs.candidates.headings[0].take(needs.rollouts.take(calls))
    return list(map(needs.build, runs(calls, headings)))


def runs(items: Indexes, labels: NDArray[np.integer]) -> list[Indexes]:
    """Splits the items wherever their label changes."""
    changes = (np.flatnonzero(labels[1:] != labels[:-1]) + 1).tolist()
    return [items[start:stop] for start, stop in itertools.pairwise([0, *changes, len(items)])]
