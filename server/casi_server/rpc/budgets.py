"""The methods of `CreditService` that read and change budgets. A team reaches only its own."""

from __future__ import annotations

import uuid
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
import structlog

from casi.errors import CasiError, InvalidInputError, UnavailableError
from casi.limits import read_calls
from casi.results import Budget
from casi.v1 import credit_pb2 as pb
from casi_server.requests import Caller, cap_of, read_run
from casi_server.store.budgets import Budgets

CHANGING_METHODS = ("SetBudget", "AddBudget", "DeleteBudget")

_Context = grpc.aio.ServicerContext[Any, Any]

log = structlog.get_logger()


class BudgetServicer:
    def __init__(
        self, budgets: Budgets, caller_of: Callable[[_Context], Caller] = lambda _: Caller()
    ) -> None:
        self._budgets = budgets
        self._caller_of = caller_of

    def handlers(self) -> dict[str, grpc.RpcMethodHandler[Any, Any]]:
        return {
            "SetBudget": self._handler(self.set, pb.SetBudgetRequest),
            "AddBudget": self._handler(self.add, pb.AddBudgetRequest),
            "DeleteBudget": self._handler(self.delete, pb.DeleteBudgetRequest),
            "GetBudget": self._handler(self.get, pb.GetBudgetRequest),
            "ListBudgets": self._handler(self.list, pb.ListBudgetsRequest),
        }

    async def set(self, request: pb.SetBudgetRequest, caller: Caller) -> pb.SetBudgetResponse:
        if not request.HasField("total"):
            raise InvalidInputError("a budget needs a total")
        run = _run_to_change(request.run, caller)
        budget = await self._budgets.set_total(run, read_calls(request.total))
        return pb.SetBudgetResponse(budget=_changed(budget, "set", caller))

    async def add(self, request: pb.AddBudgetRequest, caller: Caller) -> pb.AddBudgetResponse:
        run, calls = _run_to_change(request.run, caller), read_calls(request.calls)
        budget = await self._budgets.add(run, calls, request.request_id or uuid.uuid4().hex)
        return pb.AddBudgetResponse(budget=_changed(budget, f"add {calls}", caller))

    async def delete(
        self, request: pb.DeleteBudgetRequest, caller: Caller
    ) -> pb.DeleteBudgetResponse:
        budget = await self._budgets.delete(_run_to_change(request.run, caller))
        return pb.DeleteBudgetResponse(budget=_changed(budget, "delete", caller))

    async def get(self, request: pb.GetBudgetRequest, caller: Caller) -> pb.GetBudgetResponse:
        budget = await self._budgets.budget(read_run(request.run, caller.team))
        return pb.GetBudgetResponse(budget=_message(budget))

    async def list(self, request: pb.ListBudgetsRequest, caller: Caller) -> pb.ListBudgetsResponse:
        budgets, cap = await self._budgets.list_all(), cap_of(caller.team)
        return pb.ListBudgetsResponse(
            budgets=[_message(b) for b in budgets if b.run.startswith(cap)]
        )

    def _handler(
        self, method: Callable[[Any, Caller], Awaitable[Any]], request_type: Any
    ) -> grpc.RpcMethodHandler[Any, Any]:
        async def respond(request: Any, context: _Context) -> bytes:
            try:
                reply: bytes = (await method(request, self._caller_of(context))).SerializeToString()
            except InvalidInputError as error:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            except UnavailableError as error:
                await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
            except CasiError as error:
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
            return reply

        return grpc.unary_unary_rpc_method_handler(respond, request_type.FromString)


def _run_to_change(name: str, caller: Caller) -> str:
    run = read_run(name, caller.team)
    if run == cap_of(caller.team):
        log.warning("budget change refused", run=run, by=caller.who)
        raise CasiError(f"{run!r} is the team's cap, which the team's own tokens cannot change")
    return run


def _changed(budget: Budget, change: str, caller: Caller) -> pb.Budget:
    figures = {"total": budget.total, "spent": budget.spent}
    log.warning("budget changed", run=budget.run, change=change, by=caller.who, **figures)
    return _message(budget)


def _message(budget: Budget) -> pb.Budget:
    return pb.Budget(run=budget.run, total=budget.total, spent=budget.spent)
