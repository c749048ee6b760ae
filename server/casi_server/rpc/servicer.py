"""The methods of `CreditService`. Those that carry groups take and return serialised messages."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from casi.v1 import credit_pb2 as pb
from casi.wire.framing import frame
from casi_server.rpc.admission import Admission
from casi_server.rpc.budgets import BudgetServicer
from casi_server.rpc.encode import encode_description
from casi_server.rpc.stream import Stream
from casi_server.service import Service

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["CreditService"].full_name

_Context = grpc.aio.ServicerContext[Any, Any]


class Servicer:
    def __init__(self, service: Service, admission: Admission) -> None:
        self._service = service
        self._admission = admission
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
            **BudgetServicer(self._service.budgets).handlers(),
        }

    async def assign(self, request: bytes, context: _Context) -> bytes:
        async def messages() -> AsyncIterator[bytes]:
            yield frame(pb.AssignStreamRequest.REQUESTS_FIELD_NUMBER, request)

        async with aclosing(self._replies(messages(), context)) as replies:
            async for responses in replies:
                if responses:
                    return responses[0]
        await context.abort(grpc.StatusCode.UNAVAILABLE, "the server is shutting down")

    async def assign_stream(self, messages: AsyncIterable[bytes], context: _Context) -> None:
        number = pb.AssignStreamResponse.RESPONSES_FIELD_NUMBER
        try:
            async with aclosing(self._replies(messages, context)) as replies:
                async for responses in replies:
                    if responses:
                        await context.write(b"".join([frame(number, each) for each in responses]))
                    else:  # tells the client that it may send another call
                        await context.send_initial_metadata(())
        except DecodeError as error:
            await context.abort(
                grpc.StatusCode.INVALID_ARGUMENT, f"not an AssignStreamRequest: {error}"
            )
        if self._stopping.done():
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the server is shutting down")

    async def describe(self, request: pb.DescribeRequest, context: _Context) -> pb.DescribeResponse:
        await self._service.identify_all()
        return encode_description(self._service)

    def _replies(
        self, messages: AsyncIterable[bytes], context: _Context
    ) -> AsyncGenerator[list[bytes], None]:
        sender = dict(context.invocation_metadata() or ()).get("casi-sender")
        return Stream(self._service, self._admission, sender).replies(messages, self._stopping)
