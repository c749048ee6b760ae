"""The server's end of the socket to a `casi.evaluators.host.Host`."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import socket
import time
from collections.abc import Callable, Sequence

from casi.errors import CasiError, EvaluatorError, UnavailableError
from casi.evaluators import packed
from casi.evaluators.calls import Answers, Calls
from casi.evaluators.host import HEADER, Frame
from casi.v1 import evaluator_pb2 as pb
from casi_server.runners.base import BatchFailure, EvaluatorInfo, timed_out
from casi_server.runners.identity import Identity, Probe


class NeverStarted(BatchFailure):
    """The host ended before the plug-in was given the batch."""


class Link:
    """A batch's time-out runs from when the plug-in starts on it, not while it waits its turn.

    `on_overdue` is called when one has run out, and that batch fails.
    """

    def __init__(
        self, end: socket.socket, identity: Identity, timeout: float, on_overdue: Callable[[], None]
    ) -> None:
        self._identity = identity
        self._timeout = timeout
        self._on_overdue = on_overdue
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[tuple[bytes, float]]] = {}
        self._running: dict[int, tuple[float, asyncio.TimerHandle]] = {}
        self._ending: str | None = None
        self._probe = Probe(self._ask_in_time)
        self._end = end
        self._streams = asyncio.create_task(asyncio.open_connection(sock=end, limit=2**22))
        self.reading = asyncio.create_task(self._read())
        """Done when the other end has closed."""

    async def ask_identity(self) -> None:
        reply, _ = await self._request(Frame.IDENTIFY, b"")
        self._identity.adopt(pb.Declaration.FromString(reply))

    async def refresh(self) -> None:
        """Reads the version as it stands now."""
        if fault := await self._probe.fresh():
            raise type(fault)(str(fault))

    async def run(self, batch: Sequence[Calls], info: EvaluatorInfo) -> Answers:
        self._identity.expect(info)
        request = packed.write_calls(batch, self._identity.declaration.version)
        reply, seconds = await self._request(Frame.RUN, request)
        response = pb.RunPackedResponse.FromString(reply)
        self._identity.adopt(response.declaration)
        self._identity.expect(info)
        answers = packed.read_answers(response, sum(map(len, batch)))
        return dataclasses.replace(answers, seconds=seconds)

    def hang_up(self) -> None:
        """Tells the host to finish. What it still sends is read."""
        with contextlib.suppress(OSError):
            self._end.shutdown(socket.SHUT_WR)

    def close(self, ending: str) -> None:
        """Fails what is unanswered. `ending` says what became of the host, after "it"."""
        self._ending = ending
        self.reading.cancel()
        for number, reply in self._replies.items():
            if not reply.done():
                kind = BatchFailure if number in self._running else NeverStarted
                crowded = self._crowded(number)
                reply.set_exception(kind(f"crashed: it {ending}", "crash", crowded=crowded))
        for _, alarm in self._running.values():
            alarm.cancel()

    async def _ask_in_time(self) -> CasiError | None:
        try:
            await asyncio.wait_for(self.ask_identity(), self._timeout)
        except (asyncio.TimeoutError, NeverStarted):
            return UnavailableError(f"{self._identity.info.name} does not say what version it is")
        except CasiError as error:
            return EvaluatorError(f"cannot read the version of {self._identity.info.name}: {error}")
        return None

    async def _request(self, kind: Frame, body: bytes) -> tuple[bytes, float]:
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

    async def _read(self) -> None:
        reader, writer = await asyncio.shield(self._streams)
        with contextlib.closing(writer), contextlib.suppress(EOFError, OSError):
            while True:
                kind, number, size = HEADER.unpack(await reader.readexactly(HEADER.size))
                self._on_frame(kind, number, await reader.readexactly(size))

    def _on_frame(self, kind: int, number: int, body: bytes) -> None:
        now = time.monotonic()
        if kind == Frame.STARTED:
            alarm = asyncio.get_running_loop().call_later(self._timeout, self._expire, number)
            self._running[number] = now, alarm
            return
        begun = now
        if number in self._running:
            begun, alarm = self._running.pop(number)
            alarm.cancel()
        if (reply := self._replies.get(number)) and not reply.done():
            if kind == Frame.REPLY:
                reply.set_result((body, now - begun))
            else:
                reply.set_exception(BatchFailure(f"failed: {body.decode()}", "error"))

    def _expire(self, number: int) -> None:
        if (reply := self._replies.get(number)) and not reply.done():
            reply.set_exception(timed_out(self._timeout, crowded=self._crowded(number)))
        self._on_overdue()

    def _crowded(self, number: int) -> bool:
        return bool(self._running.keys() - {number})
