"""The way to Redis, with a breaker, so that an outage costs one time-out and not one a group."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, cast

import structlog
from redis import exceptions
from redis.asyncio import RedisCluster

from casi.errors import InvalidInputError, UnavailableError
from casi_server import metrics
from casi_server.offload import in_background
from casi_server.store.urls import as_cluster, open_client, without_secrets

log = structlog.get_logger()

MAX_CONNECTIONS = 32
PROBE_SECONDS = 0.2
_CONNECT_TIMEOUTS = 4  # connecting takes several round trips, and may pass over nodes that hang
_TICKS = 20
_LOG_SECONDS = 60
# A read-only Redis refuses this, and a full one, which is still of use, does not.
_PROBE = b"return redis.call('DEL', KEYS[1])"

Command = tuple[Sequence[str], Sequence[bytes | str | int]]
"""A script's keys, which have one hash tag, and its arguments."""

_CLUSTER_REPLIES = (exceptions.AskError, exceptions.ClusterCrossSlotError)  # AskError covers MOVED
# The first that matches names a failure.
_REASONS: dict[str, type[BaseException] | tuple[type[Exception], ...]] = {
    "full": exceptions.OutOfMemoryError,
    "timeout": (exceptions.TimeoutError, asyncio.TimeoutError),
    "denied": (exceptions.AuthenticationError, exceptions.NoPermissionError),
    "failover": (exceptions.ReadOnlyError, exceptions.ClusterError, *_CLUSTER_REPLIES),
    "refused": exceptions.ResponseError,
    "connection": BaseException,
}
_ANSWERS = ("full", "refused")  # from a Redis that can still serve other commands


class RedisConnection:
    """Runs commands while Redis is up. While it is down they fail at once, and a probe runs.

    Every failure is an `UnavailableError`.
    """

    def __init__(self, url: str, timeout: float, clients: AsyncExitStack) -> None:
        self.client = open_client(url, timeout, clients)
        self.address = without_secrets(url)
        self._url = url
        self._clients = clients
        self._timeout = timeout
        self._connections = asyncio.Semaphore(MAX_CONNECTIONS)
        self._down = asyncio.Event()
        self._outages = 0
        self._last_fault = "not connected yet"
        self._failed_keys: Sequence[str] = ["casi:{budgets}"]
        self._logged_at: dict[str, float] = {}
        self._up_gauge = metrics.redis_up.labels("redis")
        for reason in _REASONS:
            metrics.redis_errors.labels(reason)

    @property
    def is_up(self) -> bool:
        return not self._down.is_set()

    async def run(self, script: bytes, *commands: Command) -> list[Any]:
        """Runs a script once for each command, in one round trip."""
        keys = [keys[0] for keys, _ in commands]
        return cast(list[Any], await self.call(keys, lambda redis: _eval(redis, script, commands)))

    async def call(self, keys: Sequence[str], command: Callable[[Any], Awaitable[Any]]) -> Any:
        """`command` is given the client, goes to the nodes of `keys`, and is safe to send twice."""
        async with self._connections:
            if self.is_up:
                outages = self._outages
                try:
                    return await self._send(command, self._timeout)
                except Exception as error:  # redis-py lets socket, TLS and parser errors through
                    # A command sent before the last outage says nothing about Redis now.
                    if self._record(error) not in _ANSWERS and outages == self._outages:
                        self._failed_keys = keys
                        self._trip()
            raise UnavailableError(f"Redis failed ({self._last_fault})")

    async def connect(self) -> None:
        """A Redis that is away may come back, but one that refuses our URL is a mistake."""
        try:
            await self._probe()
        except InvalidInputError:
            raise
        except Exception as error:
            if self._record(error) == "denied":
                raise InvalidInputError(f"Redis at {self.address} refused: {error}") from None
            self._trip()
        else:
            self._up_gauge.set(1)

    async def recover_forever(self) -> None:
        while await self._down.wait():
            try:
                await self._probe()
            except Exception as error:
                self._record(error)
                await asyncio.sleep(PROBE_SECONDS)
            else:
                self._down.clear()
                self._up_gauge.set(1)
                log.info("redis is back", redis=self.address)

    async def _probe(self) -> None:
        """On new connections, which find a primary that has moved, to the nodes that failed."""
        await _patiently(self.client.aclose(), self._timeout)
        probes: list[Command] = [([f"{key}:probe"], []) for key in self._failed_keys]
        # A Redis that is only just in time would be up and down by turns.
        for seconds in (_CONNECT_TIMEOUTS * self._timeout, self._timeout / 2):
            await self._send(lambda redis: _eval(redis, _PROBE, probes), seconds)

    async def _send(self, command: Callable[[Any], Awaitable[Any]], seconds: float) -> Any:
        try:
            return await _patiently(command(self.client), seconds)
        except exceptions.ResponseError as error:
            is_moved = isinstance(error, exceptions.MovedError)
            if not (is_moved or "SELECT is not allowed in cluster mode" in str(error)):
                raise
        if not isinstance(self.client, RedisCluster):  # managed services give plain URLs for them
            self.client = open_client(as_cluster(self._url), self._timeout, self._clients)
            log.info("redis is a cluster", redis=self.address)
        return await _patiently(command(self.client), _CONNECT_TIMEOUTS * self._timeout)

    def _record(self, error: BaseException) -> str:
        if isinstance(error, exceptions.RedisClusterException) and error.__cause__:
            error = error.__cause__  # why the last node failed
        reason = next(name for name, kinds in _REASONS.items() if isinstance(error, kinds))
        metrics.redis_errors.labels(reason).inc()
        self._last_fault = f"{reason}: {error}"
        if time.monotonic() > self._logged_at.get(reason, -math.inf) + _LOG_SECONDS:
            self._logged_at[reason] = time.monotonic()
            log.warning("redis command failed", redis=self.address, reason=reason, error=str(error))
        return reason

    def _trip(self) -> None:
        self._outages += 1
        self._down.set()
        self._up_gauge.set(0)
        log.warning("redis is down: caching in process", redis=self.address, error=self._last_fault)


async def _eval(redis: Any, script: bytes, commands: Sequence[Command]) -> Any:
    pipeline = redis.pipeline(transaction=False)
    for keys, arguments in commands:
        pipeline.execute_command("EVAL", script, len(keys), *keys, *arguments)
    return await pipeline.execute()


async def _patiently(work: Awaitable[Any], seconds: float) -> Any:
    """Times out after many short waits, so that a stall of our own uses up only one of them."""
    task = asyncio.ensure_future(work)
    try:
        for _ in range(_TICKS):
            await asyncio.wait([task], timeout=seconds / _TICKS)
            if task.cancelled():  # inside redis-py, which is no reason to cancel our caller
                raise exceptions.ConnectionError("the connection was closed")
            if task.done():
                return task.result()
        raise asyncio.TimeoutError(f"no answer in {seconds:g} s")
    finally:
        task.cancel()


@asynccontextmanager
async def open_connection(url: str, timeout: float) -> AsyncIterator[RedisConnection]:
    clients = AsyncExitStack()
    connection = RedisConnection(url, timeout, clients)
    try:
        await connection.connect()
        async with in_background(connection.recover_forever()):
            yield connection
    finally:
        with suppress(asyncio.TimeoutError, exceptions.RedisError):  # TLS awaits a goodbye
            await _patiently(clients.aclose(), timeout)
