"""Gets one request's answers: from the store, from other requests, or from the evaluator."""

from __future__ import annotations

import asyncio
import itertools
import random
import statistics
import struct
import time
import uuid
from collections.abc import Callable, Sequence

from casi.errors import BudgetError
from casi_server.evaluators.dispatch import Dispatcher
from casi_server.evaluators.orders import Order
from casi_server.evaluators.questions import Question
from casi_server.store.contract import LEASE_SECONDS, Claim, Reservation, Store, Tier

_RENEW_SECONDS = LEASE_SECONDS / 3
_POLL_SECONDS = (0.002, 0.25)  # within these, a quarter of the time waited so far


class Inquiry:
    """`vet` sees answers as they are found, and may raise to end the inquiry."""

    def __init__(
        self,
        questions: Sequence[Question],
        order: Order,
        *,
        store: Store,
        tier: Tier,
        dispatcher: Dispatcher,
        repeats: int,
        vet: Callable[[Sequence[bytes]], None],
    ) -> None:
        self.found: dict[bytes, bytes] = {}
        self._open = {question.key: question for question in questions}
        self._mine: set[bytes] = set()
        self._samples: dict[bytes, list[list[float]]] = {}
        self._unstored: dict[bytes, bytes] = {}
        self._order = order
        self._store = store
        self._tier = tier
        self._dispatcher = dispatcher
        self._repeats = repeats
        self._vet = vet
        self._owner = uuid.uuid4().hex
        self._begun = self._claimed_at = time.monotonic()

    async def pursue(self, reservation: Reservation) -> None:
        """Fills `found`. If it raises or is cancelled, `wind_up` must follow."""
        self._ask(await self._claim_within_budget(reservation))
        while self._open:
            waiting_on_others = len(self._mine) < len(self._open)
            due = await self._progress(self._pause() if waiting_on_others else _RENEW_SECONDS)
            stored = await self._store_answers()
            if self._order.error:
                raise self._order.error
            self._vet(stored)
            if due and self._open:
                self._ask(await self._claim())

    async def wind_up(self) -> None:
        """Frees what was never sent for others to take, and stores what has been paid for."""
        while True:
            await self._store_answers()
            coming = {question.key for part in self._order.sent for question in part.questions}
            coming.update(question.key for question, _ in self._order.answers)
            if dropped := [key for key in self._open if key not in coming]:
                self._open = {key: self._open[key] for key in self._open if key in coming}
                await self._store.release(self._tier, dropped, self._owner)
            if not self._open:
                return
            if await self._progress(_RENEW_SECONDS):
                self._claimed_at = time.monotonic()
                await self._store.claim(self._tier, list(self._open), self._owner)

    async def _claim_within_budget(self, reservation: Reservation) -> list[Question]:
        """Holds enough for others' pools too, since this request takes over if they are dropped.

        A request that cannot hold that much stands aside, with no claims, until the way is clear.
        """
        while True:
            mine = await self._claim()
            if not self._open:
                return []
            try:
                if await reservation.hold(len(self._open) * self._repeats):
                    return mine
            except BudgetError as refusal:
                if len(mine) == len(self._open) or len(mine) * self._repeats > refusal.calls_left:
                    raise
            if mine:
                await self._store.release(self._tier, [each.key for each in mine], self._owner)
            await asyncio.sleep(self._pause() * random.uniform(0.5, 1.5))

    async def _claim(self) -> list[Question]:
        """Renews leases and collects others' answers. Returns what has newly fallen to us."""
        keys = list(self._open)
        self._claimed_at = time.monotonic()
        claims = await self._store.claim(self._tier, keys, self._owner)
        taken, values = [], {}
        for key, claim in zip(keys, claims, strict=True):
            if isinstance(claim, bytes):
                values[key] = claim
            elif claim is Claim.MINE and key not in self._mine:
                taken.append(self._open[key])
        self._settle(values)
        self._vet(list(values.values()))
        return taken

    def _ask(self, questions: list[Question]) -> None:
        if questions and not self._order.stopped:
            self._mine.update(question.key for question in questions)
            calls = [question for question in questions for _ in range(self._repeats)]
            self._dispatcher.submit(self._order, calls)

    async def _progress(self, interval: float) -> bool:
        """Waits for news of the order, or until the next claim is due. Returns whether it is."""
        due = self._claimed_at + interval
        changed = self._order.changed
        alarm = asyncio.get_running_loop().call_later(due - time.monotonic(), changed.set)
        try:
            await changed.wait()
        finally:
            alarm.cancel()
        changed.clear()
        return time.monotonic() >= due - 0.001  # timers count in whole milliseconds

    def _pause(self) -> float:
        shortest, longest = _POLL_SECONDS
        return min(max((time.monotonic() - self._begun) / 4, shortest), longest)

    async def _store_answers(self) -> list[bytes]:
        """The values that stand. Answers are kept until then, in case this is cancelled."""
        for question, answer in self._order.answers:
            if self._repeats > 1:
                samples = self._samples.setdefault(question.key, [])
                samples.append(answer)
                if len(samples) < self._repeats:
                    continue
                answer = median(self._samples.pop(question.key), self._tier)
            self._unstored[question.key] = struct.pack(f"<{len(answer)}d", *answer)
        self._order.answers.clear()
        if not self._unstored:
            return []
        keys = list(self._unstored)
        standing = await self._store.put(self._tier, keys, list(self._unstored.values()))
        self._unstored.clear()
        self._settle(dict(zip(keys, standing, strict=True)))
        return standing

    def _settle(self, values: dict[bytes, bytes]) -> None:
        self.found.update(values)
        self._mine.difference_update(values)
        for key in values:
            self._open.pop(key, None)


def median(samples: list[list[float]], tier: Tier) -> list[float]:
    """A scorer's numbers each take their own. A pool takes the gains behind its median total."""
    if tier == "candidate":
        return [statistics.median(column) for column in zip(*samples, strict=True)]
    ranked = sorted(samples)
    low, high = ranked[(len(ranked) - 1) // 2], ranked[len(ranked) // 2]
    middle = [(a + b) / 2 for a, b in itertools.zip_longest(low, high, fillvalue=0.0)]
    return middle if len(low) > 1 and len(high) > 1 else middle[:1]
