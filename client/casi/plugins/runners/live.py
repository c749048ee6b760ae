"""A plug-in at the other end of a socket. A live one is in the process that started the server."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import socket
from collections.abc import AsyncIterator, Sequence

from casi.errors import CasiError, EvaluatorError, InvalidInputError, UnavailableError
from casi.plugins import packed
from casi.plugins.calls import Answers, Calls
from casi.plugins.host import Frame
from casi.plugins.runners.base import EvaluatorInfo
from casi.plugins.runners.identity import Identity, Probe
from casi.plugins.runners.link import Link, NeverStarted
from casi.v1 import evaluator_pb2 as pb


@contextlib.asynccontextmanager
async def open_live(
    descriptor: int, identity: Identity, concurrency: int, timeout: float
) -> AsyncIterator[LinkRunner]:
    try:
        end = socket.socket(fileno=descriptor)
    except OSError:
        raise InvalidInputError("a live plug-in is passed to Client.local, not named") from None
    link = Link(end, timeout)
    link.reading.add_done_callback(lambda _: link.close("has gone"))
    try:
        runner = LinkRunner(link, identity, concurrency, timeout)
        await runner.ask_identity()
        yield runner
    finally:
        link.close("has gone")


class LinkRunner:
    def __init__(self, link: Link, identity: Identity, concurrency: int, timeout: float) -> None:
        self.slots = concurrency + 1  # the next batch is already there
        self._link = link
        self._identity = identity
        self._timeout = timeout
        self._probe = Probe(self._ask_in_time)

    @property
    def info(self) -> EvaluatorInfo:
        return self._identity.info

    async def identify(self) -> EvaluatorInfo:
        if self._identity.must_ask and (fault := await self._probe.fresh()):
            raise type(fault)(str(fault))
        return self.info

    async def ready(self) -> None:
        """A thread cannot be stopped, so one that hangs is waited for."""
        if self._link.overdue >= self.slots - 1:
            raise UnavailableError(f"{self.info.name} is still busy with a batch that timed out")

    async def run(self, batch: Sequence[Calls], info: EvaluatorInfo) -> Answers:
        self._identity.expect(info)
        request = packed.write_calls(batch, self._identity.declaration.version)
        reply, seconds = await self._link.request(Frame.RUN, request)
        response = pb.RunPackedResponse.FromString(reply)
        self._identity.adopt(response.declaration)
        self._identity.expect(info)
        answers = packed.read_answers(response, sum(map(len, batch)))
        return dataclasses.replace(answers, seconds=seconds)

    async def ask_identity(self) -> None:
        reply, _ = await self._link.request(Frame.IDENTIFY, b"")
        self._identity.adopt(pb.Declaration.FromString(reply))

    async def _ask_in_time(self) -> CasiError | None:
        try:
            await asyncio.wait_for(self.ask_identity(), self._timeout)
        except (asyncio.TimeoutError, NeverStarted):
            return UnavailableError(f"{self.info.name} does not say what version it is")
        except CasiError as error:
            return EvaluatorError(f"cannot read the version of {self.info.name}: {error}")
        return None
