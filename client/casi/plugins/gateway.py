"""The gRPC side of `casi.evaluators.serve`, which starts this program.

It is a process apart so that the plug-in's has none of gRPC's threads, sockets or fork handlers.
It reads a line of orders as JSON, and writes one with its port if it could listen.
"""

from __future__ import annotations

import asyncio
import json
import os
import signal
import socket
import sys
from collections.abc import Mapping
from typing import Any

import grpc
import uvloop

from casi import limits
from casi.plugins.host import Frame
from casi.plugins.runners.base import BatchFailure
from casi.plugins.runners.link import Link
from casi.transport.credentials import carries_token, server_credentials
from casi.v1 import evaluator_pb2 as pb
from casi.wire.framing import frame

_GRACE_SECONDS = 25
_MAX_REQUEST_BYTES = 2 * limits.MAX_MESSAGE_BYTES
# Both replies have the declaration as their first field.
_ACCEPTS = pb.IdentifyResponse(
    declaration=pb.Declaration(accepts_packed=True, max_request_bytes=_MAX_REQUEST_BYTES)
).SerializeToString()
_OPTIONS = (("grpc.max_receive_message_length", _MAX_REQUEST_BYTES), ("grpc.so_reuseport", 0))


class Gateway:
    """Passes bytes along. Messages merge by concatenation, so none is parsed."""

    def __init__(self, link: Link, concurrency: int, token: str | None) -> None:
        self._link = link
        self._token = token
        # The rest wait here, where a caller that gives up takes its batch away.
        self._slots = asyncio.Semaphore(concurrency + 1)

    def handler(self) -> grpc.GenericRpcHandler:
        unary: Any = grpc.unary_unary_rpc_method_handler
        handlers = {"Identify": unary(self._identify), "RunPacked": unary(self._run_packed)}
        return grpc.method_handlers_generic_handler("casi.v1.EvaluatorService", handlers)

    async def _identify(self, _: bytes, context: Any) -> bytes:
        await self._check_token(context)
        declaration = await self._ask(Frame.IDENTIFY, b"", context)
        return frame(pb.IdentifyResponse.DECLARATION_FIELD_NUMBER, declaration) + _ACCEPTS

    async def _run_packed(self, request: bytes, context: Any) -> bytes:
        await self._check_token(context)
        async with self._slots:
            return await self._ask(Frame.RUN, request, context) + _ACCEPTS

    async def _check_token(self, context: Any) -> None:
        if self._token and not carries_token(context.invocation_metadata(), self._token):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")

    async def _ask(self, kind: Frame, body: bytes, context: Any) -> bytes:
        try:
            reply = await self._link.request(kind, body)
        except BatchFailure as failure:
            await context.abort(grpc.StatusCode.UNKNOWN, str(failure).removeprefix("failed: "))
        return reply


async def serve(descriptor: int, orders: Mapping[str, Any]) -> None:
    link = Link(socket.socket(fileno=descriptor))
    # If the plug-in dies, its callers must see their connections drop, as with any other server.
    link.reading.add_done_callback(lambda reading: reading.cancelled() or os._exit(1))
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    gateway = Gateway(link, orders["concurrency"], orders["token"])
    server = grpc.aio.server(handlers=[gateway.handler()], options=_OPTIONS)
    try:
        if credentials := server_credentials(*orders["tls"]):
            port = server.add_secure_port(orders["address"], credentials)
        else:
            port = server.add_insecure_port(orders["address"])
    except RuntimeError:
        return
    await server.start()
    print(port, flush=True)
    await stop.wait()
    await server.stop(_GRACE_SECONDS)


if __name__ == "__main__":
    if line := sys.stdin.readline():  # there is none if the plug-in could not be loaded
        uvloop.run(serve(int(sys.argv[1]), json.loads(line)))
