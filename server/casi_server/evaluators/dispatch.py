"""Fills batches from every waiting order, pays for them, and hands back the answers."""

from __future__ import annotations

import asyncio
import collections
from collections.abc import Iterable
from dataclasses import dataclass

import structlog

from casi.errors import CasiError, EvaluatorError, UnavailableError
from casi.evaluators.loading import Kind
from casi_server import metrics
from casi_server.evaluators import messages
from casi_server.evaluators.hosts import Failure, Host, Reason
from casi_server.evaluators.identities import Identities
from casi_server.evaluators.orders import Order, Part
from casi_server.evaluators.questions import Identity, Question

_FULL_ENOUGH = 0.75  # past this, a batch leaves rather than split a rollout

log = structlog.get_logger()


@dataclass(eq=False)
class _Batch:
    parts: list[Part]
    alone: bool = False  # nothing else may run beside it, so that a crash can be laid at its door


def _calls(parts: list[Part]) -> int:
    return sum(len(part.questions) for part in parts)


def superseded(identity: Identity) -> UnavailableError:
    return UnavailableError(f"{identity.label} was replaced while the group was being served")


class Dispatcher:
    """Orders take turns, a rollout at a time, so that a huge group cannot hold up small ones."""

    def __init__(self, kind: Kind, host: Host, identities: Identities, batch_size: int) -> None:
        self._kind = kind
        self._host = host
        self._identities = identities
        self._batch_size = batch_size
        self._turns: collections.OrderedDict[Order, None] = collections.OrderedDict()
        self._retries: collections.deque[_Batch] = collections.deque()
        self._in_flight: dict[_Batch, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()

    def submit(self, order: Order, calls: Iterable[Question]) -> None:
        order.add(calls)
        self._turns[order] = None
        self._changed.set()

    async def run(self) -> None:
        try:
            while True:
                await self._changed.wait()
                self._changed.clear()
                while self._can_send():
                    await self._send_next()
        finally:
            for task in self._in_flight.values():
                task.cancel()

    def _can_send(self) -> bool:
        if self._retries and self._retries[0].alone:
            return not self._in_flight
        if len(self._in_flight) >= self._host.slots or any(b.alone for b in self._in_flight):
            return False
        return bool(self._retries or self._turns)

    async def _send_next(self) -> None:
        try:
            await self._host.ready()
            if self._can_send():
                batch = self._retries.popleft() if self._retries else self._fill()
                self._in_flight[batch] = asyncio.create_task(self._send(batch))
        except Exception as error:  # nothing has been charged for what was waiting
            parts = [part for batch in self._retries for part in batch.parts]
            unsent = sum(len(rollout.calls) for order in self._turns for rollout in order.queued)
            self._count(unsent + _calls(parts), error)
            self._fail(parts, error)
            for order in self._turns:
                order.stop(self._worded(error))
            self._retries.clear()
            self._turns.clear()

    def _fill(self) -> _Batch:
        parts: list[Part] = []
        most = min(self._batch_size, self._identities.current.max_batch_size or self._batch_size)
        calls, size = most, self._host.max_batch_bytes
        while self._turns and calls:
            order = next(iter(self._turns))
            if order.stopped:
                del self._turns[order]
                continue
            if len(order.queued[0].calls) > calls <= (1 - _FULL_ENOUGH) * most:
                break
            part = order.take(calls, size, at_least_one=not parts)
            if part is None:
                break
            parts.append(part)
            calls, size = calls - len(part.questions), size - part.size
            del self._turns[order]
            if order.queued:
                self._turns[order] = None
        return _Batch(parts)

    async def _send(self, batch: _Batch) -> None:
        parts = batch.parts
        try:
            identity = self._identities.current
            parts = await self._paid(parts, identity)
            if parts:
                await self._exchange(parts, identity)
        except Exception as error:
            self._count(_calls(parts), error)
            self._retry_or_fail(parts, error, batch.alone)
        finally:
            del self._in_flight[batch]
            self._changed.set()

    async def _paid(self, parts: list[Part], identity: Identity) -> list[Part]:
        calls: collections.Counter[Order] = collections.Counter()
        for part in parts:
            calls[part.order] += len(part.questions)
            if part.order.identity != identity:
                part.order.stop(superseded(part.order.identity))
        outcomes = await asyncio.gather(*(order.charge(count) for order, count in calls.items()))
        paid = dict(zip(calls, outcomes, strict=True))
        for part in parts:
            if not paid[part.order]:
                part.order.finish(part)
        return [part for part in parts if paid[part.order]]

    async def _exchange(self, parts: list[Part], identity: Identity) -> None:
        request = b"".join(messages.encode(part.questions, identity) for part in parts)
        reply = await self._host.call(messages.method_of(identity), request)
        response = messages.parse(reply, identity)
        if self._identities.adopt(response.declaration) != identity:
            raise superseded(identity)
        questions = [question for part in parts for question in part.questions]
        answers = iter(messages.check(response.answers, questions, identity))
        for part in parts:
            for question, answer in zip(part.questions, answers, strict=False):
                if isinstance(answer, Failure):
                    metrics.evaluator_failures.labels(identity.name, answer.reason).inc()
                    part.order.stop(self._worded(answer))
                else:
                    part.order.answers.append((question, answer))
            part.order.finish(part)

    def _retry_or_fail(self, parts: list[Part], error: Exception, ran_alone: bool) -> None:
        """Asks again group by group, unless it is already plain which group is at fault."""
        orders = dict.fromkeys(part.order for part in parts)
        if isinstance(error, Failure) and not ran_alone and (len(orders) > 1 or error.crowded):
            for order in orders:
                self._retries.append(_Batch([p for p in parts if p.order is order], error.crowded))
        else:
            self._fail(parts, error)

    def _fail(self, parts: list[Part], error: Exception) -> None:
        for part in parts:
            part.order.stop(self._worded(error))
            part.order.finish(part)

    def _count(self, calls: int, error: Exception) -> None:
        name = self._identities.current.name
        reason: Reason = error.reason if isinstance(error, Failure) else "invalid"
        if isinstance(error, UnavailableError):
            reason = "unavailable"
        metrics.evaluator_failures.labels(name, reason).inc(calls)
        # The evaluator's own message may quote a candidate, so only the client is told it.
        log.warning("batch failed", evaluator=name, reason=reason, calls=calls)

    def _worded(self, error: Exception) -> Exception:
        """A fresh error for each order, since raising one changes its traceback."""
        if isinstance(error, Failure):
            return EvaluatorError(f"the {self._kind} {self._identities.current.name} {error}")
        return type(error)(str(error)) if isinstance(error, CasiError) else error
