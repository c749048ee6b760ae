"""An evaluator that someone else runs, reached at grpc://host:port."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import grpc

from casi.credentials import Credentials
from casi.errors import CasiError, UnavailableError
from casi.v1 import evaluator_pb2 as pb
from casi_server import metrics
from casi_server.evaluators.hosts import CHANNEL_OPTIONS, SERVICE, from_status, timed_out
from casi_server.evaluators.identities import Identities

START_SECONDS = 10.0  # an evaluator that starts beside the server has this long to listen
_FRESH_SECONDS = 0.05
_PATIENCE_SECONDS = 0.25
_RECONNECT_SECONDS = 0.2  # longer than the back-off below, with its jitter
_OPTIONS = {
    **CHANNEL_OPTIONS,
    "grpc.lb_policy_name": "round_robin",
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 100,
}


@asynccontextmanager
async def open_remote(
    address: str,
    credentials: Credentials,
    identities: Identities,
    *,
    concurrency: int | None,
    timeout: float,
) -> AsyncIterator[Remote]:
    async with credentials.aio_channel(address, list(_OPTIONS.items())) as channel:
        remote = Remote(channel, credentials, identities, concurrency or 2, timeout)
        deadline = time.monotonic() + START_SECONDS
        while fault := await remote.probe(START_SECONDS):
            if not isinstance(fault, UnavailableError) or time.monotonic() > deadline:
                raise CasiError(f"grpc://{address}: {fault}")
            await asyncio.sleep(0.1)
        yield remote


class Remote:
    max_batch_bytes = 4 * 2**20 - 2**16  # what a gRPC server takes unless it is told otherwise

    def __init__(
        self,
        channel: grpc.aio.Channel,
        credentials: Credentials,
        identities: Identities,
        concurrency: int,
        timeout: float,
    ) -> None:
        self.slots = concurrency
        self._channel = channel
        self._metadata = credentials.metadata
        self._identities = identities
        self._timeout = timeout
        self._probe: asyncio.Task[CasiError | None] | None = None
        self._probed_at = -math.inf
        self._fault: CasiError | None = None
        self._slow = False
        self._batches = 0

    async def refresh(self) -> None:
        """Cached groups do not wait for an evaluator that is busy or slow: it is asked aside."""
        if time.monotonic() - self._probed_at > _FRESH_SECONDS or self._probing():
            probe = self._shared_probe()
            if not (self._slow or self._batches):
                await asyncio.wait([probe], timeout=_PATIENCE_SECONDS)
                self._slow = not probe.done()

    async def ready(self) -> None:
        connected = self._channel.get_state() is grpc.ChannelConnectivity.READY
        if (self._fault or not connected) and (fault := await asyncio.shield(self._shared_probe())):
            raise fault

    async def call(self, method: str, request: bytes) -> bytes:
        self._batches += 1
        try:
            with metrics.evaluator_batch_seconds.labels(self._identities.current.name).time():
                return await self._send(method, request, self._timeout)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                raise timed_out(self._timeout) from None
            raise from_status(error) from None
        finally:
            self._batches -= 1

    async def probe(self, timeout: float) -> CasiError | None:
        """Asks who is there. Returns what went wrong, if anything did."""
        self._probed_at = time.monotonic()
        if self._fault is None:  # one that was just restarted, perhaps anew, is a reconnection away
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._channel.channel_ready(), _RECONNECT_SECONDS)
        try:
            reply = await self._send("Identify", b"", timeout)
            self._identities.adopt(pb.IdentifyResponse.FromString(reply).declaration)
            self._fault = None
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                self._fault = UnavailableError("the evaluator does not answer")
            else:
                self._fault = from_status(error)
        except CasiError as error:
            self._fault = error
        self._slow = time.monotonic() - self._probed_at > _PATIENCE_SECONDS
        return self._fault

    def _probing(self) -> bool:
        return self._probe is not None and not self._probe.done()

    def _shared_probe(self) -> asyncio.Task[CasiError | None]:
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self.probe(self._timeout))
        return self._probe

    async def _send(self, method: str, request: bytes, timeout: float) -> bytes:
        send: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        send = self._channel.unary_unary(f"{SERVICE}/{method}")
        return await send(request, timeout=timeout, metadata=self._metadata)
