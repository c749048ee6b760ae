"""Which bearer token may call which method."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health
from pydantic import SecretStr

from casi.transport.credentials import carries_token
from casi_server.rpc.budgets import CHANGING_METHODS


class TokenCheck(grpc.aio.ServerInterceptor):
    """Refuses a call before any of its messages is read.

    Health needs no token. The budget token does all that the other does, and changes budgets too.
    """

    def __init__(self, token: SecretStr | None, budget_token: SecretStr | None) -> None:
        self._token = token
        self._budget_token = budget_token

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        return self._check(handler_call_details) or await continuation(handler_call_details)

    def _check(self, call: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler[Any, Any] | None:
        service, _, method = call.method.removeprefix("/").partition("/")
        if service == health.SERVICE_NAME or _carries(call, self._budget_token):
            return None
        if self._token and not _carries(call, self._token):
            return _refusal(grpc.StatusCode.UNAUTHENTICATED, "the bearer token is missing or wrong")
        if self._budget_token and method in CHANGING_METHODS:
            return _refusal(
                grpc.StatusCode.PERMISSION_DENIED,
                "changing a budget needs the server's --budget-token: give that as the token",
            )
        return None


def _carries(call: grpc.HandlerCallDetails, token: SecretStr | None) -> bool:
    return token is not None and carries_token(call.invocation_metadata, token.get_secret_value())


def _refusal(code: grpc.StatusCode, message: str) -> grpc.RpcMethodHandler[Any, Any]:
    async def refuse(_: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        await context.abort(code, message)

    return grpc.stream_stream_rpc_method_handler(refuse)
