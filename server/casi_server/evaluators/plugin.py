"""How a user's evaluator or scorer gets answers: from the cache, from whoever is asking, or anew.

Each distinct call is paid for once, whichever streams and replicas need it.
"""

from __future__ import annotations

import asyncio
import functools
import random
import time
import weakref
from abc import abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import replace

import numpy as np

from casi.credit.plans import BlockPlan
from casi.credit.subsets import Floats, Indexes
from casi.errors import CasiError
from casi.plugins.runners.base import EvaluatorInfo, Runner
from casi_server import metrics
from casi_server.batches import Batch, GroupErrors
from casi_server.evaluators.base import ServedEvaluator
from casi_server.evaluators.batcher import Batcher
from casi_server.evaluators.calls import CallSet, Repeats
from casi_server.evaluators.fair_queue import Lookahead
from casi_server.evaluators.single_flight import SingleFlight
from casi_server.offload import Offload, detached, in_background
from casi_server.requests import Mode
from casi_server.store.cache import Rows, widened
from casi_server.store.storage import Storage

_POLL_SECONDS = 0.002, 0.25  # within these, a quarter of the time waited so far
_GATHERING_SECONDS = 0.05  # answers that come this close together are stored with one command
_GROUPS_AHEAD = _BATCHES_PER_GROUP = 4


class PlugInEvaluator(ServedEvaluator):
    def __init__(
        self,
        name: str,
        runner: Runner,
        storage: Storage,
        offload: Offload,
        *,
        batch_size: int,
        repeats: int,
    ) -> None:
        self.name = name
        self._runner = runner
        self._storage = storage
        self._offload = offload
        self._repeats = repeats
        self._batcher = Batcher(name, runner, batch_size)
        self._flights = SingleFlight()
        self._lookaheads = weakref.WeakValueDictionary[object, Lookahead]()
        self._filling = set[asyncio.Task[Batch]]()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """At the end, calls that were paid for get a moment to reach the cache."""
        async with in_background(self._batcher.send_forever()):
            yield
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(asyncio.gather(*self._filling, return_exceptions=True), 1)

    @property
    def info(self) -> EvaluatorInfo:
        return self._runner.info

    @property
    def is_quick(self) -> bool:
        return self._batcher.is_quick and self.info.cacheable

    async def identify(self) -> EvaluatorInfo:
        return await self._runner.identify()

    async def price(self, batch: Batch, plans: list[BlockPlan]) -> int:
        keys = (await self._calls(batch, plans)).keys
        if batch.mode is Mode.PLAN:
            keys = keys[(await self._storage.cache_for(batch.info).get(keys)).missing]
        return self._repeats * len(keys)

    @abstractmethod
    async def _calls(self, batch: Batch, plans: list[BlockPlan]) -> CallSet: ...

    async def _ask(self, calls: CallSet) -> tuple[Batch, Floats]:
        """The batch with the calls made added, and a row of `Answers.numbers` for each call."""
        batch, rows = calls.batch, Rows(len(calls.keys), calls.keep)
        await self._read(calls, rows, rows.missing)
        misses = len(rows.missing)
        metrics.count_lookups(calls.keys.pages[0].tier, len(calls.keys), misses=misses)
        if misses:
            async with self._lookahead(batch, misses):
                # It outlives a cancelled group, to store what was paid for and refund the rest.
                unwanted = asyncio.Future[None]()
                self._filling.add(filling := detached(self._fill(calls, rows, unwanted)))
                filling.add_done_callback(self._filling.discard)
                try:
                    batch = await asyncio.shield(filling)
                finally:
                    unwanted.cancel()
        return batch, widened(rows.numbers, 2)

    def _lookahead(self, batch: Batch, calls: int) -> AbstractAsyncContextManager[None]:
        """A stream pays for only enough to keep the evaluator fed, however long its backlog is."""
        share = self._batcher.batch_size * max(_BATCHES_PER_GROUP, self._runner.slots)
        stream = batch.requests[0].stream
        ahead = self._lookaheads.setdefault(stream, Lookahead(_GROUPS_AHEAD * share))
        return ahead.admitting(min(calls, share))

    async def _read(self, calls: CallSet, rows: Rows, places: Indexes) -> None:
        rows.merge(places, await self._storage.cache_for(calls.batch.info).get(calls.keys[places]))

    async def _fill(self, calls: CallSet, rows: Rows, unwanted: asyncio.Future[None]) -> Batch:
        """Evaluates what nobody else is evaluating, and waits for the rest."""
        batch, keys, begun = calls.batch, calls.keys, time.monotonic()
        while len(missing := rows.missing) and not unwanted.done():
            free = missing[self._flights.free(keys.ids[missing])]
            with self._flights.holding(keys.ids[free]):
                async with self._storage.cache_for(batch.info).claiming(keys[free]) as is_ours:
                    await self._read(calls, rows, ours := free[is_ours])
                    if len(ours := ours[~rows.found[ours]]):
                        batch = await self._evaluate(batch, calls, rows, ours, unwanted)
            if len(missing := rows.missing):
                if self._flights.free(keys.ids[missing]).all():  # another replica has them
                    pause = np.clip((time.monotonic() - begun) / 4, *_POLL_SECONDS)
                    await asyncio.sleep(pause * random.uniform(0.5, 1.5))
                await self._flights.wait(keys.ids[missing])
                await self._read(calls, rows, missing)
        return batch

    async def _evaluate(
        self,
        batch: Batch,
        calls: CallSet,
        rows: Rows,
        ours: Indexes,
        unwanted: asyncio.Future[None],
    ) -> Batch:
        """Pays for some calls, makes them, and stores their answers."""
        batch.check_may_call(len(rows.missing) * self._repeats)
        budgets, cache = self._storage.budgets, self._storage.cache_for(batch.info)
        places, made = ours.repeat(self._repeats), batch.calls.copy()
        repeats = Repeats(self._repeats, of_scorer=bool(batch.info.provides))
        errors: dict[int, Exception] = {}
        try:
            async with budgets.paying(batch.run, len(places)) as bill:
                pay_again = functools.partial(budgets.pay, bill)
                left, stored_at = len(places), time.monotonic()
                inbox = self._batcher.submit(calls, places, pay_again, unwanted)
                while left:
                    news = await inbox.get()
                    left -= len(news.places)
                    bill.made += news.made
                    made[news.group] += news.made
                    if news.error:
                        errors.setdefault(news.group, news.error)
                    if news.numbers is not None:
                        repeats.add(news.places, news.numbers)
                    if repeats and (not left or time.monotonic() > stored_at + _GATHERING_SECONDS):
                        done, numbers = repeats.take()
                        rows.fill(done, await cache.put(calls.keys[done], numbers))
                        stored_at = time.monotonic()
        except CasiError as refusal:
            raise GroupErrors.of_all(refusal, made) from None
        if errors:
            raise GroupErrors(errors, made)
        return replace(batch, calls=made)
