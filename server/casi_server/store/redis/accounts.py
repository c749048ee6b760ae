"""The budgets in Redis, and this replica's copy of them.

The copy says which runs need no metering, feeds the gauges, and puts back what Redis loses.
"""

from __future__ import annotations

import asyncio
import math
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import structlog

from casi.errors import CasiError
from casi.limits import MAX_CALLS
from casi.results import Budget
from casi_server import metrics
from casi_server.store.redis.gauges import BudgetGauges
from casi_server.store.redis.keys import BUDGET_KEYS, CHANGES, RECEIPTS, RECORDS
from casi_server.store.redis.link import Argument, Link, RedisFault
from casi_server.store.redis.records import Record

log = structlog.get_logger()

REFRESH_SECONDS = 0.2
# A replica trusts for this long that a run has no budget, and `set_total` waits it out.
TRUST_SECONDS = 0.5
POLICY_SECONDS = 60.0
_PAGE = 1000


@dataclass(frozen=True)
class Statement:
    """A budget after a step, and the calls that the step's receipt has charged and holds."""

    budget: Budget
    charged: int
    held: int
    now_ms: int


class Accounts:
    """Its coroutines raise `RedisFault`."""

    def __init__(self, link: Link, default_total: int | None) -> None:
        self._link = link
        self._default_total = default_total
        self._known: dict[str, Record] = {}
        self._unreadable: set[str] = set()
        self._gauges = BudgetGauges()
        self._mark = 0
        self._read_at = -math.inf

    @property
    def ever_read(self) -> bool:
        return self._read_at > -math.inf

    def has_budget(self, run: str) -> bool:
        """As far as this replica knows."""
        total = self._known[run].total if run in self._known else None
        return total is not None or self._default_total is not None or run in self._unreadable

    def surely_unmetered(self, run: str) -> bool:
        return time.monotonic() - self._read_at < TRUST_SECONDS and not self.has_budget(run)

    async def settle(self, run: str, step: Sequence[Argument] = ()) -> Statement:
        """Reads a run's budget, after taking one of the steps that settle.lua knows, if given."""
        known = self._known.get(run)
        statement, restored = await self._settle(run, known, step)
        if restored:
            metrics.budgets_restored.inc()
            total, spent = statement.budget.total, statement.budget.spent
            log.warning("restored a budget that redis had lost", run=run, total=total, spent=spent)
        return statement

    async def replace_total(self, run: str, total: int | None) -> Budget:
        """A total of None deletes the budget."""
        while True:
            # With its time fixed beforehand, a command that arrives late cannot undo a newer total.
            now_ms = (await self.settle(run)).now_ms
            known = self._known.get(run, Record())
            wanted = known.merge(Record(total, set_at=max(now_ms, known.set_at + 1)))
            statement, _ = await self._settle(run, wanted)
            if self._known[run].total == total:  # or else another change came in between
                return statement.budget

    async def wait_for_replicas(self) -> None:
        """Until none can still trust that a run has no budget."""
        await asyncio.sleep(TRUST_SECONDS)

    async def add(self, run: str, calls: int, request_id: str) -> Budget:
        slot = uuid.uuid5(uuid.NAMESPACE_OID, f"{run}\n{request_id}").hex
        statement = await self.settle(run, ("add", slot, calls, MAX_CALLS))
        if statement.budget.total is None:
            raise CasiError(f"run {run!r} has no budget to add to: give it one with `set`")
        if statement.charged != calls:
            raise CasiError(
                f"cannot add {calls} calls to run {run!r}: its total would pass 2**53, or the "
                "request's id has been used for another number of calls"
            )
        return statement.budget

    async def read_all(self) -> list[Budget]:
        await self._compare_all()
        reserved = await self._scan(RECEIPTS, "reserved:*")
        budgets = (
            self._budget(run, record, int(reserved.get(f"reserved:{run}", 0)))
            for run, record in sorted(self._known.items())
            if record.total is not None or record.spent
        )
        return [budget for budget in budgets if budget.total is not None]

    async def refuse_eviction(self) -> None:
        policy = (await self._link.run("policy", [RECORDS])).decode()
        if policy.startswith("allkeys"):
            raise CasiError(
                f"Redis's maxmemory-policy is {policy}, which can evict budgets: "
                "set it to volatile-lru, which evicts only cached values"
            )

    async def refresh(self) -> None:
        started = time.monotonic()
        mark, count, changed = await self._link.run(
            "changes", [RECORDS, CHANGES], [self._mark, _PAGE]
        )
        changed = [(_name(run), text) for run, text in reversed(changed)]
        for run, text in changed:
            self._learn(run, text)
        missed = len(changed) == _PAGE or count != len(self._known) + len(self._unreadable)
        if missed or mark < self._mark:
            await self._compare_all()
            for run, text in changed:  # the newest are to keep their gauges
                self._learn(run, text)
        self._mark, self._read_at = mark, started

    async def refresh_forever(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            with suppress(RedisFault):
                await self.refresh()

    async def watch_policy_forever(self) -> None:
        """Accounts already in force go on under a bad policy, since we restore what it evicts."""
        while True:
            if self._known:
                try:
                    await self.refuse_eviction()
                except CasiError as refusal:
                    log.error("budgets are at risk", error=str(refusal))
                except RedisFault:
                    pass
            await asyncio.sleep(POLICY_SECONDS)

    async def _compare_all(self) -> None:
        """Learns every budget in Redis, and restores those of which it knows less than we do."""
        stored = {run: self._learn(run, text) for run, text in (await self._scan(RECORDS)).items()}
        self._unreadable &= stored.keys()
        for run in [run for run, known in self._known.items() if stored.get(run) != known]:
            await self.settle(run)

    async def _scan(self, key: str, pattern: str = "*") -> dict[str, bytes]:
        fields: dict[str, bytes] = {}
        cursor = 0
        while True:
            cursor, page = await self._link.command(
                "HSCAN", key, cursor, "MATCH", pattern, "COUNT", _PAGE
            )
            fields |= {_name(field): value for field, value in page.items()}
            if cursor == 0:
                return fields

    async def _settle(
        self, run: str, known: Record | None, step: Sequence[Argument] = ()
    ) -> tuple[Statement, bool]:
        default = "" if self._default_total is None else self._default_total
        now_ms, text, reserved, was_behind, charged, held = await self._link.run(
            "settle", BUDGET_KEYS, [run, str(known or ""), default, *step]
        )
        record = self._learn(run, text) if text else None
        budget = self._budget(run, record or Record(), reserved)
        return Statement(budget, charged, held, now_ms), bool(was_behind)

    def _learn(self, run: str, text: bytes) -> Record | None:
        record = Record.parse(text)
        if record is not None:
            self._unreadable.discard(run)
            self._known[run] = known = self._known.get(run, record).merge(record)
            if known.deleted and not known.spent:
                self._gauges.hide(run)
            else:
                self._gauges.show(self._budget(run, known))
        elif run not in self._known:
            self._unreadable.add(run)
        return record

    def _budget(self, run: str, record: Record, reserved: int = 0) -> Budget:
        total = self._default_total if record.total is None else record.total
        return Budget(run, total, record.spent, reserved)


def _name(field: bytes) -> str:
    return field.decode(errors="replace")
