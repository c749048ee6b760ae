"""The server's end of the socket to a `casi.plugins.host.Host`."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import socket
import time
from collections.abc import Callable

from casi.plugins.host import HEADER, Frame
from casi.plugins.runners.base import BatchFailure, timed_out


class NeverStarted(BatchFailure):
    """The host ended before the plug-in was given the batch."""


class Link:
    """A batch's time-out runs from when the plug-in starts on it, not while it waits its turn.

    `on_overdue` is called when one has run out, and that batch fails.
    """

    def __init__(
        self,
        end: socket.socket,
        timeout: float | None,
        on_overdue: Callable[[], None] = lambda: None,
    ) -> None:
        self._end = end
        self._timeout = timeout
        self._on_overdue = on_overdue
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[tuple[bytes, float]]] = {}
        self._started: dict[int, float] = {}
        self._alarms: dict[int, asyncio.TimerHandle] = {}
        self._ending: str | None = None
        self._streams = asyncio.create_task(asyncio.open_connection(sock=end, limit=2**22))
        self.reading = asyncio.create_task(self._read())
        """Done when the other end has closed."""

    @property
    def overdue(self) -> int:
        """How many batches have timed out and are still being worked on."""
        return len(self._started) - len(self._alarms)

    async def request(self, kind: Frame, body: bytes) -> tuple[bytes, float]:
        """The reply, and the seconds that the plug-in spent on it. Raises a `BatchFailure`."""
        if self._ending is not None:
            raise NeverStarted(f"crashed: it {self._ending}", "crash")
        number = next(self._numbers)
        reply = self._replies[number] = asyncio.Future()
        try:
            _, writer = await asyncio.shield(self._streams)
            if not writer.is_closing():
                writer.write(HEADER.pack(kind, number, len(body)) + body)
            return await reply
        finally:
            del self._replies[number]

    def hang_up(self) -> None:
        """Tells the host to finish. What it still sends is read."""
        with contextlib.suppress(OSError):
            self._end.shutdown(socket.SHUT_WR)

    def close(self, ending: str) -> None:
        """Fails what is unanswered. `ending` says what became of the host, after "it"."""
        self._ending = ending
        self.reading.cancel()
        for number in self._replies:
            kind = BatchFailure if number in self._started else NeverStarted
            self._fail(
                number, kind(f"crashed: it {ending}", "crash", crowded=self._crowded(number))
            )
        for alarm in self._alarms.values():
            alarm.cancel()

    async def _read(self) -> None:
        reader, writer = await asyncio.shield(self._streams)
        with contextlib.closing(writer), contextlib.suppress(EOFError, OSError):
            while True:
                kind, number, size = HEADER.unpack(await reader.readexactly(HEADER.size))
                self._on_frame(kind, number, await reader.readexactly(size))

    def _on_frame(self, kind: int, number: int, body: bytes) -> None:
        now = time.monotonic()
        if kind == Frame.STARTED:
            self._started[number] = now
            if timeout := self._timeout:
                loop = asyncio.get_running_loop()
                self._alarms[number] = loop.call_later(timeout, self._expire, number, timeout)
            return
        seconds = now - self._started.pop(number, now)
        if alarm := self._alarms.pop(number, None):
            alarm.cancel()
        if kind == Frame.FAILED:
            self._fail(number, BatchFailure(f"failed: {body.decode()}", "error"))
        elif (reply := self._replies.get(number)) and not reply.done():
            reply.set_result((body, seconds))

    def _expire(self, number: int, timeout: float) -> None:
        del self._alarms[number]
        self._fail(number, timed_out(timeout, crowded=self._crowded(number)))
        self._on_overdue()

    def _fail(self, number: int, failure: BatchFailure) -> None:
        if (reply := self._replies.get(number)) and not reply.done():
            reply.set_exception(failure)

    def _crowded(self, number: int) -> bool:
        return bool(self._started.keys() - {number})
