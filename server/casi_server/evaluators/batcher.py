"""Fills batches from the groups that wait, and finds the group to blame when one fails."""

from __future__ import annotations

import asyncio
import collections
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import get_args

import numpy as np
import structlog

from casi import limits
from casi.credit.subsets import Indexes, runs
from casi.errors import CasiError, EvaluatorError, UnavailableError
from casi.plugins.calls import Answers
from casi.plugins.protocols import TryLater
from casi.plugins.runners.base import BatchFailure, Reason, Runner
from casi_server import metrics, offload
from casi_server.evaluators.calls import CallSet, Errand, Progress
from casi_server.evaluators.fair_queue import FairQueue

_FULL_ENOUGH = 0.75  # past this, a batch leaves rather than split a group that the next would hold
_MAX_BATCH_CANDIDATES = 2**21
_QUICK_CALL_SECONDS, _OVERHEAD_CALLS = 60e-6, 64  # a batch costs as much as this many, when empty
_TRIES = 3
# Groups share a batch only if it should take this little of the time-out, and it gets only part of
# the time-out. So a group that hangs keeps the others for little more than one time-out in all.
_EXPECTED_SHARE, _ALLOWED_SHARE = 0.05, 0.25

_Part = tuple[Errand, Indexes]

log = structlog.get_logger()


@dataclass(eq=False)
class _Shipment:
    parts: list[_Part]
    is_retry: bool = False
    is_alone: bool = False
    """With nothing else in flight, so that a crash can be laid at its door."""


class Batcher:
    def __init__(self, name: str, runner: Runner, batch_size: int) -> None:
        self.is_quick = False
        """Whether calls take mere microseconds, going by the last batch."""
        self._name = name
        self._runner = runner
        self._batch_size = batch_size
        self._queue = FairQueue()
        self._retries: collections.deque[_Shipment] = collections.deque()
        self._in_flight: dict[_Shipment, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        self._call_seconds = math.inf
        for reason in get_args(Reason):  # so that rate() sees the first failure
            metrics.evaluator_failures.labels(name, reason)
        self._deferrals = metrics.evaluator_deferrals.labels(name)
        self._seconds = metrics.evaluator_batch_seconds.labels(name)

    @property
    def batch_size(self) -> int:
        return min(self._batch_size, self._runner.info.max_batch_size or self._batch_size)

    def submit(
        self,
        calls: CallSet,
        places: Indexes,
        pay_again: Callable[[int], Awaitable[None]],
        unwanted: asyncio.Future[None],
    ) -> asyncio.Queue[Progress]:
        """Makes calls that have been paid for, and gives the queue that will tell of them."""
        inbox = asyncio.Queue[Progress]()
        for own in runs(places, calls.groups.take(places)):
            errand = Errand(calls, int(calls.groups[own[0]]), own, inbox.put_nowait, pay_again)
            unwanted.add_done_callback(lambda _, errand=errand: errand.drop())  # type: ignore[misc]
            self._queue.add(errand)
        self._changed.set()
        return inbox

    async def send_forever(self) -> None:
        try:
            while await self._changed.wait():
                self._changed.clear()
                for sent in [each for each, task in self._in_flight.items() if task.done()]:
                    self._in_flight.pop(sent).result()
                while self._can_send():
                    await self._send_next()
        finally:
            for task in self._in_flight.values():
                task.cancel()

    def _can_send(self) -> bool:
        if self._retries and self._retries[0].is_alone:
            return not self._in_flight
        if len(self._in_flight) >= self._runner.slots or any(s.is_alone for s in self._in_flight):
            return False
        return bool(self._retries or self._queue.first())

    async def _send_next(self) -> None:
        try:
            await self._runner.ready()
        except Exception as error:
            while self._retries or self._queue.first():
                parts = (self._retries.popleft() if self._retries else self._fill()).parts
                self._count_failure(parts, error)
                for errand, places in parts:
                    errand.drop(places, self._as_error(error))
        if self._can_send():
            shipment = self._retries.popleft() if self._retries else self._fill()
            self._in_flight[shipment] = task = asyncio.create_task(self._send(shipment))
            task.add_done_callback(lambda _: self._changed.set())

    def _fill(self) -> _Shipment:
        parts: list[_Part] = []
        most, taken, candidates = self.batch_size, 0, _MAX_BATCH_CANDIDATES
        most_shared = min(most, int(_EXPECTED_SHARE * self._runner.timeout / self._call_seconds))
        while candidates > 0 and (errand := self._queue.first()):
            room = (most_shared if parts else most) - taken
            if room <= 0 or (room < len(errand.queued) <= most and taken >= _FULL_ENOUGH * most):
                break
            sizes = errand.calls.sizes.take(errand.queued[:room]).cumsum()
            count = min(int(sizes.searchsorted(candidates)) + 1, len(sizes))
            parts.append((errand, errand.queued[:count]))
            errand.queued = errand.queued[count:]
            self._queue.advance(count)
            taken, candidates = taken + count, candidates - sizes[count - 1]
        return _Shipment(parts)

    async def _send(self, shipment: _Shipment) -> None:
        parts = [part for part in shipment.parts if await self._start(*part, shipment.is_retry)]
        try:
            answers = await self._exchange(parts) if parts else None
        except Exception as error:
            self.is_quick = False
            self._count_failure(parts, error)
            for errand, places in parts:
                self._count_calls(errand, len(places))
                self._retry_or_drop(errand, places, error, shipment.is_alone, len(parts) > 1)
        else:
            if answers:
                self._deliver(parts, answers)

    async def _start(self, errand: Errand, places: Indexes, is_retry: bool) -> bool:
        """Whether the calls are to be made. If not, they are over."""
        info = errand.calls.batch.info
        try:
            if info != self._runner.info:
                raise UnavailableError(f"{info.label} has been replaced")
            if is_retry and not errand.is_dropped:
                await errand.pay_again(len(places))
        except CasiError as error:
            errand.drop(places, error)
            return False
        if errand.is_dropped:
            errand.drop(places)
            return False
        errand.report(Progress(errand.group, made=len(places)))
        return True

    async def _exchange(self, parts: list[_Part]) -> Answers:
        work = sum(errand.calls.work * len(places) for errand, places in parts)
        calls = await offload.at_once(
            work, lambda: [each for errand, places in parts for each in errand.calls.build(places)]
        )
        share = _ALLOWED_SHARE if len(parts) > 1 else 1
        answers = await self._runner.run(calls, parts[0][0].calls.batch.info, share)
        self._seconds.observe(answers.seconds)
        size = min(len(answers.numbers) + _OVERHEAD_CALLS, self.batch_size)
        self.is_quick = answers.seconds < size * _QUICK_CALL_SECONDS and not answers.deferred
        if answered := len(answers.numbers) - len(answers.deferred):
            self._call_seconds = max(answers.seconds / answered, 1e-9)
        return answers

    def _deliver(self, parts: list[_Part], answers: Answers) -> None:
        failures, end = _failures(answers), 0
        for errand, places in parts:
            start, end = end, end + len(places)
            numbers = answers.numbers[start:end]
            deferred = [row for row in answers.deferred if start <= row < end]
            failed = [row for row in failures if start <= row < end]
            self._count_calls(errand, len(places) - len(deferred))
            if deferred:
                refusals = [answers.deferred[row] for row in deferred]
                self._defer(errand, places[np.sort(deferred) - start], refusals)
            if failed:
                for row in failed:
                    metrics.evaluator_failures.labels(self._name, failures[row].reason).inc()
                again = places[np.sort(failed) - start]
                worst = min(failed, key=lambda row: (row in answers.retriable, row))
                if worst in answers.retriable and errand.count_failure(again) < _TRIES:
                    self._retries.append(_Shipment([(errand, again)], is_retry=True))
                else:
                    errand.drop(again, self._as_error(failures[worst]))
            if bad := [row - start for row in deferred + failed]:
                places, numbers = np.delete(places, bad), np.delete(numbers, bad, axis=0)
            errand.report(Progress(errand.group, 0, places, numbers))

    def _defer(self, errand: Errand, places: Indexes, refusals: list[TryLater]) -> None:
        """Calls that were turned away cost nothing. The runner keeps a wait that is for all."""

        def resume() -> None:
            errand.is_resting = False
            self._queue.add_first(errand)
            self._changed.set()

        self._deferrals.inc(len(places))
        errand.report(Progress(errand.group, made=-len(places)))
        errand.requeue(places)
        if own_wait := max((each.alone and each.retry_after) or 0 for each in refusals):
            errand.is_resting = True
            asyncio.get_running_loop().call_later(own_wait, resume)
        elif not errand.is_resting:
            resume()

    def _retry_or_drop(
        self, errand: Errand, places: Indexes, error: Exception, was_alone: bool, was_shared: bool
    ) -> None:
        """Asks again group by group, unless it is already plain that this group is at fault."""
        if isinstance(error, BatchFailure):
            has_tries = errand.count_failure(places) < _TRIES or not was_alone
            if (error.crowded and has_tries) or was_shared:
                self._retries.append(_Shipment([(errand, places)], True, error.crowded))
                return
        errand.drop(places, self._as_error(error))

    def _count_calls(self, errand: Errand, made: int) -> None:
        batch = errand.calls.batch
        metrics.count_calls(batch.rules.options.backend, self._name, batch.run, made)

    def _count_failure(self, parts: list[_Part], error: Exception) -> None:
        calls = sum(len(places) for _, places in parts)
        reason: Reason = error.reason if isinstance(error, BatchFailure) else "invalid"
        if isinstance(error, UnavailableError):
            reason = "unavailable"
        metrics.evaluator_failures.labels(self._name, reason).inc(calls)
        # The evaluator's own message may quote a candidate, so only the client is told it.
        log.warning("batch failed", evaluator=self._name, reason=reason, calls=calls)

    def _as_error(self, error: Exception) -> Exception:
        """A fresh error for each group, since raising one changes its traceback."""
        if isinstance(error, BatchFailure):
            kind = "scorer" if self._runner.info.provides else "evaluator"
            return EvaluatorError(f"the {kind} {self._name} {error}")
        return type(error)(str(error)) if isinstance(error, CasiError) else error


def _failures(answers: Answers) -> dict[int, BatchFailure]:
    """By row: the calls that failed, or gave a number that no credit can come from."""
    failures = {}
    unusable = ~(np.abs(answers.numbers) <= limits.MAX_MAGNITUDE)  # written so that NaN is caught
    for row in np.flatnonzero(unusable.any(axis=1)).tolist():
        number = answers.numbers[row, unusable[row]][-1]  # a gain, sooner than the total
        limit = f"finite and at most {limits.MAX_MAGNITUDE:g} in magnitude"
        shown = "NaN" if np.isnan(number) else number
        failures[row] = BatchFailure(f"returned {shown}, but numbers must be {limit}", "invalid")
    failures |= {row: BatchFailure(words, "error") for row, words in answers.errors.items()}
    return {row: failure for row, failure in failures.items() if row not in answers.deferred}
