"""One call's requests, from admission to reply."""

from __future__ import annotations

import asyncio
import functools
import itertools
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from casi.v1 import credit_pb2 as pb
from casi.wire.framing import frames
from casi_server import metrics, offload
from casi_server.evaluators import builtin
from casi_server.requests import Request
from casi_server.rpc.admission import Admission
from casi_server.rpc.decode import decode_request, evaluator_of, labels_of
from casi_server.rpc.encode import encode_replies
from casi_server.service import Answer, Refusal, Service, refuse
from casi_server.teams import Caller

_READ_AT_ONCE = 64

_Answering = asyncio.Task[list[bytes]]


@dataclass(eq=False)
class Stream:
    service: Service
    admissions: Mapping[str, Admission]
    caller: Caller
    sender: object
    """Calls with equal senders have one share of each evaluator's capacity between them."""
    write: Callable[[list[bytes]], Awaitable[None]]
    """Takes serialised responses."""
    _answering: dict[_Answering, set[str]] = field(default_factory=dict)
    """With the tokens that are still wanted."""
    _unwritten: asyncio.Queue[list[bytes]] = field(default_factory=asyncio.Queue)
    """Every task puts something here as it ends, if only to wake `serve`."""

    async def serve(self, messages: AsyncIterable[bytes], stopping: asyncio.Future[None]) -> None:
        """Answers all that is admitted before the messages end or the server stops."""
        reading = asyncio.create_task(self._read(messages))
        reading.add_done_callback(lambda _: self._unwritten.put_nowait([]))
        stopping.add_done_callback(reading.cancel)
        try:
            while not reading.done() or self._answering or not self._unwritten.empty():
                if responses := await self._unwritten.get():
                    await self.write(responses)
                self._unwritten.task_done()
            if not reading.cancelled():
                reading.result()
        finally:
            stopping.remove_done_callback(reading.cancel)
            for task in (reading, *self._answering):
                task.cancel()

    async def _read(self, messages: AsyncIterable[bytes]) -> None:
        async for message in messages:
            fields = frames(memoryview(message))
            while some := list(itertools.islice(fields, _READ_AT_ONCE)):
                number = pb.AssignStreamRequest.REQUESTS_FIELD_NUMBER
                requests = [content for field, content in some if field == number]
                for admission, alike in itertools.groupby(requests, self._admission):
                    await self._admit(admission, deque(alike))
                for number, token in some:
                    if number == pb.AssignStreamRequest.CANCELLED_TOKENS_FIELD_NUMBER:
                        self._cancel(str(token, errors="replace"))
                await asyncio.sleep(0)

    def _admission(self, serialised: memoryview) -> Admission:
        """An unknown name is soon refused, so it goes with the evaluator that is never stuck."""
        name = evaluator_of(serialised) if len(self.admissions) > 1 else ""
        name = name or next(iter(self.admissions))
        return self.admissions.get(name, self.admissions[builtin.NAME])

    async def _admit(self, admission: Admission, waiting: deque[memoryview]) -> None:
        while waiting:
            await self._unwritten.join()  # so a caller that stops reading holds up only itself
            await admission.room(self.sender)
            admitted = []
            while waiting and admission.has_room(self.sender):
                admitted.append(waiting.popleft())
                admission.take(self.sender, 1, len(admitted[-1]))
            await self._start(admission, admitted)

    async def _start(self, admission: Admission, admitted: list[memoryview]) -> None:
        """Hands the room that the requests took to the tasks that answer them."""
        groups, size = len(admitted), sum(map(len, admitted))
        try:
            decode = functools.partial(self._decode, admitted)
            requests, refusals = await self.service.offload.run("read", 2 * size, decode)
            if refusals:
                self._unwritten.put_nowait(encode_replies(refusals, self.service.defaults))
            for together in self.service.gather(requests):
                task = asyncio.create_task(self._answer(together))
                task.add_done_callback(functools.partial(self._answered, admission, together))
                self._answering[task] = {request.token for request in together}
                groups, size = groups - len(together), size - sum(each.size for each in together)
        finally:
            admission.give_back(self.sender, groups, size)

    def _decode(self, admitted: list[memoryview]) -> tuple[list[Request], list[Refusal]]:
        requests, refusals = [], []
        for serialised in admitted:
            try:
                requests.append(decode_request(serialised, self.caller, id(self)))
            except Exception as error:
                refusals.append(refuse(*labels_of(serialised, self.caller), error))
        return requests, refusals

    async def _answer(self, requests: list[Request]) -> list[bytes]:
        replies = await self.service.answer(requests)
        outcomes = [each.outcome for each in replies if isinstance(each, Answer) and each.outcome]
        work = 32 * sum(map(len, (v for each in outcomes for v in each.subset_values.values())))
        return await offload.at_once(work, lambda: encode_replies(replies, self.service.defaults))

    def _answered(self, admission: Admission, requests: list[Request], task: _Answering) -> None:
        admission.give_back(self.sender, len(requests), sum(each.size for each in requests))
        del self._answering[task]
        self._unwritten.put_nowait([])
        if task.cancelled():
            metrics.groups.labels("cancelled").inc(len(requests))
        else:
            self._unwritten.put_nowait(task.result())

    def _cancel(self, token: str) -> None:
        for task, wanted in self._answering.items():
            if wanted == {token}:  # a batch of several is over in milliseconds
                task.cancel()
            wanted.discard(token)
