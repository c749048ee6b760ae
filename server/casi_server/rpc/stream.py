"""One call's requests, from admission to reply."""

from __future__ import annotations

import asyncio
import functools
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable
from typing import NamedTuple

from casi.v1 import credit_pb2 as pb
from casi.wire.framing import frames
from casi_server import metrics, offload
from casi_server.requests import Request
from casi_server.rpc.admission import Admission, Capacity
from casi_server.rpc.decode import decode_request, labels_of, route_of
from casi_server.rpc.encode import encode_replies
from casi_server.service import Answer, Refusal, Service, refuse

_READ_AT_ONCE = 64
_WAITING_BYTES = 2**18  # past this, the requests of the next message are left in it
_REPLY_BYTES = 2**21  # within the default limit of other languages' clients
_RECEIPT_SECONDS = 0.005

_Answering = asyncio.Task[list[bytes]]


class _Waiting(NamedTuple):
    token: str
    capacity: Capacity
    serialised: memoryview


class Stream:
    """Reads a little ahead of what it has room for, so that cancellations are not stuck behind."""

    def __init__(self, service: Service, admission: Admission, sender: str | bytes | None) -> None:
        self._service = service
        self._admission = admission
        self._sender = admission.sender(sender)
        self._waiting: deque[_Waiting] = deque()
        self._admitting: asyncio.Task[None] | None = None
        self._decoding = asyncio.Lock()
        self._answering: dict[_Answering, set[str]] = {}  # with the tokens that are still wanted
        self._unwritten: deque[bytes] = deque()
        self._receipt_due = False
        self._changed = asyncio.Event()

    async def replies(
        self, messages: AsyncIterable[bytes], stopping: asyncio.Future[None]
    ) -> AsyncGenerator[list[bytes], None]:
        """Serialised responses to all that is admitted before the messages end or the server stops.

        If requests are admitted and none is answered soon after, the first list is empty.
        """
        reading = asyncio.create_task(self._read(messages))
        reading.add_done_callback(lambda _: self._changed.set())

        def stop_reading(_: object) -> None:
            reading.cancel()

        stopping.add_done_callback(stop_reading)
        silent = True
        try:
            while self._unwritten or self._answering or not reading.done():
                if self._unwritten or (silent and self._receipt_due):
                    ready, silent = self._next_reply(), False
                    try:
                        yield ready
                    finally:
                        self._sender.share.give_back(len(ready), sum(map(len, ready)))
                else:
                    await self._changed.wait()
                    self._changed.clear()
            if not reading.cancelled():
                reading.result()
        finally:
            stopping.remove_done_callback(stop_reading)
            self._sender.share.give_back(len(self._unwritten), sum(map(len, self._unwritten)))
            for task in filter(None, (reading, self._admitting, *self._answering)):
                task.cancel()
            self._answering.clear()

    async def _read(self, messages: AsyncIterable[bytes]) -> None:
        try:
            async for message in messages:
                is_backed_up = sum(len(each.serialised) for each in self._waiting) > _WAITING_BYTES
                for index, (number, content) in enumerate(frames(memoryview(message)), 1):
                    if number == pb.AssignStreamRequest.REQUESTS_FIELD_NUMBER:
                        if is_backed_up or len(self._waiting) >= _READ_AT_ONCE:
                            await self._all_admitted()
                            is_backed_up = False
                        self._queue(content)
                    elif number == pb.AssignStreamRequest.CANCELLED_TOKENS_FIELD_NUMBER:
                        await self._cancel(str(content, errors="replace"))
                    if index % _READ_AT_ONCE == 0:
                        await asyncio.sleep(0)
            await self._all_admitted()
        finally:
            if self._admitting:
                self._admitting.cancel()

    def _queue(self, serialised: memoryview) -> None:
        token, evaluator = route_of(serialised)
        self._waiting.append(_Waiting(token, self._admission.capacity(evaluator), serialised))
        self._admitting = self._admitting or asyncio.create_task(self._admit())

    async def _all_admitted(self) -> None:
        if self._admitting:
            await self._admitting

    async def _admit(self) -> None:
        waiting, sender = self._waiting, self._sender
        while waiting:
            await sender.room(capacity := waiting[0].capacity)
            async with self._decoding:
                admitted = []
                while waiting and waiting[0].capacity is capacity and sender.has_room(capacity):
                    admitted.append(waiting.popleft().serialised)
                    sender.admit(capacity, len(admitted[-1]))
                await self._start(capacity, admitted)
        self._admitting = None
        if not self._receipt_due:
            asyncio.get_running_loop().call_later(_RECEIPT_SECONDS, self._ask_for_receipt)

    def _ask_for_receipt(self) -> None:
        self._receipt_due = True
        self._changed.set()

    async def _start(self, capacity: Capacity, admitted: list[memoryview]) -> None:
        """Hands the room that the requests hold to the tasks that answer them."""
        groups, size = len(admitted), sum(map(len, admitted))
        try:
            decode = functools.partial(self._decode, admitted)
            requests, refusals = await self._service.offload.run("read", 2 * size, decode)
            self._write(encode_replies(refusals, self._service.defaults))
            for together in self._service.gather(requests):
                task = asyncio.create_task(self._answer(together))
                task.add_done_callback(functools.partial(self._answered, capacity, together))
                self._answering[task] = {request.token for request in together}
                groups, size = groups - len(together), size - sum(each.size for each in together)
        finally:
            self._sender.release(capacity, groups, size)

    def _decode(self, admitted: list[memoryview]) -> tuple[list[Request], list[Refusal]]:
        requests, refusals = [], []
        for serialised in admitted:
            try:
                requests.append(decode_request(serialised, self))
            except Exception as error:
                refusals.append(refuse(*labels_of(serialised), error))
        return requests, refusals

    async def _answer(self, requests: list[Request]) -> list[bytes]:
        replies = await self._service.answer(requests)
        outcomes = [each.outcome for each in replies if isinstance(each, Answer) and each.outcome]
        work = 32 * sum(map(len, (v for each in outcomes for v in each.subset_values.values())))
        return await offload.at_once(work, lambda: encode_replies(replies, self._service.defaults))

    async def _cancel(self, token: str) -> None:
        async with self._decoding:
            for request in [each for each in self._waiting if each.token == token]:
                self._waiting.remove(request)
                metrics.groups.labels("cancelled").inc()
            for task, wanted in self._answering.items():
                if wanted == {token}:  # a batch of several is over in milliseconds
                    task.cancel()
                wanted.discard(token)

    def _answered(self, capacity: Capacity, requests: list[Request], task: _Answering) -> None:
        self._sender.release(capacity, len(requests), sum(each.size for each in requests))
        self._changed.set()
        is_open = self._answering.pop(task, None) is not None
        if task.cancelled():
            metrics.groups.labels("cancelled").inc(len(requests))
        elif is_open:
            self._write(task.result())

    def _write(self, responses: list[bytes]) -> None:
        self._unwritten += responses
        self._sender.share.take(len(responses), sum(map(len, responses)))
        self._changed.set()

    def _next_reply(self) -> list[bytes]:
        ready: list[bytes] = []
        size = 0
        while self._unwritten and (not ready or size + len(self._unwritten[0]) < _REPLY_BYTES):
            ready.append(self._unwritten.popleft())
            size += len(ready[-1])
        return ready
