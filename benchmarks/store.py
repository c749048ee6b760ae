"""Times the stores beside plain redis-py, which sends a command for each key in one pipeline.

    python -m benchmarks.store

A round looks up fresh keys, stores them, and reads them back. The figures are CPU time.
"""

import functools
import os
import time

import uvloop
from redis.asyncio import Redis

from casi_server.store.storage import open_storage
from tests.servers import RedisServer

# Entries, bytes in each, rounds.
BATCHES = [(128, 250, 300), (250, 8, 300), (128, 32_768, 20)]
TTL = 600


async def with_store(store, keys, values):
    await store.get("pool", keys)
    await store.put("pool", keys, values)
    assert await store.get("pool", keys) == values


async def with_pipeline(redis, keys, values):
    await redis.mget(keys)
    pipeline = redis.pipeline(transaction=False)
    for key, value in zip(keys, values, strict=True):
        pipeline.set(key, value, ex=TTL, nx=True)
    await pipeline.execute()
    assert await redis.mget(keys) == values


async def milliseconds(server, one_round, entries, size, rounds):
    """In this process, and in Redis."""

    def clocks():
        cpu = server.client.info("cpu")
        return time.process_time(), cpu["used_cpu_user"] + cpu["used_cpu_sys"]

    batches = [[os.urandom(24) for _ in range(entries)] for _ in range(rounds)]
    values = [os.urandom(size) for _ in range(entries)]
    server.client.flushall()
    before = clocks()
    for keys in batches:
        await one_round(keys, values)
    return [(end - start) / rounds * 1000 for start, end in zip(before, clocks(), strict=True)]


async def main(server):
    opening = functools.partial(
        open_storage, redis_timeout=10, ttl=TTL, cache_bytes=2**26, default_budget=None
    )
    async with (
        opening(redis_url=None) as memory,
        opening(redis_url=server.url) as shared,
        Redis.from_url(server.url) as redis,
    ):
        ways = {
            "in-process store": functools.partial(with_store, memory.store),
            "Redis store": functools.partial(with_store, shared.store),
            "plain pipeline": functools.partial(with_pipeline, redis),
        }
        for batch in BATCHES:
            print(f"{batch[0]} entries of {batch[1]:,} bytes, ms a round")
            for name, one_round in ways.items():
                ours, in_redis = await milliseconds(server, one_round, *batch)
                print(f"  {name:18}{ours:7.2f} here{in_redis:7.2f} in Redis")


if __name__ == "__main__":
    with RedisServer() as redis_server:
        uvloop.run(main(redis_server))
