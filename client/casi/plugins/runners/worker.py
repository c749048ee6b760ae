"""Keeps a plug-in running in a worker process, where it cannot stall or crash the server."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import structlog

from casi.errors import CasiError, UnavailableError
from casi.plugins.calls import Answers, Calls
from casi.plugins.redaction import redact, secrets_in
from casi.plugins.runners.base import BatchFailure, EvaluatorInfo
from casi.plugins.runners.identity import Identity
from casi.plugins.runners.link import Link, NeverStarted
from casi.plugins.runners.live import LinkRunner

_EXIT_SECONDS = 2.0
_MAX_LINE_BYTES = 8192

# A process apart, because a plug-in that holds the GIL would stop any thread of the worker's own.
# Its input closes when the server says so, or dies in any way.
_REAPER = "import os, sys; sys.stdin.read(); os.killpg(int(sys.argv[1]), 9)"

log = structlog.get_logger()


@contextlib.asynccontextmanager
async def open_worker(
    orders: Mapping[str, Any], identity: Identity, timeout: float
) -> AsyncIterator[WorkerRunner]:
    runner = WorkerRunner(orders, identity, timeout)
    try:
        await runner.start()
        yield runner
    finally:
        await runner.close()


class WorkerRunner(LinkRunner):
    def __init__(self, orders: Mapping[str, Any], identity: Identity, timeout: float) -> None:
        self._orders = orders
        self._restart_seconds = math.inf
        self._restarting: asyncio.Task[str | None] | None = None
        self._process = _Process(orders, timeout)
        super().__init__(self._process.link, identity, orders["concurrency"], timeout)

    async def start(self) -> None:
        begun = time.monotonic()
        await self._loaded()
        self._restart_seconds = self._timeout + 60 + 10 * (time.monotonic() - begun)

    async def close(self) -> None:
        if self._restarting:
            self._restarting.cancel()
        await self._process.close()

    async def identify(self) -> EvaluatorInfo:
        if self._identity.must_ask:
            await self.ready()
        return await super().identify()

    async def ready(self) -> None:
        if self._restarting is None or self._restarting.done():
            if self._process.alive:
                return
            self._restarting = asyncio.create_task(self._restart())
        if cause := await asyncio.shield(self._restarting):
            raise UnavailableError(f"cannot restart the plug-in: {cause}")

    async def run(self, batch: Sequence[Calls], info: EvaluatorInfo) -> Answers:
        """A batch that was still waiting when the worker died cost nothing, and is sent again."""
        suspected = False
        while True:
            await self.ready()
            try:
                return await super().run(batch, info)
            except NeverStarted as death:
                if suspected and not death.crowded:
                    raise
                suspected = suspected or not death.crowded

    async def _restart(self) -> str | None:
        """Returns why it could not."""
        log.warning("restarting the plug-in", cause=await asyncio.shield(self._process.ended))
        self._process = _Process(self._orders, self._timeout)
        self._link = self._process.link
        try:
            await asyncio.wait_for(self._loaded(), self._restart_seconds)
        except (CasiError, asyncio.TimeoutError) as error:
            await self._process.close()
            return str(error) or "it hangs while loading"
        return None

    async def _loaded(self) -> None:
        try:
            await self.ask_identity()
        except NeverStarted:
            ending = await asyncio.shield(self._process.ended)
            raise CasiError(f"the plug-in {ending} while it was loading") from None
        except BatchFailure as refusal:
            raise CasiError(str(refusal).removeprefix("failed: ")) from None


class _Process:
    """One life of a worker. `ended` says how it went, once all that it started has gone too."""

    def __init__(self, orders: Mapping[str, Any], timeout: float) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = ["-u", "-m", "casi.plugins.worker"]
            self._process = _spawn(arguments, stdout=subprocess.PIPE, pass_fds=[theirs.fileno()])
            self._orders = json.dumps({**orders, "descriptor": theirs.fileno()}).encode()
        self._reaper = _spawn(
            ["-I", "-S", "-c", _REAPER, str(self._process.pid)], stdout=subprocess.DEVNULL
        )
        self._secrets = list(secrets_in(orders["settings"]))
        self._killed = False
        self.link = Link(ours, timeout, self._kill)
        self.ended = asyncio.create_task(self._watch())

    @property
    def alive(self) -> bool:
        return self._process.returncode is None and not self._killed

    async def close(self) -> None:
        """Gives the process a moment to flush its files and go by itself."""
        self.link.hang_up()
        await asyncio.wait([self.ended], timeout=_EXIT_SECONDS)
        self._kill()
        await asyncio.shield(self.ended)

    def _kill(self) -> None:
        self._killed = True
        self._process.kill()

    async def _watch(self) -> str:
        loop = asyncio.get_running_loop()
        threads = ThreadPoolExecutor(2)
        assert self._process.stdout is not None
        relaying = loop.run_in_executor(threads, _relay, self._process.stdout, self._secrets)
        status = await loop.run_in_executor(threads, self._outlive)
        threads.shutdown(wait=False)
        await asyncio.wait([self.link.reading, relaying], timeout=_EXIT_SECONDS)
        if status < 0:
            ending = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        else:
            ending = f"exited with status {status}"
        self.link.close(ending)
        return ending

    def _outlive(self) -> int:
        """Hands over the orders, waits for the end, and has the reaper clear up."""
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError), self._process.stdin as orders:
            orders.write(self._orders)
        status = self._process.wait()
        self._reaper.communicate()
        return status


def _spawn(arguments: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """In a session of its own, so that a terminal's Ctrl-C leaves the server time to drain."""
    return subprocess.Popen(
        [sys.executable, *arguments],
        stdin=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        **options,
    )


def _relay(output: IO[bytes], secrets: list[str]) -> None:
    with output:
        while line := output.readline(_MAX_LINE_BYTES):
            log.info("plug-in output", line=redact(line.decode(errors="replace").rstrip(), secrets))
