"""The methods of `CreditService`. Those that carry groups take and return serialised messages."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from casi.v1 import credit_pb2 as pb
from casi.wire.framing import frame
from casi_server.rpc.admission import Admission
from casi_server.rpc.budgets import BudgetServicer
from casi_server.rpc.encode import encode_description
from casi_server.rpc.stream import Stream
from casi_server.rpc.tokens import Context, TokenCheck
from casi_server.service import Service
from casi_server.teams import current_caller

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["CreditService"].full_name


class Servicer:
    def __init__(
        self, service: Service, admissions: Mapping[str, Admission], tokens: TokenCheck
    ) -> None:
        self._service = service
        self._admissions = admissions
        self._tokens = tokens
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

    async def assign(self, request: bytes, context: Context) -> bytes:
        written: list[bytes] = []

        async def messages() -> AsyncIterator[bytes]:
            yield frame(pb.AssignStreamRequest.REQUESTS_FIELD_NUMBER, request)

        async def write(responses: list[bytes]) -> None:
            written.extend(responses)

        await self._stream(context, write).serve(messages(), self._stopping)
        if not written:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the server is shutting down")
        return written[0]

    async def assign_stream(self, messages: AsyncIterable[bytes], context: Context) -> None:
        async def checked() -> AsyncIterator[bytes]:
            async for message in messages:
                await self._tokens.check(context, "AssignStream")  # it can outlast its token
                yield message

        async def write(responses: list[bytes]) -> None:
            for reply in _replies(responses):
                await context.write(reply)

        try:
            await self._stream(context, write).serve(checked(), self._stopping)
        except DecodeError as error:
            await context.abort(
                grpc.StatusCode.INVALID_ARGUMENT, f"not an AssignStreamRequest: {error}"
            )
        if self._stopping.done():
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the server is shutting down")

    async def describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        await self._service.identify_all()
        return encode_description(self._service)

    def _stream(self, context: Context, write: Callable[[list[bytes]], Awaitable[None]]) -> Stream:
        caller = current_caller.get()
        sender = dict(context.invocation_metadata() or ()).get("casi-sender") or object()
        return Stream(self._service, self._admissions, caller, (caller.team, sender), write)


def _replies(responses: list[bytes]) -> Iterator[bytes]:
    """Serialised `AssignStreamResponse`s, within the default limit of other languages' clients."""
    reply = bytearray()
    for response in responses:
        if reply and len(reply) + len(response) > 2**21:
            yield bytes(reply)
            reply.clear()
        reply += frame(pb.AssignStreamResponse.RESPONSES_FIELD_NUMBER, response)
    yield bytes(reply)
