"""A group's way through the server. Nothing here knows how it arrived."""

from __future__ import annotations

import asyncio
import difflib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import structlog

from casi.credit.outcomes import Outcome, credit, shape
from casi.credit.rules import BUILT_IN_OPTIONS, BUILT_IN_TOLERANCE, DEFAULTS, OptionsInForce, Rules
from casi.credit.subsets import Indexes
from casi.errors import BudgetError, CasiError, EvaluatorError, InvalidInputError, UnavailableError
from casi.options import Options
from casi.plugins.runners.base import EvaluatorInfo
from casi.results import RankedPool
from casi_server import metrics, outcome_metrics
from casi_server.batches import Batch, GroupErrors, expected_work, work_of
from casi_server.evaluators.base import ServedEvaluator
from casi_server.evaluators.ranked_pools import ranked_pools
from casi_server.offload import LIGHT_WORK, Offload
from casi_server.requests import Mode, Request
from casi_server.store.storage import Storage

log = structlog.get_logger()

_STATUSES: dict[type[CasiError], str] = {
    InvalidInputError: "invalid",
    EvaluatorError: "evaluator",
    BudgetError: "budget",
    UnavailableError: "unavailable",
}


@dataclass(frozen=True)
class Answer:
    batch: Batch
    outcome: Outcome | None = None
    pools: Sequence[RankedPool] = ()
    """In `Mode.POOLS`, one for each rollout."""


@dataclass(frozen=True)
class Refusal:
    token: str
    error: CasiError


class Service:
    def __init__(
        self,
        flags: Options,
        evaluators: Mapping[str, ServedEvaluator],
        storage: Storage,
        offload: Offload,
    ) -> None:
        """`evaluators` are by name, and the first serves the groups that name none."""
        self.flags = flags
        self.defaults = flags.over(DEFAULTS)
        self.evaluators = evaluators
        self.budgets = storage.budgets
        self.offload = offload

    async def identify_all(self) -> None:
        """Brings each evaluator's `info` up to date, without waiting for one that is slow."""
        asked = [evaluator.identify() for evaluator in self.evaluators.values()]
        await asyncio.wait([asyncio.gather(*asked, return_exceptions=True)], timeout=0.5)

    def gather(self, requests: Iterable[Request]) -> Iterator[list[Request]]:
        """Puts together like requests that will be over in milliseconds, for `answer`."""
        alike: dict[tuple[str, Mode, Options], list[Request]] = {}
        for request in requests:
            alike.setdefault((request.run, request.mode, request.options), []).append(request)
        for waiting in alike.values():
            taken: list[Request] = []
            room = 0
            for request in waiting:
                work = self._work_in_company(request)
                if taken and (work > room or not self._can_join(taken[0], request)):
                    yield taken
                    taken = []
                room = (room if taken else LIGHT_WORK) - work
                taken.append(request)
            yield taken

    async def answer(self, requests: list[Request]) -> list[Answer | Refusal]:
        """Something for each request, whatever goes wrong. A group's fault stays its own."""
        return await self._answer(requests, np.zeros(len(requests), np.intp))

    async def _answer(self, requests: list[Request], calls: Indexes) -> list[Answer | Refusal]:
        """`calls` were made for them before a neighbour failed."""
        try:
            with metrics.stage_seconds.labels("total").time():
                answer = await self._serve(requests, calls)
            metrics.groups.labels("ok").inc(len(requests))
            return [answer]
        except GroupErrors as failed:
            errors, calls = failed.errors, failed.calls
        except Exception as error:
            errors = GroupErrors.of_all(error, calls).errors
        rest = [place for place in range(len(requests)) if place not in errors]
        again = [rest] if errors else [[place] for place in rest]
        replies: list[Answer | Refusal] = [
            refuse(requests[i].token, requests[i].run, requests[i].id, errors[i]) for i in errors
        ]
        for places in filter(None, again):
            replies += await self._answer([requests[place] for place in places], calls[places])
        return replies

    async def _serve(self, requests: Sequence[Request], calls: Indexes) -> Answer:
        evaluator = self._evaluator(requests[0])
        info = await evaluator.identify()
        rules = self._rules(requests[0], evaluator, info)
        batch = Batch.of(requests, evaluator.name, info, rules, calls)
        work = expected_work(requests[0], rules) if len(requests) == 1 else LIGHT_WORK
        plans = await self.offload.run("plan", work, lambda: evaluator.plan(batch))
        # Whatever is wrong with the groups has been found by now, and no call has been made.

        if batch.mode.gives_calls:
            return Answer(replace(batch, calls=np.array([await evaluator.price(batch, plans)])))

        batch, plans = await evaluator.prepare(batch, plans)
        if batch.mode is Mode.POOLS:
            batch, pools = await ranked_pools(evaluator, batch, plans, self.offload)
            return Answer(batch, pools=pools)
        batch, values = await evaluator.evaluate(batch, plans)

        def finish() -> Outcome:
            credits = list(map(credit, plans, values))
            outcome = shape(credits, batch.snapshots, batch.groups, batch.advantages, rules)
            if batch.mode is Mode.ASSIGN:
                outcome_metrics.record(batch, outcome)
            return outcome

        work = work_of((plan.table for plan in plans), rules)
        return Answer(batch, await self.offload.run("credit", work, finish))

    def _evaluator(self, request: Request) -> ServedEvaluator:
        name = request.options.evaluator or next(iter(self.evaluators))
        if name not in self.evaluators:
            likely = difflib.get_close_matches(name, self.evaluators, n=1) or self.evaluators
            raise InvalidInputError(f"unknown evaluator {name!r:.80}; use {', '.join(likely)}")
        return self.evaluators[name]

    def _rules(self, request: Request, evaluator: ServedEvaluator, info: EvaluatorInfo) -> Rules:
        return _rules(request.options, request.mode, self.defaults, evaluator.uses_top_k, info)

    def _work_in_company(self, request: Request) -> int:
        """More than a batch can hold, for a request that must go alone."""
        try:
            evaluator = self._evaluator(request)
            rules = self._rules(request, evaluator, evaluator.info)
        except InvalidInputError:  # which `answer` will find again
            return LIGHT_WORK + 1
        # Together, groups share the price of their common snapshots. A plan is for one alone.
        is_quick = evaluator.is_quick and not request.mode.gives_calls
        return expected_work(request, rules) if is_quick else LIGHT_WORK + 1

    def _can_join(self, first: Request, request: Request) -> bool:
        """A user's evaluator may turn slow, and one stream must not then wait for another."""
        return first.stream == request.stream or self._evaluator(first).kind == "builtin"


@functools.lru_cache(maxsize=256)
def _rules(
    given: Options, mode: Mode, defaults: OptionsInForce, uses_top_k: bool, info: EvaluatorInfo
) -> Rules:
    options = given.over(defaults)
    if mode in (Mode.VALUES, Mode.POOLS):
        options = replace(options, method="broadcast", return_subset_values=False)
    if mode is Mode.POOLS:
        options = replace(options, backend="pr_filter")  # whose values are the pool's gains
    if uses_top_k:
        tolerance = info.tolerance if "value" in info.provides else BUILT_IN_TOLERANCE
        return Rules(options, True, options.top_k, tolerance)
    if ignored := given.given().keys() & BUILT_IN_OPTIONS:
        raise InvalidInputError(
            f"option {min(ignored)} belongs to the built-in evaluator, and {info.label} would "
            "ignore it; leave it out"
        )
    return Rules(options, False, info.depth, info.tolerance)


def refuse(token: str, run: str, group: str, error: Exception) -> Refusal:
    """Logs the status and not the message, which can quote the candidates."""
    status = next((name for kind, name in _STATUSES.items() if isinstance(error, kind)), "internal")
    metrics.groups.labels(status).inc()
    if status != "invalid":
        metrics.run_failures.labels(metrics.run_label(run), status, metrics.PROCESS).inc()
    where = {"run": run[:256], "group": group[:256], "status": status}
    if isinstance(error, CasiError):
        log.warning("group refused", **where)
        # Its frames hold the request, in a cycle that would last until the next collection.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        return Refusal(token, error)
    log.error("group failed", **where, exc_info=error)
    return Refusal(token, CasiError(f"a fault in the server: {type(error).__name__}"))
