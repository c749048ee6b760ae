"""One request's place in the queue for the evaluator."""

from __future__ import annotations

import asyncio
import bisect
import functools
import itertools
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from prometheus_client import Counter

from casi_server.evaluators.messages import ROW_BYTES, candidate_bytes, heading_bytes, table_bytes
from casi_server.evaluators.questions import Identity, Question
from casi_server.store.contract import Reservation


@dataclass(frozen=True, eq=False)
class Part:
    """Calls on one rollout that travel in one batch, and a bound on their size in bytes."""

    order: Order
    questions: list[Question]
    size: int


class Order:
    """Calls wait in `queued`, travel in `sent`, and end in `answers` or `error`."""

    def __init__(self, identity: Identity, reservation: Reservation, metric: Counter) -> None:
        self.identity = identity
        self.queued: deque[_Rollout] = deque()
        self.sent: set[Part] = set()
        self.answers: list[tuple[Question, list[float]]] = []
        self.error: Exception | None = None
        self.stopped = False
        self.changed = asyncio.Event()
        self.calls = 0
        self._reservation = reservation
        self._metric = metric

    def add(self, calls: Iterable[Question]) -> None:
        for _, questions in itertools.groupby(calls, lambda question: question.source):
            self.queued.append(_Rollout(list(questions)))

    def take(self, max_calls: int, max_bytes: int, *, at_least_one: bool) -> Part | None:
        """As much of the next rollout as fits."""
        rollout = self.queued[0]
        questions = list(itertools.islice(rollout.calls, max_calls))
        sizes = rollout.running_sizes(questions, max_bytes, shared=not self.identity.provides)
        count = max(bisect.bisect(sizes, max_bytes), at_least_one)
        if not count:
            return None
        part = Part(self, [rollout.calls.popleft() for _ in range(count)], sizes[count - 1])
        if not rollout.calls:
            self.queued.popleft()
        self.sent.add(part)
        return part

    async def charge(self, calls: int) -> bool:
        """Pays for calls that are about to be made. If it cannot, the order fails."""
        if self.stopped:
            return False
        try:
            await self._reservation.charge(calls)
        except Exception as error:
            self.stop(error)
            return False
        self.calls += calls
        self._metric.inc(calls)
        return True

    def finish(self, part: Part) -> None:
        self.sent.remove(part)
        self.changed.set()

    def stop(self, error: Exception | None = None) -> None:
        """Spends no more. Calls that are on their way still bring their answers."""
        self.error = self.error or error
        self.stopped = True
        self.queued.clear()
        self.changed.set()


class _Rollout:
    def __init__(self, calls: list[Question]) -> None:
        self.calls = deque(calls)
        self._source = calls[0].source
        self._heading = heading_bytes(self._source)
        self._whole = self._heading + table_bytes(self._source)

    @functools.cached_property
    def _sizes(self) -> NDArray[np.int64]:
        return candidate_bytes(self._source)

    def running_sizes(self, questions: list[Question], limit: int, *, shared: bool) -> list[int]:
        """Bounds on the bytes of the first 1, 2, ... questions, as far as `limit` or just past it.

        Pools share their candidates. A scorer's are sent once for each call.
        """
        rows = [(len(question.rows) + 1) * ROW_BYTES for question in questions]
        if shared and self._whole + sum(rows) <= limit:
            return list(itertools.accumulate(rows, initial=self._whole))[1:]
        unsent, sizes = self._sizes.copy() if shared else self._sizes, [self._heading]
        for question, size in zip(questions, rows, strict=True):
            sizes.append(sizes[-1] + size + int(unsent[question.rows].sum()))
            if shared:
                unsent[question.rows] = 0
            if sizes[-1] > limit:
                break
        return sizes[1:]
