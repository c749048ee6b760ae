"""Keeps a plug-in running in a worker process, where it cannot stall or crash the server."""

from __future__ import annotations

import asyncio
import json
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import structlog

from casi.errors import CasiError, UnavailableError
from casi.plugins.calls import Answers, Calls, turned_away
from casi.plugins.host import Frame
from casi.plugins.protocols import TryLater
from casi.plugins.redaction import redact, secrets_in
from casi.plugins.runners.base import BatchFailure, EvaluatorInfo, RunnerSettings
from casi.plugins.runners.link import Link, LinkRunner, NeverStarted

_EXIT_SECONDS = 2.0
_MAX_LINE_BYTES = 2**20
_MAX_LOGGED_LENGTH = 8192

# A process apart, because a plug-in that holds the GIL would stop any thread of the worker's own.
# Its input closes when the server says so, or dies in any way.
_REAPER = "import os, sys; sys.stdin.read(); os.killpg(int(sys.argv[1]), 9)"

log = structlog.get_logger()


class WorkerRunner(LinkRunner):
    _process: _Process

    def __init__(self, spec: str, settings: Mapping[str, Any], own: RunnerSettings) -> None:
        super().__init__(own)
        self._settings = settings
        self._orders = json.dumps([spec, settings, own.kind, own.concurrency]).encode()
        self._restarting: asyncio.Task[str | None] | None = None

    async def start(self) -> None:
        begun = time.monotonic()
        await self._load()
        self._restart_seconds = self.timeout + 60 + 10 * (time.monotonic() - begun)

    async def aclose(self) -> None:
        if self._restarting:
            self._restarting.cancel()
        await self._process.close()

    async def identify(self) -> EvaluatorInfo:
        if self._must_ask:
            await self._reach()
        return await super().identify()

    async def _reach(self) -> None:
        if self._restarting is None or self._restarting.done():
            if self._process.alive:
                return
            self._restarting = asyncio.create_task(self._restart())
        if cause := await asyncio.shield(self._restarting):
            raise UnavailableError(f"cannot restart the plug-in: {cause}")

    async def _send(self, batch: Sequence[Calls], timeout: float) -> Answers:
        """A batch that was still waiting when the worker died has cost nothing."""
        link = self._link
        try:
            return await super()._send(batch, timeout)
        except NeverStarted:
            if not link.has_run:  # it may never live long enough to take one
                raise
            return turned_away(sum(map(len, batch)), TryLater())

    async def _restart(self) -> str | None:
        """Returns why it could not."""
        log.warning("restarting the plug-in", cause=await asyncio.shield(self._process.ended))
        try:
            await asyncio.wait_for(self._load(), self._restart_seconds)
        except (CasiError, asyncio.TimeoutError) as error:
            await self._process.close()
            return str(error) or "it hangs while loading"
        return None

    async def _load(self) -> None:
        # Until the plug-in has said which of its settings are secret, any of them may be.
        self._process = process = _Process(list(secrets_in(self._settings, secret=True)))
        try:
            process.secrets = json.loads(await process.link.request(Frame.LOAD, self._orders))
            self._link = process.link
            await self._read_declaration()
        except NeverStarted:
            ending = await asyncio.shield(process.ended)
            raise CasiError(f"the plug-in {ending} while it was loading") from None
        except BatchFailure as refusal:
            raise CasiError(str(refusal).removeprefix("failed: ")) from None


class _Process:
    """One life of a worker. `ended` says how it went, once all that it started has gone too."""

    def __init__(self, secrets: list[str]) -> None:
        self.secrets = secrets
        """Hidden in what it prints."""
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = _spawn(
                ["-u", "-m", "casi.plugins.host", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
            )
        self._reaper = _spawn(
            ["-I", "-S", "-c", _REAPER, str(self._process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
        )
        self._killed = False
        self.link = Link(ours, self._kill)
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
        relaying = loop.run_in_executor(threads, self._relay)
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
        """Waits for the end, and has the reaper clear up."""
        status = self._process.wait()
        self._reaper.communicate()
        return status

    def _relay(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            while line := output.readline(_MAX_LINE_BYTES):
                text = redact(line.decode(errors="replace").rstrip(), self.secrets)
                log.info("plug-in output", line=text[:_MAX_LOGGED_LENGTH])


def _spawn(arguments: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """In a session of its own, so that a terminal's Ctrl-C leaves the server time to drain."""
    return subprocess.Popen(
        [sys.executable, *arguments], stderr=subprocess.STDOUT, start_new_session=True, **options
    )
