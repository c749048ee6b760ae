"""Real batchers and workers over the scripted plug-ins, with no server around them."""

import asyncio
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace

import numpy as np

from casi.credit.snapshot import digest
from casi.plugins.calls import CandidateTable, PoolCalls
from casi.plugins.runners import open_runner
from casi.transport.credentials import Credentials
from casi_server.calls.cached import open_calls
from casi_server.calls.jobs import CallSet
from casi_server.requests import GroupErrors, Mode, Request
from casi_server.store.cache import Keys, Page
from casi_server.store.memory import MemoryCache
from casi_server.store.storage import Storage
from tests.client.plugins.runners.harness import until
from tests.server.evaluators.bench import PLUGINS, Bench
from tests.server.store.harness import some_ids

KEYS = ["a", "b", "c", *(f"k{row}" for row in range(3, 500))]


class Tally:
    """Budgets with no limit, which count what they are charged."""

    def __init__(self):
        self.charged = 0

    def reservation(self, run):
        return nullcontext(self)

    async def hold(self, calls):
        return True

    async def charge(self, calls):
        self.charged += calls

    async def refund(self, calls):
        self.charged -= calls


class Asking(Bench):
    """Pool i of a query is candidates i, i + 1 and i + 2, and candidate i is worth i + 1."""

    def __init__(self, folder):
        super().__init__(folder)
        self.tally = Tally()
        self.storage = Storage(MemoryCache(ttl=600, max_bytes=2**26), self.tally, "")

    @asynccontextmanager
    async def open(self, name="Scripted", kind="evaluator", declare=None, repeats=1, batch_size=64):
        settings = self.settings | (declare or {})
        flags = {"repeats": repeats, "concurrency": None, "timeout": 60}
        async with (
            open_runner(
                kind, f"{PLUGINS}:{name}", settings, credentials=Credentials(), **flags
            ) as r,
            open_calls(name, r, self.storage, batch_size=batch_size, repeats=repeats) as self.calls,
        ):
            yield self.calls

    def call_set(self, query, pools=1, *, keep=1, stream=None, run="test"):
        info = self.calls.runner.info
        firsts = np.arange(pools) if isinstance(pools, int) else np.array(pools)

        def build(places):
            if info.provides:
                texts = ["x" * (row + 1) for row in firsts[places]]
                return [CandidateTable(query, {}, packed(firsts[places]), texts=texts)]
            used, rows = np.unique(firsts[places, None] + np.arange(3), return_inverse=True)
            table = CandidateTable(query, {}, packed(used), used + 1.0)
            return [PoolCalls(table, np.full(len(places), 3), rows.ravel(), -1.0 * used, False)]

        ids = some_ids(500, seed=list(query.encode()))
        page = Page("pool", digest(info.digest + query.encode()), shared=False)
        request = Request(*[None] * 14)
        request.run, request.stream, request.mode = run, stream or object(), Mode.ASSIGN
        owners, keys = np.zeros_like(firsts), Keys.on(page, ids[firsts])
        return CallSet(info, "pr_rerun", [request], owners, keys, owners + 3, build, 1, keep)

    def ask(self, query, pools=1, *, info=None, **details):
        """A task, so that it is under way at once. It returns the rows and the calls made."""
        calls = self.call_set(query, pools, **details)

        async def asking():
            try:
                rows = await self.calls.ask(replace(calls, info=info or calls.info))
            except GroupErrors as failed:
                raise failed.errors[calls.requests[0]] from None
            return rows.tolist(), calls.requests[0].calls

        return asyncio.create_task(asking())

    async def totals(self, *arguments, **options):
        rows, calls = await self.ask(*arguments, **options)
        return [row[0] for row in rows], calls

    async def price(self, *arguments):
        return await self.calls.price(self.call_set(*arguments), use_cache=True)

    async def occupy(self):
        """Fills a plug-in's two slots until `open_gate`, so that later calls queue up."""
        before = self.tally.charged
        first = self.ask("wait gate")
        await until(lambda: "wait gate" in self.queries)
        second = self.ask("next")
        await until(lambda: self.tally.charged == before + 2)
        return asyncio.gather(first, second)

    async def open_gate(self):
        for _ in range(20):  # lets what was just asked reach the queue
            await asyncio.sleep(0)
        (self.folder / "gate").touch()

    @property
    def queries_by_batch(self):
        return [[entry[0] for entry in batch["asked"]] for batch in self.batches]


def packed(rows):
    return "".join(f"{KEYS[row]}\0" for row in rows).encode()
