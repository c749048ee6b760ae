"""One life of a plug-in's worker process."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import grpc
import structlog

from casi.errors import CasiError
from casi.v1 import evaluator_pb2 as pb
from casi_server import metrics
from casi_server.evaluators import worker
from casi_server.evaluators.hosts import CHANNEL_OPTIONS, SERVICE, Failure, from_status, timed_out
from casi_server.evaluators.identities import Identities

_EXIT_SECONDS = 2.0
_MAX_LINE_BYTES = 8192

# A process apart, because a plug-in that holds the GIL would stop any thread of the worker's own.
# Its input closes when the server says so, or dies in any way.
_REAPER = """
import os, shutil, signal, sys
sys.stdin.read()
shutil.rmtree(sys.argv[2], ignore_errors=True)
os.killpg(int(sys.argv[1]), signal.SIGKILL)
"""

log = structlog.get_logger()


class NeverStarted(Failure):
    """The worker died before the plug-in was given the batch."""


class WorkerProcess:
    """A batch's time-out runs from when the plug-in starts on it, not while it waits its turn.

    `ended` is done once the process has gone, with all that it started, and says how it went.
    """

    def __init__(self, orders: Mapping[str, Any], identities: Identities, timeout: float) -> None:
        folder = tempfile.mkdtemp(prefix="casi-")
        address = f"unix:{folder}/socket"
        reports, report_end = os.pipe()
        self._process = _spawn(
            ["-u", "-m", worker.__name__], stdout=subprocess.PIPE, pass_fds=[report_end]
        )
        self._reaper = _spawn(
            ["-I", "-S", "-c", _REAPER, str(self._process.pid), folder], stdout=subprocess.DEVNULL
        )
        os.close(report_end)
        self._orders = json.dumps({**orders, "address": address, "reports": report_end}).encode()
        self._channel = grpc.aio.insecure_channel(address, list(CHANNEL_OPTIONS.items()))
        self._identities = identities
        self._timeout = timeout
        # A batch's own time, that of the one before it, and that of one which holds up its reply.
        self._deadline = 3 * timeout + 5
        self._numbers = itertools.count()
        self._waiting: set[int] = set()
        self._running: dict[int, tuple[float, asyncio.TimerHandle]] = {}
        self._overdue: int | None = None
        self._load_error: asyncio.Future[str | None] = asyncio.Future()
        self.ended: asyncio.Future[str] = asyncio.Future()
        self._watching = asyncio.create_task(self._watch(reports))

    @property
    def alive(self) -> bool:
        return self._process.returncode is None and self._overdue is None

    async def loaded(self) -> None:
        """Returns once the plug-in can take batches, with its identity adopted."""
        news: list[asyncio.Future[Any]] = [self._load_error, self.ended]
        await asyncio.wait(news, return_when=asyncio.FIRST_COMPLETED)
        if self._load_error.done() and (error := self._load_error.result()):
            raise CasiError(error)
        if self.alive:
            with contextlib.suppress(NeverStarted):
                reply = await self.call("Identify", b"")
                self._identities.adopt(pb.IdentifyResponse.FromString(reply).declaration)
                return
        raise CasiError(f"the plug-in {await asyncio.shield(self.ended)} while it was loading")

    async def call(self, method: str, request: bytes) -> bytes:
        number = next(self._numbers)
        self._waiting.add(number)
        send: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        send = self._channel.unary_unary(f"{SERVICE}/{method}")
        try:
            metadata = ((worker.BATCH_HEADER, str(number)),)
            return await send(request, timeout=self._deadline, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            fault = from_status(error)
            if isinstance(fault, Failure) and error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                raise fault from None
        await self._end()
        raise self._blame(number)

    async def close(self) -> None:
        self._process.terminate()
        await self._end()
        await self._watching

    async def _end(self) -> None:
        """Gives the process a moment to flush its files and go by itself."""
        await asyncio.wait([self.ended], timeout=_EXIT_SECONDS)
        self._process.kill()
        await asyncio.shield(self.ended)

    def _blame(self, number: int) -> Failure:
        crowded = bool(self._running.keys() - {number})
        if number == self._overdue:
            return timed_out(self._timeout, crowded=crowded)
        kind = NeverStarted if number in self._waiting else Failure
        return kind(f"crashed: it {self.ended.result()}", "crash", crowded=crowded)

    def _mark(self, number: int) -> None:
        """The plug-in has started on a batch, or has ended it."""
        if number in self._running:
            begun, alarm = self._running.pop(number)
            alarm.cancel()
            seconds = time.monotonic() - begun
            metrics.evaluator_batch_seconds.labels(self._identities.current.name).observe(seconds)
        else:
            self._waiting.discard(number)
            alarm = asyncio.get_running_loop().call_later(self._timeout, self._expire, number)
            self._running[number] = time.monotonic(), alarm

    def _expire(self, number: int) -> None:
        if self.alive:
            self._overdue = number
            self._process.kill()

    async def _watch(self, reports: int) -> None:
        loop = asyncio.get_running_loop()
        threads = ThreadPoolExecutor(2)
        reading = asyncio.create_task(self._read_reports(reports))
        assert self._process.stdout is not None
        relaying = loop.run_in_executor(threads, _relay, self._process.stdout)
        status = await loop.run_in_executor(threads, self._outlive)
        threads.shutdown(wait=False)
        await asyncio.wait([reading, relaying], timeout=_EXIT_SECONDS)
        reading.cancel()
        if status < 0:
            self.ended.set_result(f"was ended by signal {-status} ({signal.strsignal(-status)})")
        else:
            self.ended.set_result(f"exited with status {status}")
        await self._channel.close(self._deadline)  # open calls fail by themselves

    def _outlive(self) -> int:
        """Hands over the orders, waits for the end, and has the reaper clear up."""
        assert self._process.stdin is not None
        try:
            with self._process.stdin as orders:
                orders.write(self._orders)
        except BrokenPipeError:
            pass  # its exit status says why
        status = self._process.wait()
        self._reaper.communicate()
        return status

    async def _read_reports(self, descriptor: int) -> None:
        lines = asyncio.StreamReader()
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(lines), os.fdopen(descriptor, "rb", 0)
        )
        try:
            async for line in lines:
                if self._load_error.done():
                    self._mark(int(line))
                else:
                    self._load_error.set_result(json.loads(line))
        finally:
            pipe.close()


def _spawn(arguments: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """In a session of its own, so that a terminal's Ctrl-C leaves the server time to drain."""
    return subprocess.Popen(
        [sys.executable, *arguments],
        stdin=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        **options,
    )


def _relay(output: IO[bytes]) -> None:
    with output:
        while line := output.readline(_MAX_LINE_BYTES):
            log.info("plug-in output", line=line.decode(errors="replace").rstrip())
