"""Fills batches from the waiting jobs, pays for them, and hands back the answers."""

from __future__ import annotations

import asyncio
import collections
import itertools
from dataclasses import dataclass
from typing import get_args

import numpy as np
import structlog

from casi import limits
from casi.credit.subsets import Indexes
from casi.errors import CasiError, EvaluatorError, UnavailableError
from casi.plugins.calls import Answers
from casi.plugins.runners.base import BatchFailure, Reason, Runner
from casi_server import metrics, offload
from casi_server.calls.fair_queue import FairQueue
from casi_server.calls.jobs import CallSet, Job

_FULL_ENOUGH = 0.75  # past this, a batch leaves rather than split a group that the next would hold
_MAX_BATCH_CANDIDATES = 2**21
_QUICK_CALL_SECONDS, _OVERHEAD_CALLS = 20e-6, 64  # a batch costs as much as this many, when empty
_TRIES_ALONE = 2  # one crash of a remote may be a deploy
_MOST_PAID_AHEAD_SECONDS = 1.0  # of the evaluator's work, which is lost if the replica dies

_Part = tuple[Job, Indexes]

log = structlog.get_logger()


@dataclass(eq=False)
class _Batch:
    parts: list[_Part]
    alone: int = 0
    """Which try this is with nothing beside it, so that a crash can be laid at its door."""


class Batcher:
    def __init__(self, name: str, runner: Runner, batch_size: int) -> None:
        self.is_quick = False
        """Whether calls take mere microseconds, going by the last batch."""
        self._name = name
        self._runner = runner
        self._batch_size = batch_size
        self._queue = FairQueue()
        self._retries: collections.deque[_Batch] = collections.deque()
        self._in_flight: dict[_Batch, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        self._calls_per_second = 0.0
        for reason in get_args(Reason):  # so that rate() sees the first failure
            metrics.evaluator_failures.labels(name, reason)
        self._deferrals = metrics.evaluator_deferrals.labels(name)
        self._seconds = metrics.evaluator_batch_seconds.labels(name)

    @property
    def batch_size(self) -> int:
        return min(self._batch_size, self._runner.info.max_batch_size or self._batch_size)

    def submit(self, job: Job) -> None:
        self._queue.add(job)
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
        if len(self._in_flight) >= self._runner.slots or any(b.alone for b in self._in_flight):
            return False
        return bool(self._retries or self._queue.first())

    async def _send_next(self) -> None:
        try:
            await self._runner.ready()
        except Exception as error:
            parts = [part for batch in self._retries for part in batch.parts]
            self._retries.clear()
            while job := self._queue.first():
                job.take(part := job.peek(len(job.queued)))
                parts.append((job, part))
            self._count_failure(parts, error)
            self._fail(parts, error)
            return
        if self._can_send():
            batch = self._retries.popleft() if self._retries else self._fill()
            self._in_flight[batch] = asyncio.create_task(self._send(batch))

    def _fill(self) -> _Batch:
        parts: list[_Part] = []
        most = room = self.batch_size
        candidates = _MAX_BATCH_CANDIDATES
        while room and candidates > 0 and (job := self._queue.first()):
            places = job.peek(most + 1)
            if room < len(places) <= most and room <= (1 - _FULL_ENOUGH) * most:
                break
            sizes = job.calls.sizes.take(places[:room]).cumsum()
            job.take(places := places[: min(int(sizes.searchsorted(candidates)) + 1, room)])
            self._queue.advance(len(places))
            parts.append((job, places))
            room, candidates = room - len(places), candidates - sizes[len(places) - 1]
        return _Batch(parts)

    async def _send(self, batch: _Batch) -> None:
        parts, info = batch.parts, self._runner.info
        try:
            for job, places in parts:
                if job.calls.info != info:
                    job.fail(places, UnavailableError(f"{job.calls.info.label} has been replaced"))
            paid = await asyncio.gather(*itertools.starmap(self._pay, parts))
            if parts := list(itertools.compress(parts, paid)):
                await self._deliver(parts, await self._exchange(parts))
        except Exception as error:
            for job, places in parts:
                self._count(job.calls, places, len(places))
            self.is_quick = False
            self._count_failure(parts, error)
            self._retry_or_fail(parts, error, batch.alone)
        finally:
            del self._in_flight[batch]
            self._changed.set()

    async def _pay(self, job: Job, places: Indexes) -> bool:
        """Charges for calls that are about to be made. If it cannot, their owner fails.

        A distant budget is charged for several batches at once, so that the evaluator waits for
        it only a tenth of the time.
        """
        ahead = int(self._calls_per_second * min(10 * job.charge_seconds, _MOST_PAID_AHEAD_SECONDS))
        try:
            if job.wants(places):
                await job.pay(places, ahead - ahead % self.batch_size)
                return True
        except Exception as error:
            job.fail(places, error)
        job.finish(places)
        return False

    async def _exchange(self, parts: list[_Part]) -> Answers:
        work = sum(job.calls.work * len(places) for job, places in parts)
        calls = await offload.at_once(
            work, lambda: [each for job, places in parts for each in job.calls.build(places)]
        )
        answers = await self._runner.run(calls, parts[0][0].calls.info)
        self._seconds.observe(answers.seconds)
        size = min(len(answers.numbers) + _OVERHEAD_CALLS, self.batch_size)
        self.is_quick = answers.seconds < size * _QUICK_CALL_SECONDS and not answers.deferred
        pace = len(answers.numbers) / max(answers.seconds, 1e-6)
        self._calls_per_second = 0.0 if answers.deferred else pace
        return answers

    async def _deliver(self, parts: list[_Part], answers: Answers) -> None:
        failures = _failures(answers)
        deferred, failed = np.zeros((2, len(answers.numbers)), bool)
        deferred[list(answers.deferred)] = failed[list(failures)] = True
        self._deferrals.inc(len(answers.deferred))
        end = 0
        for job, places in parts:
            rows, end = slice(end, end + len(places)), end + len(places)
            good = ~(deferred[rows] | failed[rows])
            if good.any():
                job.answers.append((places[good], answers.numbers[rows][good]))
            for row in np.flatnonzero(failed[rows]).tolist():
                failure = failures[rows.start + row]
                metrics.evaluator_failures.labels(self._name, failure.reason).inc()
                job.fail(places, self._as_error(failure))
            if len(turned_away := places[deferred[rows]]):
                await job.reservation.refund(len(turned_away))
                job.queue(turned_away)
                self._queue.add_first(job)
            self._count(job.calls, places, len(places) - len(turned_away))
            job.finish(places)

    def _retry_or_fail(self, parts: list[_Part], error: Exception, alone: int) -> None:
        """Asks again group by group, unless it is already plain which group is at fault."""
        in_doubt = isinstance(error, BatchFailure) and error.crowded and alone < _TRIES_ALONE
        if in_doubt or (isinstance(error, BatchFailure) and len(parts) > 1):
            self._retries.extend(_Batch([part], alone + in_doubt) for part in parts)
        else:
            self._fail(parts, error)

    def _fail(self, parts: list[_Part], error: Exception) -> None:
        for job, places in parts:
            job.fail(places, self._as_error(error))
            job.finish(places)

    def _count(self, calls: CallSet, places: Indexes, made: int) -> None:
        request = calls.owner(places)
        request.calls += made
        metrics.count_calls(calls.backend, self._name, request.run, made)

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
