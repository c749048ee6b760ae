"""The calls that a batch of groups needs, and their progress through the evaluator."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from casi.credit.subsets import Floats, Indexes
from casi.plugins.calls import Calls
from casi.plugins.runners.base import EvaluatorInfo
from casi_server.requests import Request
from casi_server.store.budgets import Reservation
from casi_server.store.cache import Keys, Rows

_GATHERING_SECONDS = 0.05  # answers wait this long for more, to be stored with one command


@dataclass(frozen=True, slots=True)
class CallSet:
    """Distinct pools, or candidates to score, of some groups of one run and one stream.

    A call is a place in these arrays, and takes up memory only when it is built.
    """

    info: EvaluatorInfo
    backend: str
    requests: Sequence[Request]
    owners: Indexes
    """Ascending. The first request that needs each call, which pays for it and fails with it."""
    keys: Keys
    sizes: Indexes
    """How many candidates each sends."""
    build: Callable[[Indexes], list[Calls]]
    """The calls at some places, all of one owner, in that order."""
    work: int
    """Of building one."""
    keep: int | None
    """How many of an answer's numbers are read, if not all."""

    def owner(self, places: Indexes) -> Request:
        return self.requests[int(self.owners[places[0]])]


class Job:
    """Calls wait in `queued`, travel in parts of one owner, and end in `answers` or `errors`."""

    reservation: Reservation
    """Open while there are calls queued or sent."""

    def __init__(self, calls: CallSet) -> None:
        self.calls = calls
        self.stream = calls.requests[0].stream
        self.rows = Rows(len(calls.keys), calls.keep)
        self.claimed = 0
        self.charge_seconds = 0.0
        """How long the run's budget takes to answer."""
        self.queued = np.empty(0, np.intp)
        self.answers: list[tuple[Indexes, Floats]] = []
        self.errors: dict[Request, Exception] = {}
        self._cancelled = False
        self._sent = self._paid_ahead = 0
        self._paying = asyncio.Lock()
        self._answered, self._ended = asyncio.Event(), asyncio.Event()

    def wants(self, part: Indexes) -> bool:
        return not (self._cancelled or self.calls.owner(part) in self.errors)

    def queue(self, places: Indexes) -> None:
        if self.wants(places):
            self.queued = np.concatenate([places, self.queued])
            self._ended.clear()

    def peek(self, most: int) -> Indexes:
        """The first calls that are queued, for as long as they have one owner."""
        owners = self.calls.owners.take(self.queued[:most])
        return self.queued[: (owners != owners[0]).argmax() or most]

    def take(self, part: Indexes) -> None:
        """Starts on calls from `peek`, which must be handed back to `finish`."""
        self.queued = self.queued[len(part) :]
        self._sent += len(part)

    async def pay(self, part: Indexes, ahead: int) -> None:
        """If it must ask the budget, it pays for up to `ahead` of the queued calls too."""
        async with self._paying:
            if len(part) > self._paid_ahead:
                due = len(part) - self._paid_ahead + min(ahead, len(self.queued))
                await self.reservation.charge(due)
                self._paid_ahead += due
            self._paid_ahead -= len(part)

    async def refund_unmade(self) -> None:
        """For when no more answers can come."""
        if unmade := self._paid_ahead:
            self._paid_ahead = 0
            await self.reservation.refund(unmade)

    def finish(self, part: Indexes) -> None:
        self._sent -= len(part)
        self._notify()

    def fail(self, part: Indexes, error: Exception) -> None:
        """Spends no more on the part's owner. Calls on their way still bring their answers."""
        self.errors.setdefault(self.calls.owner(part), error)
        owners = self.calls.owners
        self.queued = self.queued[owners.take(self.queued) != owners[part[0]]]

    def cancel(self) -> None:
        self._cancelled = True
        self.queued = self.queued[:0]
        self._notify()

    async def next_answers(self) -> list[tuple[Indexes, Floats]]:
        """Empty once no more can come."""
        self._answered.clear()
        self._notify()
        await self._answered.wait()
        if not self._ended.is_set():
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._ended.wait(), _GATHERING_SECONDS)
        answers, self.answers = self.answers, []
        return answers

    def _notify(self) -> None:
        if not (self._sent or len(self.queued)):
            self._ended.set()
        if self.answers or self._ended.is_set():
            self._answered.set()
