"""An evaluator or scorer that someone else runs, reached at grpc://host:port."""

from __future__ import annotations

import asyncio
import copy
import dataclasses
import functools
import math
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from casi import limits
from casi.errors import CasiError, UnavailableError
from casi.plugins import messages, packed
from casi.plugins.calls import Answers, Calls, join_answers, turned_away
from casi.plugins.protocols import TryLater
from casi.plugins.runners.base import BatchFailure, EvaluatorInfo, Runner, RunnerSettings, timed_out
from casi.plugins.runners.splitting import split
from casi.transport.credentials import Credentials
from casi.v1 import evaluator_pb2 as pb

START_SECONDS = 10.0  # an evaluator that starts beside the server has this long to listen
RESTART_SECONDS = 60.0  # and one that died during a batch, this long to come back for the retry
_FRESH_SECONDS = 0.05
_PATIENCE_SECONDS = 0.25
_RECONNECT_SECONDS = 0.2  # longer than the back-off below, with its jitter
_DEFAULT_REQUEST_BYTES = 4 * 2**20
_OPTIONS = (
    ("grpc.max_receive_message_length", 2 * limits.MAX_MESSAGE_BYTES),
    ("grpc.enable_retries", 0),  # a call that is made again must be charged again
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
)
# gRPC gives each of these the status of something harmless, so only the words tell them apart.
_CONNECTION_LOST = re.compile(
    r"socket closed|connection reset|broken pipe|stream removed|connection termination|status: 502",
    re.IGNORECASE,
)
_NEVER_CONNECTED = re.compile(r"failed to connect|connections to all backends failing")
_TOO_LARGE = re.compile(r"message (larger than max|exceeds)")
_SILENCE = "the evaluator does not answer"


class RemoteRunner(Runner):
    def __init__(self, address: str, credentials: Credentials, settings: RunnerSettings) -> None:
        super().__init__(settings)
        self._address = address
        self._channel = credentials.aio_channel(address, _OPTIONS)
        self._credentials = credentials
        self._asked_at = self._died_at = -math.inf
        self._fault: CasiError | None = None
        self._slow = False
        self._batches = 0

    async def start(self) -> None:
        if fault := await self._wait_for_it(time.monotonic() + START_SECONDS):
            raise CasiError(f"grpc://{self._address}: {fault}")

    async def aclose(self) -> None:
        if self._asking:
            self._asking.cancel()
        await self._channel.close()

    async def identify(self) -> EvaluatorInfo:
        """A remote may be replaced at any time, so it is asked as groups arrive.

        They do not wait for one that is busy or slow, unless it has said that its version changes.
        """
        if self._must_ask:
            return await super().identify()
        if time.monotonic() - self._asked_at > _FRESH_SECONDS:
            self._ask()
        if self._asking and not (self._asking.done() or self._slow or self._batches):
            _, unanswered = await asyncio.wait([self._asking], timeout=_PATIENCE_SECONDS)
            self._slow = bool(unanswered)
        return self.info

    @property
    def _is_connected(self) -> bool:
        return self._channel.get_state() is grpc.ChannelConnectivity.READY

    async def _reach(self) -> None:
        """After a death it waits, or the clients would resend the batch that caused it for ever."""
        if self._is_connected and not self._fault:
            return
        if fault := await self._wait_for_it(self._died_at + RESTART_SECONDS):
            raise copy.copy(fault)

    async def _wait_for_it(self, deadline: float) -> CasiError | None:
        """Asks who is there until it answers. Returns what went wrong, if it never did."""
        while True:
            asking = self._ask()
            await asyncio.wait([asking], timeout=max(deadline - time.monotonic(), START_SECONDS))
            fault = asking.result() if asking.done() else UnavailableError(_SILENCE)
            if not isinstance(fault, UnavailableError) or time.monotonic() > deadline:
                return fault
            await asyncio.sleep(0.1)

    async def _send(self, batch: Sequence[Calls], timeout: float) -> Answers:
        limit = self.declaration.max_request_bytes or _DEFAULT_REQUEST_BYTES
        method, encode = "Score" if self.info.provides else "Evaluate", messages.write_calls
        if self.declaration.accepts_packed:
            method = "RunPacked"
            encode = functools.partial(packed.write_calls, version=self.declaration.version)
        begun, info, parts = time.monotonic(), self.info, []
        self._batches += 1
        try:
            for calls, request in split(batch, encode, limit):
                parts.append(await self._send_request(method, calls, request, timeout))
                if self.info != info:  # the answers are void
                    break
        finally:
            self._batches -= 1
        answers, taken = join_answers(parts), time.monotonic() - begun
        return (
            answers if 0 < answers.seconds <= taken else dataclasses.replace(answers, seconds=taken)
        )

    async def _send_request(
        self, method: str, batch: Sequence[Calls], request: bytes, timeout: float
    ) -> Answers:
        count, asked = sum(map(len, batch)), self.info
        try:
            response = await self._call(method, request, timeout)
            if method == "RunPacked":
                return packed.read_answers(response, count)
            if method == "Score":
                return messages.read_scores(response, count)
            return messages.read_values(response, batch)
        except grpc.aio.AioRpcError as error:
            if refusal := _refusal(error):
                return turned_away(count, refusal)
            raise self._batch_fault(error, timeout) from None
        except ValueError as error:
            if self.info != asked:  # one that has moved on need not answer
                return turned_away(count, TryLater())
            raise BatchFailure(str(error), "invalid") from None

    def _batch_fault(self, error: grpc.aio.AioRpcError, timeout: float) -> CasiError:
        code, details = error.code(), error.details() or ""
        if code is grpc.StatusCode.DEADLINE_EXCEEDED:
            return timed_out(timeout, crowded=self._batches > 1)
        if code is grpc.StatusCode.UNIMPLEMENTED and self.declaration.accepts_packed:
            self.declaration.accepts_packed = False  # another replica has taken over
            return UnavailableError("the evaluator was replaced by one that has no RunPacked")
        lost = _CONNECTION_LOST.search(details) and not _NEVER_CONNECTED.search(details)
        if lost and code is grpc.StatusCode.UNAVAILABLE:
            self._died_at, self._fault = time.monotonic(), _fault(error)
            return BatchFailure(f"crashed: it hung up ({details})", "crash")
        return _fault(error)

    async def _ask_identity(self) -> CasiError | None:
        self._asked_at = time.monotonic()
        if not (self._fault or self._is_connected):
            with suppress(asyncio.TimeoutError):  # one that has just restarted is a moment away
                await asyncio.wait_for(self._channel.channel_ready(), _RECONNECT_SECONDS)
        try:
            await self._call("Identify", b"", self.timeout)
            self._fault = None
        except grpc.aio.AioRpcError as error:
            self._fault = _fault(error)
        except CasiError as error:
            self._fault = error
        self._slow = time.monotonic() - self._asked_at > _PATIENCE_SECONDS
        return self._fault

    async def _call(self, method: str, request: bytes, timeout: float) -> Any:
        """The response, whose declaration has been adopted."""
        send: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        send = self._channel.unary_unary(f"/casi.v1.EvaluatorService/{method}")
        reply = await send(request, timeout=timeout, metadata=self._credentials.metadata)
        try:
            response = getattr(pb, f"{method}Response").FromString(reply)
        except DecodeError:
            message = "sent a reply that does not follow evaluator.proto"
            raise BatchFailure(message, "invalid") from None
        self._adopt(response.declaration)
        return response


def _refusal(error: grpc.aio.AioRpcError) -> TryLater | None:
    """Only its words tell a rate limit from a request that is too large."""
    details = error.details() or ""
    if error.code() is not grpc.StatusCode.RESOURCE_EXHAUSTED or _TOO_LARGE.search(details):
        return None
    pushback = str(dict(tuple(error.trailing_metadata() or ())).get("grpc-retry-pushback-ms"))
    return TryLater(int(pushback) / 1000 if pushback.isdecimal() else None, details)


def _fault(error: grpc.aio.AioRpcError) -> CasiError:
    code = error.code()
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        return UnavailableError(_SILENCE)
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED) or _refusal(error):
        return UnavailableError(f"cannot reach the evaluator: {error.details()}")
    name = "" if code is grpc.StatusCode.UNKNOWN else f"{code.name}: "
    return BatchFailure(f"failed: {name}{error.details()}")
