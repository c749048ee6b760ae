"""Budgets: a group pays for its calls before they are sent, and gets back what it did not use.

The records are in Redis, and budget.lua has their format and every rule for changing them. Each
replica keeps a copy, which feeds the gauges, says which runs may go on while Redis is away, and
puts back what Redis loses. A team's cap is one more record, named TEAM/, which all its runs pay.
"""

from __future__ import annotations

import asyncio
import math
import re
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from importlib.resources import files
from operator import methodcaller
from typing import TYPE_CHECKING

import structlog

from casi.errors import BudgetError, CasiError, InvalidInputError, UnavailableError
from casi.results import Budget
from casi_server import metrics

if TYPE_CHECKING:
    from casi_server.store.connection import RedisConnection

log = structlog.get_logger()

NEEDS_REDIS = "budgets and teams' caps need Redis: start casi-server with --redis-url"
POLL_SECONDS, POLICY_SECONDS = 0.2, 60.0
_PAYMENT_SECONDS, _ADDITION_SECONDS = 3600, 86_400  # how long their receipts are kept
_PAGE = 1000

_PREFIX = "casi:{budgets}:1:"
RECORDS = f"{_PREFIX}records"
_RECORD = re.compile(rb"(-|\d{1,20}) (\d{1,20}) (\d{1,20}) (\d{1,20})")
_NO_RECORD = b"- 0 0 0"
_SCRIPT = (files(__package__) / "budget.lua").read_bytes()
# Hosted services often forbid CONFIG, and seldom INFO. A script reaches the node that has the key.
_POLICY_SCRIPT = b"""local info = redis.pcall('INFO', 'memory')
return type(info) == 'string' and string.match(info, 'maxmemory_policy:(%S+)') or ''"""


@dataclass(eq=False)
class _Entry:
    """Some calls and the budget that they concern. A payment and its refund are one entry."""

    name: str
    calls: int = 0
    receipt: int = 0
    """0 until Redis has answered."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    refund_by: float = math.inf


@dataclass
class Bill:
    """What some groups of one run have paid. Whoever makes the calls adds them to `made`."""

    run: str
    costly: bool
    made: int = 0
    payments: list[_Entry] = field(default_factory=list)


class Budgets:
    """Without Redis no run has one: it would be reset by a restart and unseen by other replicas."""

    def __init__(
        self,
        redis: RedisConnection | None,
        default: int | None,
        caps: Callable[[], Mapping[str, int | None]],
    ) -> None:
        """`caps` gives every team. One with no cap has `default`, or renaming would get it more."""
        self._redis = redis
        self._default = default
        self._teams = caps
        self._copy: dict[str, bytes] = {}
        self._ever_read = False
        self._refunds: set[_Entry] = set()
        if redis is None and self.has_limits:
            raise InvalidInputError(NEEDS_REDIS)

    @property
    def has_limits(self) -> bool:
        """Whether the server's own settings meter any run."""
        return self._default is not None or bool(self._caps())

    @asynccontextmanager
    async def paying(self, run: str, calls: int, *, costly: bool = True) -> AsyncIterator[Bill]:
        """Pays for all the calls or raises, and in the end refunds those that were not made.

        A replica that has never reached Redis cannot know which runs have a budget. It then refuses
        `costly` calls (a user's evaluator), and lets the others (the built-in one) go on.
        """
        bill = Bill(run, costly)
        try:
            await self.pay(bill, calls)
            yield bill
        finally:
            unpaid = defaultdict[str, int](lambda: bill.made)
            for payment in bill.payments:
                if payment.receipt:
                    used = min(payment.calls, unpaid[payment.name])
                    unpaid[payment.name] -= used
                    payment.calls -= used
                payment.refund_by = time.monotonic() + _PAYMENT_SECONDS
            self._refunds.update(owed := [each for each in bill.payments if each.calls])
            await self._refund(owed)

    async def pay(self, bill: Bill, calls: int) -> None:
        """For more calls. Raises `BudgetError`, or `UnavailableError` if the budget is away."""
        cap = "".join(bill.run.partition("/")[:2])
        if calls and self._redis is not None:
            await self._pay(bill, _Entry(bill.run, calls))
        if calls and cap in self._caps():
            await self._pay(bill, _Entry(cap, calls))

    async def budget(self, run: str) -> Budget:
        return Budget(run, None) if self._redis is None else (await self._step(_Entry(run)))[0]

    async def list_all(self) -> list[Budget]:
        """The caps, and the runs that have their own total or have spent, in order of name."""
        if self._redis is not None:
            await self.refresh()
        names = sorted({*self._copy, *self._caps()})
        return [budget for name in names if (budget := self._listed(name))]

    async def set_total(self, run: str, total: int) -> Budget:
        self._refuse_cap(run)
        await self.refuse_eviction()
        return (await self._step(_Entry(run, total), "set"))[0]

    async def delete(self, run: str) -> Budget:
        """Forgets the run's total and its spending."""
        return (await self._step(_Entry(run), "delete"))[0]

    async def add(self, run: str, calls: int, request_id: str) -> Budget:
        """Raises the run's total, once for each `request_id`."""
        self._refuse_cap(run)
        receipt_id = uuid.uuid5(uuid.NAMESPACE_OID, f"{run}\n{request_id}").hex
        budget, added = await self._step(_Entry(run, calls, id=receipt_id), "add")
        if budget.total is None:
            raise CasiError(f"run {run!r} has no budget to add to: give it one with `set`")
        if added != calls:
            raise CasiError(
                f"cannot add {calls} calls to run {run!r}: its total would pass 2**53, or the "
                "request's id has been used for another number of calls"
            )
        return budget

    async def refuse_eviction(self) -> None:
        policy = (await self._connection.run(_POLICY_SCRIPT, ([RECORDS], [])))[0].decode()
        if policy.startswith("allkeys"):
            raise InvalidInputError(
                f"Redis's maxmemory-policy is {policy}, which can evict budgets: "
                "set it to volatile-lru, which evicts only cached values"
            )

    async def refresh(self) -> None:
        """Copies every record, and restores those of which Redis knows less than we do."""
        stored: dict[str, bytes] = {}
        cursor = None
        while cursor != 0:
            scan = methodcaller("hscan", RECORDS, cursor or 0, count=_PAGE)
            cursor, page = await self._connection.call([RECORDS], scan)
            stored |= {name.decode(errors="replace"): text for name, text in page.items()}
        self._ever_read = True
        names = {**self._copy, **stored}
        changed = [(n, t) for n in names if (t := stored.get(n, _NO_RECORD)) != self._copy.get(n)]
        for name, text in sorted(changed, key=lambda each: _counts(each[1])):  # the newest last
            if not self._learn(name, text):
                await self._step(_Entry(name))

    async def refresh_forever(self) -> None:
        """Budgets go on under a policy that evicts them, since we restore what it evicts."""
        checked_at, caps = -math.inf, dict[str, int]()
        while True:
            await asyncio.sleep(POLL_SECONDS * (1 + len(self._copy) // _PAGE))
            before, caps = caps, self._caps()
            for name in {name for name, _ in before.items() ^ caps.items()}:
                log.warning("cap set", run=name, total=caps.get(name), caller="the teams file")
                metrics.show_budget(name, self._listed(name))
            try:
                await self.refresh()
                await self._refund(list(self._refunds))
                if self._copy and time.monotonic() > checked_at + POLICY_SECONDS:
                    checked_at = time.monotonic()
                    await self.refuse_eviction()
            except UnavailableError:
                pass
            except InvalidInputError as refusal:
                log.error("budgets are at risk", error=str(refusal))

    @property
    def _connection(self) -> RedisConnection:
        if self._redis is None:
            raise CasiError(NEEDS_REDIS)
        return self._redis

    async def _pay(self, bill: Bill, payment: _Entry) -> None:
        name, calls, was_up = payment.name, payment.calls, self._connection.is_up
        bill.payments.append(payment)
        try:
            budget, payment.receipt = await self._step(payment, "pay")
        except UnavailableError:
            payment.calls = calls if was_up else 0  # if it was sent, Redis may have taken it
            known = self._budget(name, self._copy.get(name, _NO_RECORD))
            if known is None or known.total is not None or (bill.costly and not self._ever_read):
                raise
            return
        if payment.receipt > 0:
            return
        payment.calls = 0
        if (left := budget.remaining) is not None:
            who, remedy = f"run {name!r}", "raise its total with `casi budget add`"
            if name in self._caps():
                who, remedy = f"team {name[:-1]!r}", "raise its `cap` in the server's teams file"
            message = f"{who} needs {calls} evaluator calls and has {left} left: {remedy}"
            raise BudgetError(message, calls, left)

    async def _refund(self, payments: list[_Entry]) -> None:
        """One that fails is tried again for as long as its receipt stops it counting twice."""
        for payment in payments:
            with suppress(UnavailableError):
                if time.monotonic() < payment.refund_by:
                    await self._step(payment, "refund")
                self._refunds.discard(payment)

    async def _step(self, entry: _Entry, action: str = "read") -> tuple[Budget, int]:
        """Runs budget.lua. Returns the budget after the action, and the receipt."""
        name, default = entry.name, self._default_for(entry.name)
        keys = [RECORDS, f"{_PREFIX}deletions", f"{_PREFIX}receipt:{entry.id}"]
        record = [name, self._copy.get(name, b""), "" if default is None else default]
        seconds = _ADDITION_SECONDS if action == "add" else _PAYMENT_SECONDS
        try:
            ((text, receipt, was_behind),) = await self._connection.run(
                _SCRIPT, (keys, [*record, action, entry.calls, entry.receipt, seconds])
            )
        except UnavailableError as fault:
            raise UnavailableError(f"cannot reach the budget of run {name!r}: {fault}") from None
        self._learn(name, text)
        budget = self._budget(name, text)
        assert budget is not None
        if was_behind:
            metrics.budgets_restored.inc()
            figures = {"run": name, "total": budget.total, "spent": budget.spent}
            log.warning("restored a budget that redis had lost", **figures)
        return budget, receipt

    def _learn(self, name: str, text: bytes) -> bool:
        """Takes a record into the copy, unless the copy knows more."""
        known = self._copy.get(name, _NO_RECORD)
        if any(map(int.__lt__, _counts(text), _counts(known))):
            return False
        if text != known:
            self._copy[name] = text
            metrics.show_budget(name, self._listed(name))
        return True

    def _listed(self, name: str) -> Budget | None:
        text = self._copy.get(name, _NO_RECORD)
        budget = self._budget(name, text)
        if budget is None or budget.total is None:
            return None
        is_untouched = text.startswith(b"-") and not budget.spent and name not in self._caps()
        return None if is_untouched else budget

    def _budget(self, name: str, text: bytes) -> Budget | None:
        """None if the record is unreadable."""
        if not (record := _RECORD.fullmatch(text)):
            return None
        total = self._default_for(name) if record[1] == b"-" else int(record[1])
        return Budget(name, total, int(record[3]) - int(record[4]))

    def _default_for(self, name: str) -> int | None:
        return self._caps().get(name, self._default)

    def _caps(self) -> dict[str, int]:
        """By the record's name, TEAM/."""
        caps = {team: self._default if cap is None else cap for team, cap in self._teams().items()}
        return {f"{team}/": cap for team, cap in caps.items() if cap is not None}

    def _refuse_cap(self, name: str) -> None:
        if name.endswith("/") and name[:-1] in self._teams():
            raise CasiError(f"{name!r} is a team's cap: change it in the server's teams file")


def _counts(text: bytes) -> tuple[int, ...]:
    """The three fields that only grow. An unreadable record has none."""
    record = _RECORD.fullmatch(text)
    return tuple(map(int, record.groups()[1:])) if record else (0, 0, 0)
