"""An evaluator or scorer that someone else runs, reached at grpc://host:port."""

from __future__ import annotations

import asyncio
import dataclasses
import math
import re
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from casi import limits
from casi.errors import CasiError, UnavailableError
from casi.plugins import messages, packed
from casi.plugins.calls import Answers, Calls, join_answers, turned_away
from casi.plugins.runners.base import BatchFailure, EvaluatorInfo, timed_out
from casi.plugins.runners.identity import Identity, Probe
from casi.plugins.runners.splitting import split
from casi.transport.credentials import Credentials
from casi.v1 import evaluator_pb2 as pb

START_SECONDS = 10.0  # an evaluator that starts beside the server has this long to listen
RESTART_SECONDS = 60.0  # and one that died during a batch, this long to come back for the retry
_FRESH_SECONDS = 0.05
_PATIENCE_SECONDS = 0.25
_RECONNECT_SECONDS = 0.2  # longer than the back-off below, with its jitter
_DEFAULT_REQUEST_BYTES = 4 * 2**20
_ENVELOPE_BYTES = 2**12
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


@asynccontextmanager
async def open_remote(
    address: str, credentials: Credentials, identity: Identity, concurrency: int, timeout: float
) -> AsyncIterator[RemoteRunner]:
    async with credentials.aio_channel(address, _OPTIONS) as channel:
        runner = RemoteRunner(channel, credentials, identity, concurrency, timeout)
        try:
            if fault := await runner.wait_for_it(time.monotonic() + START_SECONDS):
                raise CasiError(f"grpc://{address}: {fault}")
            yield runner
        finally:
            runner.probe.cancel()


class RemoteRunner:
    def __init__(
        self,
        channel: grpc.aio.Channel,
        credentials: Credentials,
        identity: Identity,
        concurrency: int,
        timeout: float,
    ) -> None:
        self.slots = concurrency
        self.probe = Probe(self._ask_identity)
        self._channel = channel
        self._metadata = credentials.metadata
        self._identity = identity
        self._timeout = timeout
        self._probed_at = self._died_at = -math.inf
        self._fault: CasiError | None = None
        self._slow = False
        self._batches = 0

    @property
    def info(self) -> EvaluatorInfo:
        return self._identity.info

    async def identify(self) -> EvaluatorInfo:
        """Cached groups do not wait for one that is busy or slow, unless its version changes."""
        if self._identity.must_ask:
            if fault := await self.probe.fresh():
                raise _anew(fault)
        elif time.monotonic() - self._probed_at > _FRESH_SECONDS or self.probe.running:
            asking = self.probe.shared()
            if not (self._slow or self._batches):
                await asyncio.wait([asking], timeout=_PATIENCE_SECONDS)
                self._slow = not asking.done()
        return self.info

    async def ready(self) -> None:
        """After a death it waits, or the clients would resend the batch that caused it for ever."""
        if self._fault or self._channel.get_state() is not grpc.ChannelConnectivity.READY:
            deadline = self._died_at + RESTART_SECONDS
            if deadline > time.monotonic():
                fault = await self.wait_for_it(deadline)
            else:
                fault = await asyncio.shield(self.probe.shared())
            if fault:
                raise _anew(fault)

    async def run(self, batch: Sequence[Calls], info: EvaluatorInfo) -> Answers:
        limit = self._identity.declaration.max_request_bytes or _DEFAULT_REQUEST_BYTES
        begun = time.monotonic()
        self._batches += 1
        try:
            parts = [await self._run(each, info) for each in split(batch, limit - _ENVELOPE_BYTES)]
        finally:
            self._batches -= 1
        return dataclasses.replace(join_answers(parts), seconds=time.monotonic() - begun)

    async def wait_for_it(self, deadline: float) -> CasiError | None:
        """Asks who is there until it answers. Returns what went wrong, if it never did."""
        while True:
            asking = self.probe.shared()
            await asyncio.wait([asking], timeout=max(deadline - time.monotonic(), 1))
            fault = asking.result() if asking.done() else _silence()
            if not isinstance(fault, UnavailableError) or time.monotonic() > deadline:
                return fault
            await asyncio.sleep(0.1)

    async def _run(self, batch: Sequence[Calls], info: EvaluatorInfo) -> Answers:
        self._identity.expect(info)
        declaration, count = self._identity.declaration, sum(map(len, batch))
        if declaration.accepts_packed:
            method, request = "RunPacked", packed.write_calls(batch, declaration.version)
        else:
            method, request = "Score" if info.provides else "Evaluate", messages.write_calls(batch)
        try:
            response = await self._call(method, request)
        except grpc.aio.AioRpcError as error:
            if messages.says_try_later(error):
                return turned_away(count, messages.pushback(error))
            raise self._batch_fault(error, method) from None
        self._identity.expect(info)
        try:
            if method == "RunPacked":
                return packed.read_answers(response, count)
            if method == "Score":
                return messages.read_scores(response, count)
            return messages.read_values(response, batch)
        except ValueError as error:
            raise BatchFailure(str(error), "invalid") from None

    def _batch_fault(self, error: grpc.aio.AioRpcError, method: str) -> CasiError:
        code, details = error.code(), error.details() or ""
        if code is grpc.StatusCode.DEADLINE_EXCEEDED:
            return timed_out(self._timeout)
        if code is grpc.StatusCode.UNIMPLEMENTED and method == "RunPacked":
            self._identity.declaration.accepts_packed = False  # another replica has taken over
            return UnavailableError("the evaluator was replaced by one that has no RunPacked")
        lost = _CONNECTION_LOST.search(details) and not _NEVER_CONNECTED.search(details)
        if lost and code is grpc.StatusCode.UNAVAILABLE:
            self._died_at, self._fault = time.monotonic(), _fault(error)
            # A deploy or another server's batch may be to blame, so it is never ours for certain.
            return BatchFailure(f"crashed: it hung up ({details})", "crash", crowded=True)
        return _fault(error)

    async def _ask_identity(self) -> CasiError | None:
        self._probed_at = time.monotonic()
        if self._fault is None and self._channel.get_state() is not grpc.ChannelConnectivity.READY:
            with suppress(asyncio.TimeoutError):  # one that has just restarted is a moment away
                await asyncio.wait_for(self._channel.channel_ready(), _RECONNECT_SECONDS)
        try:
            await self._call("Identify", b"")
            self._fault = None
        except grpc.aio.AioRpcError as error:
            self._fault = _fault(error)
        except CasiError as error:
            self._fault = error
        self._slow = time.monotonic() - self._probed_at > _PATIENCE_SECONDS
        return self._fault

    async def _call(self, method: str, request: bytes) -> Any:
        """The response, whose declaration has been adopted."""
        send: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        send = self._channel.unary_unary(f"/casi.v1.EvaluatorService/{method}")
        reply = await send(request, timeout=self._timeout, metadata=self._metadata)
        try:
            response = getattr(pb, f"{method}Response").FromString(reply)
        except DecodeError:
            message = "sent a reply that does not follow evaluator.proto"
            raise BatchFailure(message, "invalid") from None
        self._identity.adopt(response.declaration)
        return response


def _fault(error: grpc.aio.AioRpcError) -> CasiError:
    code = error.code()
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        return _silence()
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED) or messages.says_try_later(
        error
    ):
        return UnavailableError(f"cannot reach the evaluator: {error.details()}")
    name = "" if code is grpc.StatusCode.UNKNOWN else f"{code.name}: "
    return BatchFailure(f"failed: {name}{error.details()}", "error")


def _silence() -> UnavailableError:
    return UnavailableError("the evaluator does not answer")


def _anew(fault: CasiError) -> CasiError:
    """A copy for each caller, since raising an error lengthens its traceback."""
    if isinstance(fault, BatchFailure):
        return BatchFailure(str(fault), fault.reason)
    return type(fault)(str(fault))
