"""The caller's end of the socket to a `Host`, and the runners that use it."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import socket
from collections.abc import Callable, Sequence

from casi.errors import CasiError, EvaluatorError, InvalidInputError, UnavailableError
from casi.plugins import packed
from casi.plugins.calls import Answers, Calls
from casi.plugins.host import HEADER, Frame, frame
from casi.plugins.runners.base import BatchFailure, Runner, RunnerSettings, timed_out
from casi.v1 import evaluator_pb2 as pb


class NeverStarted(BatchFailure):
    """The host ended before the plug-in was given the batch."""


@dataclasses.dataclass
class _Sent:
    reply: asyncio.Future[bytes]
    timeout: float | None
    is_started: bool = False
    alarm: asyncio.TimerHandle | None = None
    is_overdue: bool = False

    def settle(self, outcome: bytes | BatchFailure) -> None:
        if self.alarm:
            self.alarm.cancel()
        if self.reply.done():
            return
        if isinstance(outcome, BatchFailure):
            self.reply.set_exception(outcome)
        else:
            self.reply.set_result(outcome)


class Link:
    """A batch's time-out runs from when the plug-in starts on it, not while it waits its turn.

    `on_overdue` is called when one has run out, and that batch fails.
    """

    def __init__(self, end: socket.socket, on_overdue: Callable[[], None] = lambda: None) -> None:
        self.has_run = False
        """Whether the plug-in has started on any batch."""
        self._end = end
        self._on_overdue = on_overdue
        self._numbers = itertools.count()
        self._unanswered: dict[int, _Sent] = {}
        self._ending: str | None = None
        self._streams = asyncio.create_task(asyncio.open_connection(sock=end, limit=2**22))
        self.reading = asyncio.create_task(self._read())
        """Done when the other end has closed."""

    @property
    def overdue(self) -> int:
        """How many batches have timed out and are still being worked on."""
        return sum(sent.is_overdue for sent in self._unanswered.values())

    async def request(self, kind: Frame, body: bytes = b"", timeout: float | None = None) -> bytes:
        """The reply. Raises a `BatchFailure`."""
        _, writer = await asyncio.shield(self._streams)
        if self._ending is not None:
            raise NeverStarted(f"crashed: it {self._ending}", "crash")
        number = next(self._numbers)
        sent = self._unanswered[number] = _Sent(asyncio.Future(), timeout)
        if not writer.is_closing():
            writer.write(frame(kind, number, body))
        return await sent.reply

    def hang_up(self) -> None:
        """Tells the host to finish. What it still sends is read."""
        with contextlib.suppress(OSError):
            self._end.shutdown(socket.SHUT_WR)

    def close(self, ending: str) -> None:
        """Fails what is unanswered. `ending` says what became of the host, after "it"."""
        self._ending = ending
        self.reading.cancel()
        for sent in self._unanswered.values():
            kind = BatchFailure if sent.is_started else NeverStarted
            sent.settle(kind(f"crashed: it {ending}", "crash"))

    async def _read(self) -> None:
        reader, writer = await asyncio.shield(self._streams)
        with contextlib.closing(writer), contextlib.suppress(EOFError, OSError):
            while True:
                kind, number, size = HEADER.unpack(await reader.readexactly(HEADER.size))
                self._on_frame(kind, number, await reader.readexactly(size))

    def _on_frame(self, kind: int, number: int, body: bytes) -> None:
        sent = self._unanswered[number]
        if kind == Frame.STARTED:
            self.has_run = sent.is_started = True
            if timeout := sent.timeout:
                loop = asyncio.get_running_loop()
                sent.alarm = loop.call_later(timeout, self._expire, sent, timeout)
            return
        del self._unanswered[number]
        sent.settle(BatchFailure(f"failed: {body.decode()}") if kind == Frame.FAILED else body)

    def _expire(self, sent: _Sent, timeout: float) -> None:
        running = sum(each.is_started for each in self._unanswered.values())
        sent.is_overdue = True
        sent.settle(timed_out(timeout, crowded=running > 1))
        self._on_overdue()


class LinkRunner(Runner):
    _link: Link

    def __init__(self, settings: RunnerSettings) -> None:
        super().__init__(settings)
        self.slots += 1  # so that the next batch is already there

    async def _send(self, batch: Sequence[Calls], timeout: float) -> Answers:
        request = packed.write_calls(batch, self.declaration.version)
        reply = await self._link.request(Frame.RUN, request, timeout)
        response = pb.RunPackedResponse.FromString(reply)
        self._adopt(response.declaration)
        return packed.read_answers(response, sum(map(len, batch)))

    async def _read_declaration(self) -> None:
        self._adopt(pb.Declaration.FromString(await self._link.request(Frame.IDENTIFY)))

    async def _ask_identity(self) -> CasiError | None:
        try:
            await asyncio.wait_for(self._read_declaration(), self.timeout)
        except (asyncio.TimeoutError, NeverStarted):
            return UnavailableError(f"{self.info.name} does not say what version it is")
        except CasiError as error:
            return EvaluatorError(f"cannot read the version of {self.info.name}: {error}")
        return None


class LiveRunner(LinkRunner):
    """A plug-in in the process that started the server, which passed it this socket."""

    def __init__(self, descriptor: int, settings: RunnerSettings) -> None:
        super().__init__(settings)
        try:
            self._link = Link(socket.socket(fileno=descriptor))
        except OSError:
            raise InvalidInputError("a live plug-in is passed to Client.local, not named") from None
        self._link.reading.add_done_callback(lambda _: self._link.close("has gone"))

    async def start(self) -> None:
        await self._read_declaration()

    async def aclose(self) -> None:
        self._link.close("has gone")

    async def _reach(self) -> None:
        """A thread cannot be stopped, so one that hangs is waited for."""
        if self._link.overdue >= self._concurrency:
            raise UnavailableError(f"{self.info.name} is still busy with a batch that timed out")
