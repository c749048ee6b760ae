"""Keeps a plug-in running in a worker process, where it cannot stall or crash the server."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import structlog

from casi.errors import CasiError, UnavailableError
from casi.evaluators.loading import Kind
from casi_server.evaluators.identities import Identities
from casi_server.evaluators.processes import NeverStarted, WorkerProcess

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
    max_batch_bytes = 16 * 2**20

    def __init__(self, orders: Mapping[str, Any], identities: Identities, timeout: float) -> None:
        self.slots: int = orders["concurrency"] + 1  # the next batch is already there
        self._orders = orders
        self._identities = identities
        self._timeout = timeout
        self._restart_seconds = math.inf
        self._restarting = asyncio.Lock()
        self._process = WorkerProcess(orders, identities, timeout)

    async def start(self) -> None:
        begun = time.monotonic()
        await self._process.loaded()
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
            self._process = WorkerProcess(self._orders, self._identities, self._timeout)
            try:
                await asyncio.wait_for(self._process.loaded(), self._restart_seconds)
            except (CasiError, asyncio.TimeoutError) as error:
                await self._process.close()
                cause = str(error) or "it hangs while loading"
                raise UnavailableError(f"cannot restart the plug-in: {cause}") from None

    async def call(self, method: str, request: bytes) -> bytes:
        """A batch that was still waiting when the worker died cost nothing, and is sent again."""
        suspected = False
        while True:
            await self.ready()
            try:
                return await self._process.call(method, request)
            except NeverStarted as death:
                if suspected and not death.crowded:
                    raise
                suspected = suspected or not death.crowded
