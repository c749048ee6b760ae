"""The way to Redis, with a breaker, so that an outage costs one time-out and not one a group."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from importlib.resources import files
from typing import Any

import structlog
from cachetools import TTLCache
from redis import exceptions
from redis.asyncio import RedisCluster

from casi.errors import InvalidInputError
from casi_server import metrics
from casi_server.store.redis.keys import PROBES
from casi_server.store.redis.urls import as_cluster, open_client, without_secrets

log = structlog.get_logger()

MAX_CONNECTIONS = 32
PROBE_SECONDS = 0.2
_CONNECT_TIMEOUTS = 4  # connecting takes several round trips, and may pass over nodes that hang
_TICKS = 20
_LOG_SECONDS = 60

_SCRIPTS = {
    file.name.removesuffix(".lua"): file.read_bytes()
    for file in (files(__package__) / "scripts").iterdir()
}

Argument = bytes | str | int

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


class RedisFault(Exception):
    """A command failed, or was not sent because Redis is down."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason = reason

    @property
    def in_doubt(self) -> bool:
        """Whether the command may have taken effect all the same, or may yet."""
        return self.reason not in ("down", *_ANSWERS)


class Link:
    """Runs commands while Redis is up. While it is down they fail at once, and a probe runs."""

    def __init__(self, url: str, timeout: float, clients: AsyncExitStack) -> None:
        self.clustered = False  # whether a command's keys must share a slot
        self._url = url
        self._clients = clients
        self._timeout = timeout
        self._connections = asyncio.Semaphore(MAX_CONNECTIONS)
        self._down = asyncio.Event()
        self._outages = 0
        self._last_fault = "not connected yet"
        self._logged: TTLCache[str, bool] = TTLCache(len(_REASONS), _LOG_SECONDS)
        self._up_gauge = metrics.redis_up.labels("redis")
        for reason in _REASONS:
            metrics.redis_errors.labels(reason)
        self._open(url)
        self.address = without_secrets(url)

    async def command(self, *words: Argument) -> Any:
        return await self._call(lambda: self._client.execute_command(*words))

    async def run(
        self, script: str, keys: Sequence[bytes | str], arguments: Sequence[Argument] = ()
    ) -> Any:
        """Runs the file of that name in scripts/."""
        return await self._call(lambda: self._scripts[script](keys, arguments))

    async def connect(self) -> None:
        """A Redis that is away may come back, but one that refuses our URL is a mistake."""
        try:
            await self._probe()
        except InvalidInputError:
            raise
        except Exception as error:
            fault = self._record(error)
            if fault.reason == "denied":
                raise InvalidInputError(f"Redis at {self.address} refused: {error}") from None
            self._trip(fault)
        else:
            self._up_gauge.set(1)

    async def recover_forever(self) -> None:
        while await self._down.wait():
            try:
                await self._probe()
            except Exception as error:
                self._last_fault = str(self._record(error))
                await asyncio.sleep(PROBE_SECONDS)
            else:
                self._down.clear()
                self._up_gauge.set(1)
                log.info("redis is back", redis=self.address)

    async def _call(self, start: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        async with self._connections:
            if self._down.is_set():
                raise RedisFault("down", self._last_fault)
            outages = self._outages
            try:
                return await _patiently(start(), self._timeout)
            except Exception as error:  # redis-py lets socket, TLS and parser errors through
                fault = self._record(error)
                # A command sent before the last outage says nothing about Redis now.
                if fault.reason not in _ANSWERS and outages == self._outages:
                    self._trip(fault)
                raise fault from error

    def _open(self, url: str) -> None:
        self._client = open_client(url, self._timeout, self._clients)
        self._scripts = {name: self._client.register_script(lua) for name, lua in _SCRIPTS.items()}

    async def _probe(self) -> None:
        # New connections find a primary that has moved.
        await _patiently(self._client.aclose(), self._timeout)
        try:
            await self._probe_slots()
        except exceptions.ResponseError as error:
            is_moved = isinstance(error, exceptions.MovedError)
            if not (is_moved or "SELECT is not allowed in cluster mode" in str(error)):
                raise
            # Managed services give out plain URLs for clusters.
            self._open(as_cluster(self._url))
            log.info("redis is a cluster", redis=self.address)
            await self._probe_slots()

    async def _probe_slots(self) -> None:
        self.clustered = isinstance(self._client, RedisCluster) or not await self._mixes_slots()
        for key in PROBES if self.clustered else PROBES[:1]:
            await _patiently(self._scripts["probe"]([key]), _CONNECT_TIMEOUTS * self._timeout)
            # A Redis that is only just in time would be up and down by turns.
            await _patiently(self._scripts["probe"]([key]), self._timeout / 2)

    async def _mixes_slots(self) -> bool:
        """A cluster refuses to, even where one node or one proxy serves all of its slots."""
        try:
            await _patiently(self._scripts["probe"](PROBES), _CONNECT_TIMEOUTS * self._timeout)
        except exceptions.ResponseError:  # any other cause will fail the probes that follow
            return False
        return True

    def _record(self, error: BaseException) -> RedisFault:
        if isinstance(error, exceptions.RedisClusterException) and error.__cause__:
            error = error.__cause__  # why the last node failed
        reason = next(name for name, kinds in _REASONS.items() if isinstance(error, kinds))
        metrics.redis_errors.labels(reason).inc()
        if reason not in self._logged:
            self._logged[reason] = True
            log.warning("redis command failed", redis=self.address, reason=reason, error=str(error))
        return RedisFault(reason, str(error))

    def _trip(self, fault: RedisFault) -> None:
        self._outages += 1
        self._last_fault = str(fault)
        self._down.set()
        self._up_gauge.set(0)
        log.warning("redis is down: caching in process", redis=self.address, error=str(fault))


async def _patiently(work: Coroutine[Any, Any, Any], seconds: float) -> Any:
    """Times out after many short waits, so that a stall of our own uses up only one of them."""
    task = asyncio.create_task(work)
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
async def in_background(*loops: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(loop) for loop in loops]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


@asynccontextmanager
async def open_link(url: str, timeout: float) -> AsyncIterator[Link]:
    clients = AsyncExitStack()
    link = Link(url, timeout, clients)
    try:
        await link.connect()
        async with in_background(link.recover_forever()):
            yield link
    finally:
        with suppress(asyncio.TimeoutError, exceptions.RedisError):  # TLS awaits a goodbye
            await _patiently(clients.aclose(), timeout)
