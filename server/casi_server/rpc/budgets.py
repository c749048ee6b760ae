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
from casi_server.requests import read_run
from casi_server.store.budgets import Budgets
from casi_server.teams import current_caller

CHANGING_METHODS = ("SetBudget", "AddBudget", "DeleteBudget")

log = structlog.get_logger()


class BudgetServicer:
    def __init__(self, budgets: Budgets) -> None:
        self._budgets = budgets

    def handlers(self) -> dict[str, grpc.RpcMethodHandler[Any, Any]]:
        return {
            "SetBudget": _handler(self.set, pb.SetBudgetRequest),
            "AddBudget": _handler(self.add, pb.AddBudgetRequest),
            "DeleteBudget": _handler(self.delete, pb.DeleteBudgetRequest),
            "GetBudget": _handler(self.get, pb.GetBudgetRequest),
            "ListBudgets": _handler(self.list, pb.ListBudgetsRequest),
        }

    async def set(self, request: pb.SetBudgetRequest) -> pb.SetBudgetResponse:
        if not request.HasField("total"):
            raise InvalidInputError("a budget needs a total")
        budget = await self._budgets.set_total(_full_name(request.run), read_calls(request.total))
        return pb.SetBudgetResponse(budget=_changed(budget, "set"))

    async def add(self, request: pb.AddBudgetRequest) -> pb.AddBudgetResponse:
        run, calls = _full_name(request.run), read_calls(request.calls)
        budget = await self._budgets.add(run, calls, request.request_id or uuid.uuid4().hex)
        return pb.AddBudgetResponse(budget=_changed(budget, f"add {calls}"))

    async def delete(self, request: pb.DeleteBudgetRequest) -> pb.DeleteBudgetResponse:
        budget = await self._budgets.delete(_full_name(request.run))
        return pb.DeleteBudgetResponse(budget=_changed(budget, "delete"))

    async def get(self, request: pb.GetBudgetRequest) -> pb.GetBudgetResponse:
        budget = await self._budgets.budget(_full_name(request.run))
        return pb.GetBudgetResponse(budget=_message(budget))

    async def list(self, request: pb.ListBudgetsRequest) -> pb.ListBudgetsResponse:
        caller, budgets = current_caller.get(), await self._budgets.list_all()
        visible = [budget for budget in budgets if caller.own_name(budget.run) is not None]
        return pb.ListBudgetsResponse(budgets=map(_message, visible))


def _full_name(run: str) -> str:
    return current_caller.get().full_name(read_run(run))


def _changed(budget: Budget, change: str) -> pb.Budget:
    """Logs it as a warning, so that a quieter `--log-level` still keeps the line."""
    caller = current_caller.get()
    who = {"caller": caller.name, "token_id": caller.token_id}
    log.warning("budget changed", run=budget.run, change=change, total=budget.total, **who)
    return _message(budget)


def _message(budget: Budget) -> pb.Budget:
    """A team's cap has no name of its own for the team, so it keeps TEAM/."""
    run = current_caller.get().own_name(budget.run) or budget.run
    return pb.Budget(run=run, total=budget.total, spent=budget.spent)


def _handler(
    method: Callable[[Any], Awaitable[Any]], request_type: Any
) -> grpc.RpcMethodHandler[Any, Any]:
    async def respond(request: Any, context: grpc.aio.ServicerContext[Any, Any]) -> bytes:
        try:
            response: bytes = (await method(request)).SerializeToString()
        except InvalidInputError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except UnavailableError as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        except CasiError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return response

    return grpc.unary_unary_rpc_method_handler(respond, request_type.FromString)
