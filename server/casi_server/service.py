"""A group's way through the server. Nothing here knows how it arrived."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

import numpy as np
import structlog

from casi.errors import BudgetError, CasiError, EvaluatorError, InvalidInputError, UnavailableError
from casi.v1 import credit_pb2 as pb
from casi_server import checks, metrics, responses
from casi_server.batches import Batch, gather, plan_batch, workload_of
from casi_server.cpu import LIGHT_WORK, Cpu
from casi_server.credit.outcomes import credit, shape
from casi_server.credit.plans import Plan
from casi_server.credit.rules import OptionsInForce
from casi_server.credit.subsets import Indexes
from casi_server.evaluators import builtin
from casi_server.evaluators.oracle import Oracle
from casi_server.evaluators.pooled import PooledEvaluator
from casi_server.evaluators.questions import Identity
from casi_server.evaluators.scored import Scorer
from casi_server.requests.parsing import labels_of
from casi_server.requests.reader import Reader, Request
from casi_server.snapshot_cache import Lookup, SnapshotCache
from casi_server.store.storage import Storage

log = structlog.get_logger()

_STATUSES: dict[type[CasiError], str] = {
    InvalidInputError: "invalid",
    EvaluatorError: "evaluator",
    BudgetError: "budget",
    UnavailableError: "unavailable",
}


class Evaluator(Protocol):
    """Values plans. Calls are counted for each request of the batch."""

    async def price(self, batch: Batch, plans: list[Plan]) -> Indexes: ...

    async def evaluate(self, batch: Batch, lookup: Lookup) -> Indexes:
        """Fills in what the lookup is missing."""


class Service:
    def __init__(
        self,
        defaults: OptionsInForce,
        storage: Storage,
        *,
        evaluator: Oracle | None = None,
        scorer: Oracle | None = None,
    ) -> None:
        self.ledger = storage.ledger
        self._cache = SnapshotCache(storage.store, exclusive=not (evaluator or scorer))
        self._defaults = defaults
        self._cpu = Cpu()
        self._oracle = evaluator or scorer
        self._built_in = evaluator is None
        self._scorer = scorer and Scorer(scorer, self.ledger, self._cpu)
        self._evaluator: Evaluator = (
            PooledEvaluator(evaluator, self.ledger, self._cpu)
            if evaluator
            else builtin.BuiltInEvaluator(self.ledger, self._cpu, counted=scorer is None)
        )

    async def describe(self) -> pb.DescribeResponse:
        return pb.DescribeResponse(
            defaults=responses.stated_options(self._defaults, self._built_in),
            evaluator=(await self._identity()).label,
        )

    async def accept(
        self, messages: list[memoryview]
    ) -> tuple[list[Batch], list[pb.AssignResponse]]:
        """Reads serialised requests into batches to `answer`, and refusals of the others."""
        reader = Reader(self._defaults, await self._identity(), self._built_in)
        work = 2 * sum(map(len, messages))
        requests, refusals = await self._cpu.run("read", work, lambda: _read(reader, messages))
        # A user's evaluator can be slow, and fails or is cancelled one group at a time.
        return list(gather(requests, 0 if self._oracle else LIGHT_WORK)), refusals

    async def answer(self, batch: Batch) -> list[pb.AssignResponse]:
        """A response for each request, whatever goes wrong."""
        try:
            serve = self._plan if batch.mode == pb.MODE_PLAN else self._assign
            with metrics.stage_seconds.labels("total").time():
                answered = await serve(batch)
        except Exception as error:
            if len(batch.requests) > 1:
                return [each for alone in batch.split() for each in await self.answer(alone)]
            (request,) = batch.requests
            return [_refuse(request.token, request.run, request.id, error)]
        metrics.groups.labels("ok").inc(len(answered))
        return answered

    async def _assign(self, batch: Batch) -> list[pb.AssignResponse]:
        calls = np.zeros(len(batch.requests), np.intp)
        if self._scorer:
            batch, calls = await self._scorer.score(batch)
        plans = await self._cpu.run("plan", batch.work, lambda: plan_batch(batch))
        async with self._cache.open(batch, plans) as lookup:
            if lookup.missing:
                calls += await self._evaluator.evaluate(batch, lookup)

        def finish() -> list[pb.AssignResponse]:
            blocks = [credit(plan, evaluated) for plan, evaluated in lookup.evaluated()]
            outcome = shape(
                blocks, batch.snapshots, batch.groups, batch.base_advantages, batch.rules
            )
            if batch.mode == pb.MODE_UNSPECIFIED:
                checks.record(batch, outcome, calls)
            return responses.results(batch, self._defaults, calls, outcome)

        return await self._cpu.run("credit", workload_of(plans).work, finish)

    async def _plan(self, batch: Batch) -> list[pb.AssignResponse]:
        if self._scorer:
            calls = await self._scorer.price(batch)
        else:
            plans = await self._cpu.run("plan", batch.work, lambda: plan_batch(batch))
            missing = (await self._cache.peek(batch, plans)).missing
            calls = await self._evaluator.price(batch, missing) if missing else np.zeros(1, np.intp)
        return responses.results(batch, self._defaults, calls, None)

    async def _identity(self) -> Identity:
        return await self._oracle.identify() if self._oracle else builtin.IDENTITY


def _read(
    reader: Reader, messages: Iterable[memoryview]
) -> tuple[list[Request], list[pb.AssignResponse]]:
    requests, refusals = [], []
    for serialised in messages:
        try:
            requests.append(reader.read(serialised))
        except Exception as error:
            refusals.append(_refuse(*labels_of(serialised), error))
    return requests, refusals


def _refuse(token: str, run: str, group: str, error: Exception) -> pb.AssignResponse:
    """Logs the status and not the message, which can quote the candidates."""
    status = next((name for kind, name in _STATUSES.items() if isinstance(error, kind)), "internal")
    metrics.groups.labels(status).inc()
    where = {"run": run[:256], "group": group[:256], "status": status}
    if isinstance(error, CasiError):
        log.warning("group refused", **where)
        return responses.refusal(token, error)
    log.error("group failed", **where, exc_info=error)
    return responses.refusal(token, CasiError(f"a fault in the server: {type(error).__name__}"))
