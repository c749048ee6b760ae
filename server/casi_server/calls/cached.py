"""Gets groups' answers: from the cache, from whoever is asking already, or by asking."""

from __future__ import annotations

import asyncio
import random
import time
import weakref
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import numpy as np

from casi.credit.subsets import Floats, Indexes
from casi.errors import BudgetError
from casi.plugins.runners.base import Runner
from casi_server import metrics
from casi_server.allowance import Allowance
from casi_server.calls.batcher import Batcher
from casi_server.calls.jobs import CallSet, Job
from casi_server.calls.repeats import Samples
from casi_server.calls.single_flight import SingleFlight
from casi_server.offload import detached
from casi_server.requests import GroupErrors
from casi_server.store.cache import Cache
from casi_server.store.storage import Storage

_POLL_SECONDS = 0.002, 0.25  # within these, a quarter of the time waited so far
_JOBS_AHEAD = _BATCHES_A_JOB = 4


@asynccontextmanager
async def open_calls(
    name: str, runner: Runner, storage: Storage, *, batch_size: int, repeats: int
) -> AsyncIterator[CachedCalls]:
    batcher = Batcher(name, runner, batch_size)
    batching = asyncio.create_task(batcher.run())
    calls = CachedCalls(runner, batcher, storage, repeats)
    try:
        yield calls
    finally:
        await calls.drain()
        batching.cancel()


class CachedCalls:
    """Each distinct call is paid for once, whichever streams and replicas need it."""

    def __init__(self, runner: Runner, batcher: Batcher, storage: Storage, repeats: int) -> None:
        self.runner = runner
        self.batcher = batcher
        self._storage = storage
        self._repeats = repeats
        self._flights = SingleFlight()
        self._lookaheads = weakref.WeakValueDictionary[object, Allowance]()
        self._rounds: set[asyncio.Task[None]] = set()

    async def price(self, calls: CallSet, *, use_cache: bool) -> int:
        """The calls that `ask` would make now. Spends none."""
        if not use_cache:
            return len(calls.keys) * self._repeats
        cached = await self._storage.cache_for(calls.info).get(calls.keys)
        return len(cached.missing) * self._repeats

    async def ask(self, calls: CallSet) -> Floats:
        """A row of `Answers.numbers` for each call. Raises `GroupErrors` if any call fails."""
        job = Job(calls)
        async with self._lookahead(job):
            begun = time.monotonic()
            while len(missing := job.rows.missing):
                await self._shielded_round(job, missing)
                if len(missing := job.rows.missing):
                    await self._wait_for_others(job, missing, time.monotonic() - begun)
        tier = "candidate" if calls.info.provides else "pool"
        metrics.count_lookups(tier, len(calls.keys), misses=job.claimed)
        return job.rows.numbers

    async def drain(self) -> None:
        """Gives calls that were paid for a moment to reach the cache."""
        if self._rounds:
            await asyncio.wait(self._rounds, timeout=1)
        for task in self._rounds:
            task.cancel()

    def _lookahead(self, job: Job) -> AbstractAsyncContextManager[None]:
        """A stream claims only enough to keep the evaluator fed, however long its backlog is."""
        share = self.batcher.batch_size * max(_BATCHES_A_JOB, self.runner.slots)
        ahead = self._lookaheads.setdefault(job.stream, Allowance(_JOBS_AHEAD * share))
        return ahead.holding(min(len(job.calls.keys), share))

    async def _shielded_round(self, job: Job, missing: Indexes) -> None:
        """A round outlives a cancelled group, to store what was paid for and free the rest."""
        task = detached(self._round(job, missing))
        self._rounds.add(task)
        task.add_done_callback(self._rounds.discard)
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            job.cancel()
            raise

    async def _wait_for_others(self, job: Job, missing: Indexes, waited: float) -> None:
        keys = job.calls.keys[missing]
        if self._flights.free(keys.ids).all():  # another replica has them, or the budget is held
            await asyncio.sleep(np.clip(waited / 4, *_POLL_SECONDS) * random.uniform(0.5, 1.5))
        else:
            await self._flights.wait(keys.ids)
            # All that waited read at once. In their rounds they would take turns.
            job.rows.merge(missing, await self._storage.cache_for(job.calls.info).get(keys))

    async def _round(self, job: Job, missing: Indexes) -> None:
        """Takes what is cached, and evaluates what nobody else is evaluating."""
        keys, rows, cache = job.calls.keys, job.rows, self._storage.cache_for(job.calls.info)
        free = missing[self._flights.free(keys.ids[missing])]
        with self._flights.holding(keys.ids[free]) as let_go:
            cached, claimed = await cache.claim(keys[free])
            rows.merge(free, cached)
            let_go(keys.ids[free[~claimed]])
            if len(mine := free[claimed]):
                try:
                    await self._evaluate(job, mine, cache)
                finally:
                    await cache.release(keys[mine[~rows.found[mine]]])

    async def _evaluate(self, job: Job, mine: Indexes, cache: Cache) -> None:
        """The budget must cover others' calls too, since this job takes over if they are dropped.

        A job that cannot hold that much stands aside until the way is clear.
        """
        calls, missing = job.calls, len(job.rows.missing)
        calls.requests[0].mode.check_may_call(missing * self._repeats)
        async with self._storage.budgets.reservation(calls.requests[0].run) as job.reservation:
            begun = time.monotonic()
            try:
                if not await job.reservation.hold(missing * self._repeats):
                    return
            except BudgetError as refusal:
                if len(mine) == missing or len(mine) * self._repeats > refusal.calls_left:
                    raise
                return
            job.charge_seconds = time.monotonic() - begun
            job.claimed += len(mine)
            job.queue(mine.repeat(self._repeats))
            self.batcher.submit(job)
            samples = Samples(self._repeats, of_scorer=bool(calls.info.provides))
            while answers := await job.next_answers():
                places, numbers = samples.add(answers)
                job.rows.fill(places, await cache.put(calls.keys[places], numbers))
            await job.refund_unmade()
        if job.errors:
            raise GroupErrors(job.errors)
