"""One life of a plug-in's worker process."""

from __future__ import annotations

import asyncio
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import grpc
import structlog

from casi.errors import CasiError
from casi_server.evaluators import worker
from casi_server.evaluators.hosts import CHANNEL_OPTIONS, SERVICE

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


class WorkerProcess:
    """`ended` is done once it has gone, with all that it started, and says how it went."""

    def __init__(self, orders: Mapping[str, Any]) -> None:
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
        self._numbers = itertools.count()
        self._starts: dict[int, asyncio.Future[None]] = {}
        self._load_error: asyncio.Future[str | None] = asyncio.Future()
        self.ended = asyncio.create_task(self._watch(reports))

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    async def loaded(self) -> None:
        await asyncio.wait([self._load_error, self.ended], return_when=asyncio.FIRST_COMPLETED)
        if not self._load_error.done():
            raise CasiError(f"the plug-in {self.ended.result()} while it was loading")
        if error := self._load_error.result():
            raise CasiError(error)

    def send(self, method: str, request: bytes) -> tuple[asyncio.Future[None], asyncio.Task[bytes]]:
        """When the plug-in starts on the batch, and its reply."""
        number = next(self._numbers)
        started = self._starts[number] = asyncio.Future()
        return started, asyncio.create_task(self._call(method, request, number))

    def kill(self) -> None:
        self._process.kill()

    async def close(self) -> None:
        """Gives the plug-in a moment to flush its files."""
        self._process.terminate()
        await asyncio.wait([self.ended], timeout=_EXIT_SECONDS)
        self.kill()
        await self.ended

    async def _call(self, method: str, request: bytes, number: int) -> bytes:
        send: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        send = self._channel.unary_unary(f"{SERVICE}/{method}")
        reply = await send(request, metadata=((worker.BATCH_HEADER, str(number)),))
        self._starts.pop(number, None)
        return reply

    async def _watch(self, reports: int) -> str:
        loop = asyncio.get_running_loop()
        threads = ThreadPoolExecutor(2)
        reading = asyncio.create_task(self._read_reports(reports))
        assert self._process.stdout is not None
        relaying = loop.run_in_executor(threads, _relay, self._process.stdout)
        status = await loop.run_in_executor(threads, self._outlive)
        threads.shutdown(wait=False)
        await asyncio.wait([reading, relaying], timeout=_EXIT_SECONDS)
        reading.cancel()
        await self._channel.close()
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"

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
                if not self._load_error.done():
                    self._load_error.set_result(json.loads(line))
                elif started := self._starts.pop(int(line), None):
                    started.set_result(None)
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
