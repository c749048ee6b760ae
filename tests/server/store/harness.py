"""What the store's tests share: a replica's storage, and a network that misbehaves."""

import asyncio
import hashlib
import signal
import time
from contextlib import contextmanager, suppress

import numpy as np
from prometheus_client import REGISTRY

from casi_server.store.cache import Keys, Page
from casi_server.store.storage import open_storage


def replica(url, *, default_budget=None, timeout=2.0, ttl=600, caps=dict):
    return open_storage(
        redis_url=url,
        redis_timeout=timeout,
        ttl=ttl,
        cache_bytes=2**26,
        default_budget=default_budget,
        caps=caps,
    )


def some_ids(count, seed=0):
    return np.random.default_rng(seed).integers(2**64, size=(count, 2), dtype=np.uint64)


def page(name="", *, shared=False):
    return Page("pool", hashlib.sha256(name.encode()).digest()[:16], shared)


def keys(ids, where=None):
    return Keys.on(where or page(), np.array(ids, np.uint64))


async def put(cache, ids, rows, where=None):
    standing = await cache.put(keys(ids, where), np.array(rows, float))
    return standing.tolist()


async def get(cache, ids, where=None):
    """Each id's row as a list, or None."""
    rows = await cache.get(keys(ids, where))
    return [
        row.tolist() if found else None for row, found in zip(rows.numbers, rows.found, strict=True)
    ]


def metric(name, **labels):
    return REGISTRY.get_sample_value(name, labels)


async def eventually(condition, seconds=30):
    """Waits, with the event loop running, for a plain or async condition to be true."""
    deadline = time.monotonic() + seconds
    while True:
        answer = condition()
        if await answer if asyncio.iscoroutine(answer) else answer:
            return
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        await asyncio.sleep(0.02)


async def until_redis_is(up):
    await eventually(lambda: metric("casi_redis_up", store="redis") == up)


async def spend(storage, run, calls):
    async with storage.budgets.paying(run, calls) as bill:
        bill.made = calls


@contextmanager
def paused(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


class Relay:
    """Passes bytes to a Redis and back. It records commands, and can lose or delay some."""

    def __init__(self, server):
        self._port = server.port
        self._writers = []
        self.sent = []
        self.delay = 0
        self._marker = None

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"redis://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        for writer in self._writers:
            writer.close()

    def lose(self, marker, *, times, delivered):
        """Cuts the connection on commands that contain `marker`, after or before Redis has them."""
        self._marker, self._times, self._delivered = marker, times, delivered
        self.lost = []

    async def deliver(self, command):
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        writer.write(command)
        reply = await reader.read(2**16)
        writer.close()
        assert not reply.startswith(b"-"), reply

    async def _serve(self, from_client, to_client):
        from_redis, to_redis = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers += [to_client, to_redis]
        with suppress(ConnectionError, asyncio.CancelledError):
            await asyncio.gather(
                self._pass(from_client, to_redis, self._command_gets_through),
                self._pass(from_redis, to_client, self._reply_gets_through),
            )

    async def _pass(self, reader, writer, gets_through):
        while (data := await reader.read(2**20)) and await gets_through(data):
            writer.write(data)
        writer.close()

    async def _command_gets_through(self, command):
        self.sent.append(command)
        if self._marker is None or self._marker not in command or len(self.lost) == self._times:
            return True
        self.lost.append(command)
        if self._delivered:
            await self.deliver(command)
        return False

    async def _reply_gets_through(self, _):
        await asyncio.sleep(self.delay)
        return True
