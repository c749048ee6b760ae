"""The methods of `CreditService`. Those that carry groups take and return serialised messages."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from casi.errors import CasiError, InvalidInputError, UnavailableError
from casi.results import Budget
from casi.v1 import credit_pb2 as pb
from casi.wire.framing import frame
from casi_server.requests.reader import read_run
from casi_server.rpc.capacity import Capacity
from casi_server.rpc.stream import Stream
from casi_server.service import Service

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["CreditService"].full_name

_Context = grpc.aio.ServicerContext[Any, Any]
_MOST_CALLS = 2**53  # Redis's scripts and Prometheus count in doubles


class Servicer:
    def __init__(self, service: Service, capacity: Capacity) -> None:
        self._service = service
        self._capacity = capacity
        self._stopping: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def stop(self) -> None:
        """Has every stream answer what it has read, and then end."""
        self._stopping.set_result(None)

    def handlers(self) -> dict[str, grpc.RpcMethodHandler[Any, Any]]:
        def typed(method: Any, request: Any, response: Any) -> grpc.RpcMethodHandler[Any, Any]:
            return grpc.unary_unary_rpc_method_handler(
                method, request.FromString, response.SerializeToString
            )

        return {
            "Assign": grpc.unary_unary_rpc_method_handler(self.assign),
            "AssignStream": grpc.stream_stream_rpc_method_handler(self.assign_stream),
            "Describe": typed(self.describe, pb.DescribeRequest, pb.DescribeResponse),
            "SetBudget": typed(self.set_budget, pb.SetBudgetRequest, pb.SetBudgetResponse),
            "GetBudget": typed(self.get_budget, pb.GetBudgetRequest, pb.GetBudgetResponse),
        }

    async def assign(self, request: bytes, context: _Context) -> bytes:
        async def messages() -> AsyncIterator[bytes]:
            yield frame(pb.AssignStreamRequest.REQUESTS_FIELD_NUMBER, request)

        async with aclosing(self._replies(messages())) as replies:
            async for (response,) in replies:
                return response
        await context.abort(grpc.StatusCode.UNAVAILABLE, "the server is shutting down")

    async def assign_stream(self, messages: AsyncIterable[bytes], context: _Context) -> None:
        number = pb.AssignStreamResponse.RESPONSES_FIELD_NUMBER
        try:
            async with aclosing(self._replies(messages)) as replies:
                async for responses in replies:
                    await context.write(b"".join([frame(number, each) for each in responses]))
        except DecodeError as error:
            await context.abort(
                grpc.StatusCode.INVALID_ARGUMENT, f"not an AssignStreamRequest: {error}"
            )
        if self._stopping.done():
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the server is shutting down")

    async def describe(self, request: pb.DescribeRequest, context: _Context) -> pb.DescribeResponse:
        return await self._service.describe()

    async def set_budget(
        self, request: pb.SetBudgetRequest, context: _Context
    ) -> pb.SetBudgetResponse:
        if not request.HasField("total") or request.total > _MOST_CALLS:
            message = f"a budget needs a total from 0 to {_MOST_CALLS}"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, message)
        setting = self._service.ledger.set_total(await _run(request.run, context), request.total)
        return pb.SetBudgetResponse(budget=await _budget(setting, context))

    async def get_budget(
        self, request: pb.GetBudgetRequest, context: _Context
    ) -> pb.GetBudgetResponse:
        reading = self._service.ledger.budget(await _run(request.run, context))
        return pb.GetBudgetResponse(budget=await _budget(reading, context))

    def _replies(self, messages: AsyncIterable[bytes]) -> AsyncGenerator[list[bytes], None]:
        return Stream(self._service, self._capacity).replies(messages, self._stopping)


async def _run(name: str, context: _Context) -> str:
    try:
        return read_run(name)
    except InvalidInputError as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))


async def _budget(from_ledger: Awaitable[Budget], context: _Context) -> pb.Budget:
    try:
        budget = await from_ledger
    except UnavailableError as error:
        await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
    except CasiError as error:
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
    return pb.Budget(
        run=budget.run, total=budget.total, spent=budget.spent, reserved=budget.reserved
    )
