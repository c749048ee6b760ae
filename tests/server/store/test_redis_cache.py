"""What is particular to the cache in Redis: locks, expiry, damage and a Redis that is full."""

import asyncio
from dataclasses import replace

import pytest

from casi_server.store import redis_cache
from tests.server.store.harness import eventually, get, keys, page, put, replica, some_ids

A, B, C = IDS = some_ids(3)


@pytest.fixture
async def cache(redis_server):
    async with replica(redis_server.url) as storage:
        yield storage.cache


@pytest.fixture
async def other(redis_server):
    async with replica(redis_server.url) as storage:
        yield storage.cache


async def can_claim(cache, where=None):
    async with cache.claiming(keys([A], where)) as is_ours:
        return is_ours.all()


async def test_replicas_take_turns_on_a_query_and_a_replicas_groups_do_not(cache, other):
    async with cache.claiming(keys([B])):
        assert await can_claim(cache)
        assert not await can_claim(other)
        assert await can_claim(other, page("another query"))
    assert await can_claim(other)


async def test_replicas_do_not_take_turns_without_a_query(cache, other):
    async with cache.claiming(keys([A], page(shared=True))):
        assert await can_claim(other, page(shared=True))


async def test_a_replica_that_always_has_work_on_a_query_gives_others_a_turn(cache, monkeypatch):
    monkeypatch.setattr(redis_cache, "JOINING_SECONDS", 0)
    async with cache.claiming(keys([B])):
        assert not await can_claim(cache)


async def test_a_lock_lasts_as_long_as_its_replica(redis_server, other):
    redis = redis_server.client
    async with replica(redis_server.url) as dying:
        never_left = dying.cache.claiming(keys([A]))
        await never_left.__aenter__()
        (lock,) = redis.keys()
        first_end = redis.pexpiretime(lock)
        await eventually(lambda: redis.pexpiretime(lock) > first_end)
    await eventually(lambda: can_claim(other))


@pytest.mark.parametrize(("ttl", "seconds"), [(float("inf"), 600), (60, 60), (6000, 600)])
async def test_an_entry_lives_from_half_of_its_ttl_to_all_of_it(cache, redis_server, ttl, seconds):
    await put(cache, [A], [[1]], replace(page(), ttl=ttl))
    (name,) = redis_server.client.keys()
    assert seconds / 2 - 5 < redis_server.client.ttl(name) <= seconds


async def test_an_entry_is_read_after_its_bucket_has_ended(redis_server):
    async with replica(redis_server.url, ttl=2) as storage:
        ids, written = some_ids(10_000), []

        async def has_two_hashes():
            written.append(ids[len(written)])
            await put(storage.cache, written[-1:], [[1]])
            return redis_server.client.dbsize() == 2

        await eventually(has_two_hashes)
        assert await get(storage.cache, written[-2:]) == [[1], [1]]


async def test_a_full_hash_is_still_read_until_the_next_is_full(cache, monkeypatch):
    monkeypatch.setattr(redis_cache, "MAX_HASH_BYTES", 100)
    await put(cache, [A], [[1]])
    assert await put(cache, [A], [[9]]) == [[1]]
    await put(cache, [B], [[2]])
    assert await get(cache, IDS) == [None, [2], None]


@pytest.mark.parametrize("size", [0, 8, 16, 23])
async def test_an_entry_that_was_cut_short_is_a_miss_and_is_replaced(cache, redis_server, size):
    await put(cache, [A, B], [[1, 2], [3, 4]])
    redis, (name,) = redis_server.client, redis_server.client.keys()
    redis.hset(name, A.tobytes(), redis.hget(name, A.tobytes())[:size])
    assert await get(cache, [A, B]) == [None, [3, 4]]
    await put(cache, [A], [[5, 6]])
    assert await get(cache, [A]) == [[5, 6]]


async def test_a_key_of_another_type_is_replaced(cache, other, redis_server):
    await put(cache, [A], [[1]])
    redis_server.client.set(redis_server.client.keys()[0], "something else")
    await put(cache, [A], [[2]])
    assert await get(other, [A]) == [[2]]


async def test_a_full_redis_is_still_read_and_catches_up_later(cache, other, redis_server):
    await put(cache, [A], [[1]])
    redis_server.client.config_set("maxmemory", 1)
    assert await put(cache, [A, B, C], [[9], [2], [3]]) == [[1], [2], [3]]
    assert await asyncio.gather(can_claim(cache), get(other, [A, B])) == [True, [[1], None]]
    redis_server.client.config_set("maxmemory", 0)
    await put(other, [C], [[7]])
    assert await get(cache, IDS) == await get(other, IDS) == [[1], [2], [7]]
