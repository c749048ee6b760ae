"""Keeps a plug-in running in a worker process, where it cannot stall or crash the server."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import grpc
import structlog

from casi.errors import CasiError, UnavailableError
from casi.evaluators.loading import Kind
from casi.v1 import evaluator_pb2 as pb
from casi_server.evaluators.hosts import Failure, from_status, timed_out
from casi_server.evaluators.identities import Identities
from casi_server.evaluators.processes import WorkerProcess

log = structlog.get_logger()


@asynccontextmanager
async def open_supervisor(
    kind: Kind,
    spec: str,
    settings: Mapping[str, Any],
    identities: Identities,
    *,
    concurrency: int | None,
    timeout: float,
) -> AsyncIterator[Supervisor]:
    orders = {"kind": kind, "spec": spec, "settings": settings, "concurrency": concurrency or 1}
    supervisor = Supervisor(orders, identities, timeout)
    try:
        await supervisor.start()
        yield supervisor
    finally:
        await supervisor.close()


class Supervisor:
    """A batch's time-out runs from when the plug-in starts on it, not while it waits its turn."""

    max_batch_bytes = 16 * 2**20

    def __init__(self, orders: Mapping[str, Any], identities: Identities, timeout: float) -> None:
        self.slots: int = orders["concurrency"] + 1  # the next batch is already there
        self._orders = orders
        self._identities = identities
        self._timeout = timeout
        self._restart_seconds = math.inf
        self._restarting = asyncio.Lock()
        self._process = WorkerProcess(orders)
        self._running: set[asyncio.Future[None]] = set()  # in this process; kept if it dies

    async def start(self) -> None:
        begun = time.monotonic()
        await self._identify()
        self._restart_seconds = self._timeout + 60 + 10 * (time.monotonic() - begun)

    async def close(self) -> None:
        await self._process.close()

    async def refresh(self) -> None:
        """A worker keeps the identity that it was loaded with."""

    async def ready(self) -> None:
        async with self._restarting:
            if self._process.alive:
                return
            log.warning("restarting the plug-in", cause=await asyncio.shield(self._process.ended))
            self._process, self._running = WorkerProcess(self._orders), set()
            try:
                await asyncio.wait_for(self._identify(), self._restart_seconds)
            except (CasiError, asyncio.TimeoutError) as error:
                await self._process.close()
                cause = str(error) or "it hangs while loading"
                raise UnavailableError(f"cannot restart the plug-in: {cause}") from None

    async def call(self, method: str, request: bytes) -> tuple[bytes, float]:
        """A batch that was still waiting when the worker died cost nothing, and is sent again."""
        unexplained_deaths = 0
        while True:
            await self.ready()
            process, running = self._process, self._running
            started, reply = process.send(method, request)
            try:
                if outcome := await self._follow(process, running, started, reply):
                    return outcome
            finally:
                reply.cancel()
            unexplained_deaths += not running
            if started.done() or unexplained_deaths > 1:
                crowded = len(running - {started}) > 0
                raise Failure(f"crashed: it {process.ended.result()}", "crash", crowded=crowded)

    async def _follow(
        self,
        process: WorkerProcess,
        running: set[asyncio.Future[None]],
        started: asyncio.Future[None],
        reply: asyncio.Task[bytes],
    ) -> tuple[bytes, float] | None:
        """The reply and its seconds, or None if the worker died first."""
        # The batches ahead end or time out first. If none is running, the worker is stuck.
        turn_seconds = 2 * self._timeout + 1
        await asyncio.wait(
            [started, reply], timeout=turn_seconds, return_when=asyncio.FIRST_COMPLETED
        )
        begun = time.monotonic()
        if started.done():
            running.add(started)
            await asyncio.wait([reply], timeout=self._timeout)
        if not reply.done():
            process.kill()
            await asyncio.shield(process.ended)
            raise timed_out(self._timeout)
        error = None if reply.cancelled() else reply.exception()
        if isinstance(error, grpc.aio.AioRpcError):
            error = from_status(error)
        if reply.cancelled() or (error and not isinstance(error, Failure)):
            await asyncio.wait([process.ended], timeout=1)  # to learn how it died by itself
            process.kill()
            await asyncio.shield(process.ended)
            return None
        running.discard(started)
        if error:
            raise error
        return reply.result(), time.monotonic() - begun

    async def _identify(self) -> None:
        await self._process.loaded()
        try:
            reply = await self._process.send("Identify", b"")[1]
        except grpc.aio.AioRpcError as error:
            raise from_status(error) from None
        self._identities.adopt(pb.IdentifyResponse.FromString(reply).declaration)
