"""Redis down, hung and slow."""

import asyncio
import signal
import time

from casi_server.store.contract import Claim
from casi_server.store.redis.keys import entry_names
from tests.server.store.harness import (
    Relay,
    eventually,
    metric,
    paused,
    replica,
    some_keys,
    until_redis_is,
)
from tests.servers import RedisServer

KEY, OTHER = some_keys(2)
NAME, OTHER_NAME = entry_names("pool", [KEY, OTHER])


def timeouts():
    return metric("casi_redis_errors_total", reason="timeout")


async def answers_without_waiting(call):
    """A coroutine that ends in its first step has waited for nothing."""
    task = asyncio.create_task(call)
    await asyncio.sleep(0)
    assert task.done()
    return task.result()


async def test_it_starts_without_redis_and_finds_it_later(redis_server):
    redis_server.stop()
    async with replica(redis_server.url) as storage:
        assert metric("casi_redis_up", store="redis") == 0
        await storage.store.put("pool", [KEY], [b"kept"])
        redis_server.start()
        await until_redis_is(up=True)
        assert await storage.store.get("pool", [KEY]) == [b"kept"]
        assert redis_server.client.exists(NAME)


async def test_it_outlives_a_killed_redis(redis_server):
    async with replica(redis_server.url) as storage:
        await storage.store.claim("pool", [KEY], "me")
        redis_server.stop(signal.SIGKILL)
        assert await storage.store.claim("pool", [KEY], "me") == [Claim.MINE]
        assert await storage.store.put("pool", [KEY], [b"kept"]) == [b"kept"]
        assert await storage.store.claim("pool", [KEY], "next") == [b"kept"]
        redis_server.start()
        await until_redis_is(up=True)
        await storage.store.put("pool", [OTHER], [b"new"])
        assert redis_server.client.exists(OTHER_NAME)


async def test_a_hung_redis_costs_one_time_out(redis_server):
    async with replica(redis_server.url, timeout=0.3) as storage:
        store = storage.store
        await store.put("pool", [KEY], [b"value"])
        with paused(redis_server):
            before = timeouts()
            waiting = [store.get("pool", [KEY]) for _ in range(200)]
            assert await asyncio.gather(*waiting) == [[None]] * 200
            assert 0 < timeouts() - before < 50  # those queued for a connection were not sent
            assert await answers_without_waiting(store.put("pool", [OTHER], [b"x"])) == [b"x"]
            assert await answers_without_waiting(store.get("pool", [OTHER])) == [b"x"]
        await until_redis_is(up=True)
        assert await store.get("pool", [OTHER, KEY]) == [b"x", b"value"]


async def test_a_slow_redis_stays_down_until_it_is_quick_again(redis_server):
    async with Relay(redis_server) as relay, replica(relay.url, timeout=0.3) as storage:
        await storage.store.put("pool", [KEY], [b"value"])
        relay.delay = 1
        await until_redis_is(up=False)
        relay.delay = 0.29  # within the time-out, but only just
        before = timeouts()

        def two_probes_failed():
            assert metric("casi_redis_up", store="redis") == 0
            return timeouts() >= before + 2

        await eventually(two_probes_failed)
        relay.delay = 0
        await until_redis_is(up=True)
        assert await storage.store.get("pool", [KEY]) == [b"value"]


async def test_our_own_stalls_are_not_time_outs(redis_server):
    async with replica(redis_server.url, timeout=0.2) as storage:
        await storage.store.put("pool", [KEY], [b"value"])
        before = timeouts()
        reading = asyncio.gather(*(storage.store.get("pool", [KEY]) for _ in range(8)))
        for _ in range(4):
            await asyncio.sleep(0)
            time.sleep(0.25)
        assert await reading == [[b"value"]] * 8
        assert timeouts() == before


async def test_connections_that_redis_closed_are_replaced_unnoticed(redis_server):
    async with replica(redis_server.url) as storage:
        await storage.store.put("pool", [KEY], [b"value"])
        redis_server.client.client_kill_filter(_type="normal")
        assert await storage.store.get("pool", [KEY]) == [b"value"]


async def test_a_cancelled_call_leaves_no_reply_for_the_next(redis_server):
    async with replica(redis_server.url) as storage:
        await storage.store.put("pool", [KEY, OTHER], [b"value", b"other"])
        for steps in range(12):
            cancelled = asyncio.create_task(storage.store.get("pool", [OTHER]))
            for _ in range(steps):
                await asyncio.sleep(0)
            cancelled.cancel()
            assert await storage.store.get("pool", [KEY]) == [b"value"]


async def test_a_demoted_primary_is_down_until_it_takes_writes(redis_server):
    async with replica(redis_server.url) as storage:
        with RedisServer() as successor:
            redis_server.client.replicaof("127.0.0.1", successor.port)
            assert await storage.store.put("pool", [KEY], [b"kept"]) == [b"kept"]
            await until_redis_is(up=False)
            redis_server.client.replicaof("NO", "ONE")
            await until_redis_is(up=True)
