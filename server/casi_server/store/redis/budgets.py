"""Reservations on the budgets in Redis."""

from __future__ import annotations

import asyncio
import itertools
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from casi.errors import BudgetError, UnavailableError
from casi.results import Budget
from casi_server.store.redis.accounts import Accounts, Statement
from casi_server.store.redis.link import Link, RedisFault, in_background

# How long a hold outlives its replica.
HOLD_SECONDS = 10.0
TEND_SECONDS = 1.0

_steps = itertools.count(1)


class RedisReservation:
    """Each step tells Redis the calls that this reservation has charged and holds, in all."""

    def __init__(self, accounts: Accounts, run: str, slot: str, costly: bool) -> None:
        self.slot = slot
        self.ended = False
        self._accounts = accounts
        self._run = run
        self._costly = costly
        self._first_step = next(_steps)
        self._turn = asyncio.Lock()
        self._charged = self._held = 0
        self._in_doubt = False  # whether the last step went unanswered
        self._renew_at = 0.0

    @property
    def settled(self) -> bool:
        """Whether Redis holds nothing for it, and has charged just the calls that were made."""
        return not self._held and not self._in_doubt

    async def hold(self, calls: int) -> bool:
        if self._is_free(calls or self._held):
            return True
        async with self._turn:
            statement = await self._ask(self._charged, calls)
        if statement is None:
            return True
        if calls > (left := statement.budget.remaining or 0):
            raise self._too_few(calls, left)
        return statement.held == calls

    async def charge(self, calls: int) -> None:
        if self._is_free(calls):
            return
        async with self._turn:
            charged, held = self._charged + calls, max(self._held - calls, 0)
            statement = await self._ask(charged, held)
        if statement is not None and statement.charged != charged:
            others = statement.budget.reserved - statement.held
            raise self._too_few(calls + held, max((statement.budget.remaining or 0) - others, 0))

    async def refund(self, calls: int) -> None:
        async with self._turn:
            if calls := min(calls, self._charged):
                self._charged, self._held = self._charged - calls, self._held + calls
                self._in_doubt = True
        await self.restate()

    async def restate(self) -> None:
        """Renews the hold, or frees it after the end, and takes back an unanswered charge."""
        async with self._turn:
            due = self.ended or self._in_doubt or time.monotonic() > self._renew_at
            if due and not self.settled:
                with suppress(RedisFault):
                    await self._step(self._charged, 0 if self.ended else self._held)

    def _is_free(self, calls: int) -> bool:
        assert not self.ended, "its slot may be another reservation's by now"
        return not calls or self._accounts.surely_unmetered(self._run)

    async def _ask(self, charged: int, held: int) -> Statement | None:
        """None if the run has no budget."""
        try:
            statement = await self._step(charged, held)
        except RedisFault as fault:
            unknown = self._costly and not self._accounts.ever_read
            if unknown or self._accounts.has_budget(self._run):
                raise UnavailableError(
                    f"cannot reach the budget of run {self._run!r} in Redis ({fault})"
                ) from fault
            return None
        return None if statement.budget.total is None else statement

    async def _step(self, charged: int, held: int) -> Statement:
        was_in_doubt, self._in_doubt = self._in_doubt, True
        counts = (self._charged, charged, held, round(HOLD_SECONDS * 1000))
        step = ("step", self.slot, self._first_step, next(_steps), *counts)
        try:
            statement = await self._accounts.settle(self._run, step)
        except RedisFault as fault:
            self._in_doubt = was_in_doubt or fault.in_doubt
            raise
        self._renew_at = time.monotonic() + HOLD_SECONDS / 4
        if (statement.charged, statement.held) == (charged, held):
            self._charged, self._held = charged, held
        elif statement.budget.total is None:
            self._held = 0
        self._in_doubt = statement.budget.total is not None and statement.charged != self._charged
        return statement

    def _too_few(self, needed: int, left: int) -> BudgetError:
        return BudgetError(
            f"run {self._run!r} needs {needed} evaluator calls and has {left} left: "
            "raise its total with `casi budget add`",
            needed,
            left,
        )


class RedisBudgets:
    """A `Budgets` that all replicas share."""

    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts
        self._open: set[RedisReservation] = set()
        # Redis keeps a receipt for each slot. Reusing them bounds the receipts by our concurrency.
        self._free_slots: list[str] = []

    @asynccontextmanager
    async def reservation(
        self, run: str, *, costly: bool = True
    ) -> AsyncIterator[RedisReservation]:
        slot = self._free_slots.pop() if self._free_slots else uuid.uuid4().hex
        reservation = RedisReservation(self._accounts, run, slot, costly)
        self._open.add(reservation)
        try:
            yield reservation
        finally:
            reservation.ended = True
            await self._tend(reservation)

    async def set_total(self, run: str, total: int) -> Budget:
        with _reaching_redis():
            await self._accounts.refuse_eviction()
            await self._accounts.replace_total(run, total)
            await self._accounts.wait_for_replicas()
            return (await self._accounts.settle(run)).budget

    async def add(self, run: str, calls: int, request_id: str) -> Budget:
        with _reaching_redis():
            return await self._accounts.add(run, calls, request_id)

    async def delete(self, run: str) -> Budget:
        with _reaching_redis():
            return await self._accounts.replace_total(run, None)

    async def budget(self, run: str) -> Budget:
        with _reaching_redis():
            return (await self._accounts.settle(run)).budget

    async def list_all(self) -> list[Budget]:
        with _reaching_redis():
            return await self._accounts.read_all()

    async def tend_forever(self) -> None:
        while True:
            await asyncio.sleep(TEND_SECONDS)
            await asyncio.gather(*map(self._tend, self._open))

    async def _tend(self, reservation: RedisReservation) -> None:
        """A reservation that has ended stays open until Redis has heard so."""
        await reservation.restate()
        if reservation.ended and reservation.settled and reservation in self._open:
            self._open.remove(reservation)
            self._free_slots.append(reservation.slot)


@contextmanager
def _reaching_redis() -> Iterator[None]:
    try:
        yield
    except RedisFault as fault:
        raise UnavailableError(f"cannot reach the budgets in Redis ({fault})") from fault


@asynccontextmanager
async def open_budgets(link: Link, default_total: int | None) -> AsyncIterator[RedisBudgets]:
    accounts = Accounts(link, default_total)
    with suppress(RedisFault):  # it is read as soon as Redis is there
        if default_total is not None:
            await accounts.refuse_eviction()
        await accounts.refresh()
    budgets = RedisBudgets(accounts)
    loops = accounts.refresh_forever(), accounts.watch_policy_forever(), budgets.tend_forever()
    async with in_background(*loops):
        yield budgets
