"""Which bearer token may call which method."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import grpc
import structlog
from grpc_health.v1 import health

from casi_server.rpc.budgets import CHANGING_METHODS
from casi_server.teams import ANYONE, Caller, Teams, current_caller

Context = grpc.aio.ServicerContext[Any, Any]

log = structlog.get_logger()


class TokenCheck(grpc.aio.ServerInterceptor):
    """Refuses a call before any of its messages is read.

    Health needs no token. The budget token does all that the others do, and changes budgets too.
    """

    def __init__(self, teams: Teams) -> None:
        self._teams = teams

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        service, _, method = handler_call_details.method.removeprefix("/").partition("/")
        token = _token(handler_call_details.invocation_metadata)
        caller = self._teams.identify(token)
        if service == health.SERVICE_NAME or not self._refusal(caller, method):
            current_caller.set(caller or ANYONE)
            return await continuation(handler_call_details)

        async def refuse(_: object, context: Context) -> None:
            await self.check(context, method)
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the tokens have just changed")

        return grpc.stream_stream_rpc_method_handler(refuse)

    async def check(self, context: Context, method: str) -> None:
        """Ends the call if its token does not allow it now."""
        metadata = dict(context.invocation_metadata() or ())
        token = _token(metadata.items())
        if refusal := self._refusal(self._teams.identify(token), method):
            log.warning(
                "token refused",
                caller=self._teams.last_holder(token),
                peer=context.peer(),
                forwarded_for=metadata.get("x-forwarded-for", "")[:200],
                method=method[:80],
            )
            await context.abort(*refusal)

    def _refusal(self, caller: Caller | None, method: str) -> tuple[grpc.StatusCode, str] | None:
        if caller is None:
            return grpc.StatusCode.UNAUTHENTICATED, "the bearer token is missing or wrong"
        if method in CHANGING_METHODS and not self._teams.may_change_budgets(caller):
            return (
                grpc.StatusCode.PERMISSION_DENIED,
                "changing a budget needs the server's --budget-token: give that as the token",
            )
        return None


def _token(metadata: Iterable[Any] | None) -> str:
    scheme, _, token = dict(metadata or ()).get("authorization", "").partition(" ")
    return token if scheme == "Bearer" else ""
