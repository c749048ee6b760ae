"""One caller's requests, from admission to reply."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncGenerator, AsyncIterable

from casi.v1 import credit_pb2 as pb
from casi.wire.framing import frames
from casi_server import metrics
from casi_server.batches import Batch
from casi_server.rpc.capacity import Capacity
from casi_server.service import Service

_STREAM_SHARE = 0.25
# The rest of the server is kept for streams with nothing in flight, so that none is starved.
_BUSY_STREAMS_SHARE = 0.75
_READ_AT_ONCE = 64

_Answering = asyncio.Task[list[pb.AssignResponse]]


class Stream:
    """A request holds room in the server until it is answered, and in its stream until the answer
    is written. So a caller that stops reading holds up only itself."""

    def __init__(self, service: Service, server: Capacity) -> None:
        self._service = service
        self._server = server
        self._own = server.part(_STREAM_SHARE)
        self._unanswered = 0
        self._answering: set[_Answering] = set()
        self._cancellable: dict[str, _Answering] = {}
        self._unwritten: list[bytes] = []
        self._changed = asyncio.Event()

    async def replies(
        self, messages: AsyncIterable[bytes], stopping: asyncio.Future[None]
    ) -> AsyncGenerator[list[bytes], None]:
        """Serialised responses to all that is read before the messages end or the server stops."""
        reading = asyncio.create_task(self._read(messages))
        reading.add_done_callback(lambda _: self._changed.set())

        def stop_reading(_: object) -> None:
            reading.cancel()

        stopping.add_done_callback(stop_reading)
        try:
            while self._unwritten or self._answering or not reading.done():
                if self._unwritten:
                    ready = self._next_reply()
                    yield ready
                    self._own.give_back(len(ready), sum(map(len, ready)))
                else:
                    await self._changed.wait()
                    self._changed.clear()
            if not reading.cancelled():
                reading.result()
        finally:
            stopping.remove_done_callback(stop_reading)
            for task in (reading, *self._answering):
                task.cancel()

    async def _read(self, messages: AsyncIterable[bytes]) -> None:
        async for message in messages:
            admitted: list[memoryview] = []
            try:
                for index, (number, content) in enumerate(frames(memoryview(message)), 1):
                    if number == pb.AssignStreamRequest.REQUESTS_FIELD_NUMBER:
                        await self._admit(content, admitted)
                    elif number == pb.AssignStreamRequest.CANCELLED_TOKENS_FIELD_NUMBER:
                        await self._start(admitted)
                        self._cancel(str(content, errors="replace"))
                    if index % _READ_AT_ONCE == 0:
                        await self._start(admitted)
                        await asyncio.sleep(0)
                await self._start(admitted)
            finally:
                self._release(len(admitted), sum(map(len, admitted)))

    async def _admit(self, request: memoryview, admitted: list[memoryview]) -> None:
        while full := self._full():
            if admitted:
                await self._start(admitted)
            else:
                await full.freed()
        for capacity in (self._own, self._server):
            capacity.take(1, len(request))
        self._unanswered += 1
        admitted.append(request)

    def _full(self) -> Capacity | None:
        if not self._own.has_room():
            return self._own
        share = _BUSY_STREAMS_SHARE if self._unanswered else 1.0
        return None if self._server.has_room(share) else self._server

    async def _start(self, admitted: list[memoryview]) -> None:
        """Empties `admitted`, and hands the room that it held to the tasks that answer it."""
        if not admitted:
            return
        batches, refusals = await self._service.accept(admitted)
        accepted_size = sum(batch.size for batch in batches)
        self._finish(refusals, len(refusals), sum(map(len, admitted)) - accepted_size)
        admitted.clear()
        for batch in batches:
            task = asyncio.create_task(self._service.answer(batch))
            task.add_done_callback(functools.partial(self._answered, batch))
            self._answering.add(task)
            if len(batch.requests) == 1:  # a batch of several is over in milliseconds
                self._cancellable[batch.requests[0].token] = task

    def _cancel(self, token: str) -> None:
        if task := self._cancellable.get(token):
            task.cancel()

    def _answered(self, batch: Batch, task: _Answering) -> None:
        self._answering.remove(task)
        self._cancellable.pop(batch.requests[0].token, None)
        if task.cancelled():
            metrics.groups.labels("cancelled").inc(len(batch.requests))
        self._finish([] if task.cancelled() else task.result(), len(batch.requests), batch.size)

    def _finish(self, responses: list[pb.AssignResponse], groups: int, size: int) -> None:
        serialised = [response.SerializeToString() for response in responses]
        self._unwritten += serialised
        self._own.take(len(serialised), sum(map(len, serialised)))
        self._release(groups, size)
        self._changed.set()

    def _release(self, groups: int, size: int) -> None:
        if groups:
            self._unanswered -= groups
            for capacity in (self._own, self._server):
                capacity.give_back(groups, size)

    def _next_reply(self) -> list[bytes]:
        """As many responses as fit the default limit of other languages' clients, or one."""
        count, size = 1, len(self._unwritten[0])
        while count < len(self._unwritten) and size + len(self._unwritten[count]) < 2**21:
            size += len(self._unwritten[count])
            count += 1
        ready, self._unwritten = self._unwritten[:count], self._unwritten[count:]
        return ready
