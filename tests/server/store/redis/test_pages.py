"""What is particular to the cache in Redis. test_cache.py has the rest."""

import asyncio

import numpy as np
import pytest
from redis.crc import key_slot

from casi_server.store.cache import Page
from casi_server.store.redis import pages
from casi_server.store.redis.keys import ENTRY_TAGS, shard_names
from tests.server.store.harness import (
    Relay,
    eventually,
    get,
    keys,
    metric,
    page,
    put,
    replica,
    some_ids,
)

A, B, C = IDS = some_ids(3)
FIELD, OTHER_FIELD = A.tobytes(), B.tobytes()
NAME, PREVIOUS = shard_names(page(), 0)

DAMAGE = {
    "a flipped bit": lambda entries: entries[FIELD][:-1] + bytes([entries[FIELD][-1] ^ 0x80]),
    "cut short": lambda entries: entries[FIELD][:-1],
    "cut to its checksum": lambda entries: entries[FIELD][:8],
    "empty": lambda entries: b"",
    "another id's entry": lambda entries: entries[OTHER_FIELD],
    "nobody's lease": lambda entries: b"lease:nobody",
}


@pytest.fixture
async def cache(redis_server):
    async with replica(redis_server.url) as storage:
        yield storage.cache


@pytest.fixture
async def other(redis_server):
    async with replica(redis_server.url) as storage:
        yield storage.cache


@pytest.fixture(params=DAMAGE)
async def damaged(request, cache, redis_server):
    await put(cache, [A, B], [[1], [2]])
    redis_server.client.hset(NAME, FIELD, DAMAGE[request.param](redis_server.client.hgetall(NAME)))
    return cache


async def claimed(cache, ids):
    return (await cache.claim(keys(np.array(ids))))[1].tolist()


async def test_an_entry_is_pinned(cache, redis_server):
    await put(cache, np.array([[1, 2]], np.uint64), [[2.0]], Page("snapshot", b"\0\1", False))
    entry = redis_server.client.hget("casi:{u0}:2:snapshot:0001", np.array([1, 2], "<u8").tobytes())
    assert entry.hex() == "0100000000000040" + "0000000000000040"


def test_the_tags_cover_a_cluster_evenly():
    assert [key_slot(tag.encode()) // 1024 for tag in ENTRY_TAGS] == list(range(16))


async def test_a_batch_is_one_key_and_one_command_and_everything_expires(redis_server):
    ids = some_ids(250)
    async with Relay(redis_server) as relay, replica(relay.url) as storage:
        await get(storage.cache, [A])  # loads the script
        relay.sent.clear()
        await storage.cache.claim(keys(ids))
        await storage.cache.put(keys(ids), np.ones((250, 2)))
        assert sum(NAME in command for command in relay.sent) == 2
        lives = sorted(map(redis_server.client.pttl, redis_server.client.scan_iter()))
    heartbeat, entries = lives
    assert 0 < heartbeat <= 1500 < entries <= 600_000


async def test_a_miss_has_one_replica_until_it_is_filled_or_released(cache, other):
    assert await claimed(cache, [A, B]) == [True, True]
    assert await claimed(other, IDS) == [False, False, True]
    await put(cache, [A], [[1]])
    await cache.release(keys(IDS))
    assert await claimed(other, IDS) == [False, True, True]
    assert await claimed(cache, IDS) == [False, False, False]
    assert await get(other, IDS) == [[1], None, None]


async def test_concurrent_claims_give_each_id_one_replica(cache, other):
    ids = some_ids(400).reshape(20, 20, 2)
    claims = await asyncio.gather(*(claimed(each, part) for part in ids for each in (cache, other)))
    assert (np.array(claims[::2]) != np.array(claims[1::2])).all()


async def test_leases_that_could_not_be_ended_lapse(cache, other, redis_server):
    assert await claimed(cache, [A]) == [True]
    redis_server.client.config_set("maxmemory", 1)
    await put(cache, [A], [[1]])
    redis_server.client.config_set("maxmemory", 0)

    async def is_free():
        return await claimed(other, [A]) == [True]

    await eventually(is_free)


async def test_a_full_hash_is_still_read_until_the_next_is_full(cache, monkeypatch):
    monkeypatch.setattr(pages, "MAX_HASH_BYTES", 100)
    await put(cache, [A], [[1]])
    await put(cache, [B], [[2]])
    assert await put(cache, [A], [[9]]) == [[1]]
    await put(cache, [C], [[3]])
    assert await get(cache, IDS) == [None, [2], [3]]


async def test_an_entry_written_late_in_a_hashs_life_gets_a_new_one(cache, redis_server):
    await put(cache, [A], [[1]])
    redis_server.client.pexpire(NAME, 200_000)
    await put(cache, [B], [[2]])
    assert redis_server.client.pttl(PREVIOUS) <= 200_000 < redis_server.client.pttl(NAME)
    assert await get(cache, [A, B]) == [[1], [2]]


async def test_a_damaged_entry_is_a_miss_and_is_replaced(damaged):
    assert await get(damaged, [A, B]) == [None, [2]]
    assert await put(damaged, [B, A], [[9], [9]]) == [[2], [9]]
    assert await get(damaged, [A]) == [[9]]


async def test_a_damaged_entry_is_leased_to_one_replica(damaged, other):
    assert await claimed(damaged, [B, A]) == [False, True]
    assert await claimed(other, [A]) == [False]


async def test_a_damaged_entry_is_counted(cache, redis_server):
    before = metric("casi_cache_lookups_total", tier="pool", outcome="corrupt")
    redis_server.client.hset(NAME, FIELD, "garbage!")
    await claimed(cache, [A])
    assert metric("casi_cache_lookups_total", tier="pool", outcome="corrupt") == before + 1


async def test_a_key_of_another_type_is_replaced(cache, redis_server):
    redis_server.client.rpush(NAME, "x")
    assert await get(cache, [A]) == [None]
    await put(cache, [A], [[1]])
    assert redis_server.client.hexists(NAME, FIELD)


async def test_scripts_are_sent_again_when_redis_forgets_them(cache, redis_server):
    await put(cache, [B], [[2]])
    redis_server.client.script_flush()
    await put(cache, [A], [[1]])
    assert redis_server.client.hexists(NAME, FIELD)


async def test_a_full_redis_is_still_read_and_catches_up_later(cache, other, redis_server):
    await put(cache, [B], [[2]])
    refusals = metric("casi_redis_errors_total", reason="full")
    redis_server.client.config_set("maxmemory", 1)
    assert await claimed(cache, [A, B]) == [True, False]
    assert await put(cache, [A, B], [[1], [9]]) == [[1], [2]]
    assert await get(cache, [A, B]) == [[1], [2]]
    assert metric("casi_redis_errors_total", reason="full") > refusals
    assert not redis_server.client.hexists(NAME, FIELD)

    redis_server.client.config_set("maxmemory", 0)
    assert await claimed(cache, [A]) == [False]
    assert await get(other, [A]) == [[1]]


async def test_a_row_kept_in_a_fault_yields_to_the_one_in_redis(cache, other, redis_server):
    redis_server.client.config_set("maxmemory", 1)
    await put(cache, [A], [[1]])
    redis_server.client.config_set("maxmemory", 0)
    await put(other, [A], [[2]])
    assert await get(cache, [A]) == [[2]]
