"""Redis down, hung and slow."""

import asyncio
import signal
import time

from harness.servers import RedisServer
from tests.server.store.harness import (
    Relay,
    eventually,
    get,
    keys,
    metric,
    paused,
    put,
    replica,
    some_ids,
    until_redis_is,
)

KEY, OTHER = some_ids(2)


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
        await put(storage.cache, [KEY], [[1]])
        redis_server.start()
        await until_redis_is(up=True)
        assert await get(storage.cache, [KEY]) == [[1]]
        assert redis_server.client.keys("*:pool:*")


async def test_it_outlives_a_killed_redis(redis_server):
    async with replica(redis_server.url) as storage:
        async with storage.cache.claiming(keys([KEY])):
            redis_server.stop(signal.SIGKILL)
        async with storage.cache.claiming(keys([KEY])) as is_ours:
            assert is_ours.all()
        assert await put(storage.cache, [KEY], [[1]]) == await get(storage.cache, [KEY]) == [[1]]
        redis_server.start()
        await until_redis_is(up=True)
        await put(storage.cache, [OTHER], [[2]])
        assert redis_server.client.keys("*:pool:*")


async def test_a_hung_redis_costs_one_time_out(redis_server):
    async with replica(redis_server.url, timeout=0.3) as storage:
        cache = storage.cache
        await put(cache, [KEY], [[3]])
        with paused(redis_server):
            before = timeouts()
            waiting = [get(cache, [KEY]) for _ in range(200)]
            assert await asyncio.gather(*waiting) == [[None]] * 200
            assert 0 < timeouts() - before < 50  # those queued for a connection were not sent
            assert await answers_without_waiting(put(cache, [OTHER], [[4]])) == [[4]]
            assert await answers_without_waiting(get(cache, [OTHER])) == [[4]]
        await until_redis_is(up=True)
        assert await get(cache, [OTHER, KEY]) == [[4], [3]]


async def test_a_slow_redis_stays_down_until_it_is_quick_again(redis_server):
    async with Relay(redis_server) as relay, replica(relay.url, timeout=0.3) as storage:
        await put(storage.cache, [KEY], [[3]])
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
        assert await get(storage.cache, [KEY]) == [[3]]


async def test_our_own_stalls_are_not_time_outs(redis_server):
    async with replica(redis_server.url, timeout=0.2) as storage:
        await put(storage.cache, [KEY], [[3]])
        before = timeouts()
        reading = asyncio.gather(*(get(storage.cache, [KEY]) for _ in range(8)))
        for _ in range(4):
            await asyncio.sleep(0)
            time.sleep(0.25)
        assert await reading == [[[3]]] * 8
        assert timeouts() == before


async def test_connections_that_redis_closed_are_replaced_unnoticed(redis_server):
    async with replica(redis_server.url) as storage:
        await put(storage.cache, [KEY], [[3]])
        redis_server.client.client_kill_filter(_type="normal")
        assert await get(storage.cache, [KEY]) == [[3]]


async def test_a_cancelled_call_leaves_no_reply_for_the_next(redis_server):
    async with replica(redis_server.url) as storage:
        await put(storage.cache, [KEY, OTHER], [[3], [5]])
        for steps in range(12):
            cancelled = asyncio.create_task(get(storage.cache, [OTHER]))
            for _ in range(steps):
                await asyncio.sleep(0)
            cancelled.cancel()
            assert await get(storage.cache, [KEY]) == [[3]]


async def test_a_demoted_primary_is_down_until_it_takes_writes(redis_server):
    async with replica(redis_server.url) as storage:
        with RedisServer() as successor:
            redis_server.client.replicaof("127.0.0.1", successor.port)
            assert await put(storage.cache, [KEY], [[1]]) == [[1]]
            await until_redis_is(up=False)
            redis_server.client.replicaof("NO", "ONE")
            await until_redis_is(up=True)
