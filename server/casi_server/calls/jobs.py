"""The calls that one group needs, and their progress through the evaluator."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from casi.evaluators.calls import Calls
from casi_server.credit.subsets import Floats, Indexes
from casi_server.requests import Request
from casi_server.runners.base import EvaluatorInfo
from casi_server.store.budgets import Reservation
from casi_server.store.cache import Ids, Page, Rows


@dataclass(frozen=True, slots=True)
class CallSet:
    """A group's distinct pools, or candidates to score. They take up memory only when built."""

    info: EvaluatorInfo
    page: Page
    ids: Ids
    sizes: Indexes
    """How many candidates each sends."""
    build: Callable[[Indexes], list[Calls]]
    """The calls at some places of `ids`, in that order."""
    work: int
    """Of building one."""
    keep: int | None
    """How many of an answer's numbers the group reads, if not all."""


class Job:
    """Calls wait in `queued`, and end in `answers` or `error`. Each is a place in the `CallSet`."""

    reservation: Reservation
    """Open while there are calls queued or sent."""

    def __init__(self, calls: CallSet, request: Request, backend: str) -> None:
        self.calls = calls
        self.request = request
        self.backend = backend
        self.rows = Rows(len(calls.ids), calls.keep)
        self.claimed = 0
        self.queued = np.empty(0, np.intp)
        self.answers: list[tuple[Indexes, Floats]] = []
        self.error: Exception | None = None
        self.stopped = False
        self._sent = 0
        self._changed = asyncio.Event()

    def queue(self, places: Indexes) -> None:
        if not self.stopped:
            self.queued = np.concatenate([places, self.queued])

    def take(self, count: int) -> Indexes:
        """The next calls, which must be handed back to `finish`."""
        places, self.queued = self.queued[:count], self.queued[count:]
        self._sent += len(places)
        return places

    def finish(self, places: Indexes) -> None:
        self._sent -= len(places)
        self._changed.set()

    def stop(self, error: Exception | None = None) -> None:
        """Spends no more. Calls that are on their way still bring their answers."""
        self.error = self.error or error
        self.stopped = True
        self.queued = self.queued[:0]
        self._changed.set()

    async def next_answers(self) -> list[tuple[Indexes, Floats]]:
        """Empty once no more can come."""
        while not self.answers and (self._sent or len(self.queued)):
            self._changed.clear()
            await self._changed.wait()
        answers, self.answers = self.answers, []
        return answers
