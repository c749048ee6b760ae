"""Lets one task of this process work on an id at a time, so that only the first pays for it."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from casi_server.store.cache import Ids


class SingleFlight:
    """Goes by the first half of an id. Two that share it by chance only take turns."""

    def __init__(self) -> None:
        self._flights: dict[int, asyncio.Event] = {}

    def free(self, ids: Ids) -> NDArray[np.bool_]:
        halves = ids[:, 0].tolist()
        if self._flights.keys().isdisjoint(halves):
            return np.ones(len(halves), bool)
        return ~np.fromiter(map(self._flights.__contains__, halves), bool, len(halves))

    async def wait(self, ids: Ids) -> None:
        """Returns at a moment when all of them are free."""
        while flight := next(filter(None, map(self._flights.get, ids[:, 0].tolist())), None):
            await flight.wait()

    @contextmanager
    def holding(self, ids: Ids) -> Iterator[None]:
        """For ids that are free."""
        over = asyncio.Event()
        held = dict.fromkeys(ids[:, 0].tolist(), over)
        self._flights.update(held)
        try:
            yield
        finally:
            for half in held:
                del self._flights[half]
            over.set()
