"""The methods of `CreditService` that read and change budgets."""

from __future__ import annotations

import uuid
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import Any

import grpc

from casi.errors import CasiError, InvalidInputError, UnavailableError
from casi.limits import read_calls
from casi.results import Budget
from casi.v1 import credit_pb2 as pb
from casi_server.requests import read_run
from casi_server.store.budgets import Budgets

CHANGING_METHODS = ("SetBudget", "AddBudget", "DeleteBudget")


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
        budget = await self._budgets.set_total(read_run(request.run), read_calls(request.total))
        return pb.SetBudgetResponse(budget=_message(budget))

    async def add(self, request: pb.AddBudgetRequest) -> pb.AddBudgetResponse:
        request_id = request.request_id or uuid.uuid4().hex
        budget = await self._budgets.add(
            read_run(request.run), read_calls(request.calls), request_id
        )
        return pb.AddBudgetResponse(budget=_message(budget))

    async def delete(self, request: pb.DeleteBudgetRequest) -> pb.DeleteBudgetResponse:
        budget = await self._budgets.delete(read_run(request.run))
        return pb.DeleteBudgetResponse(budget=_message(budget))

    async def get(self, request: pb.GetBudgetRequest) -> pb.GetBudgetResponse:
        budget = await self._budgets.budget(read_run(request.run))
        return pb.GetBudgetResponse(budget=_message(budget))

    async def list(self, request: pb.ListBudgetsRequest) -> pb.ListBudgetsResponse:
        return pb.ListBudgetsResponse(budgets=map(_message, await self._budgets.list_all()))


def _message(budget: Budget) -> pb.Budget:
    return pb.Budget(**asdict(budget))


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
