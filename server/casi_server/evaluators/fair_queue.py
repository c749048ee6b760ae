"""Decides whose calls go next, by weighted fair queueing.

Each errand is given the time at which it would end if every stream had an equal share of the
evaluator, and the earliest goes first. So a stream's groups end in order, groups end one after
another and not all at the last moment, and a small group passes a huge one without starving it.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from casi_server.evaluators.calls import Errand


class FairQueue:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Errand]] = []
        self._arrivals = itertools.count()
        self._now = 0.0  # in calls of one stream's share
        self._last_ends: dict[object, float] = {}
        self._waiting: Counter[object] = Counter()

    def add(self, errand: Errand) -> None:
        stream = errand.stream
        end = max(self._last_ends.get(stream, 0.0), self._now) + len(errand.queued)
        self._last_ends[stream] = end
        self._push(end, errand)

    def add_first(self, errand: Errand) -> None:
        """For an errand whose turn had come, and whose calls were turned away."""
        self._push(self._now, errand)

    def first(self) -> Errand | None:
        """The errand whose turn it is, for as long as it is waiting."""
        while self._heap and not self._heap[0][2].is_waiting:
            stream = heapq.heappop(self._heap)[2].stream
            self._waiting[stream] -= 1
            if not self._waiting[stream]:
                del self._waiting[stream]
                self._last_ends.pop(stream, None)
        return self._heap[0][2] if self._heap else None

    def advance(self, calls: int) -> None:
        """Notes that the first errand was served so many calls."""
        self._now += calls / len(self._waiting)

    def _push(self, end: float, errand: Errand) -> None:
        self._waiting[errand.stream] += 1
        heapq.heappush(self._heap, (end, next(self._arrivals), errand))


class Lookahead:
    """Lets a stream's groups in by turns, while those that are in have fewer than `limit` calls."""

    def __init__(self, limit: int) -> None:
        self._free = limit
        self._freed = asyncio.Event()
        self._line = asyncio.Lock()

    @asynccontextmanager
    async def admitting(self, calls: int) -> AsyncIterator[None]:
        async with self._line:
            while self._free <= 0:
                self._freed.clear()
                await self._freed.wait()
            self._free -= calls
        try:
            yield
        finally:
            self._free += calls
            self._freed.set()
