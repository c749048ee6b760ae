"""What is particular to the cache in Redis. test_contract.py has the rest."""

import pytest
from redis.crc import key_slot

from casi_server.store.contract import Claim
from casi_server.store.redis.keys import ENTRY_TAGS, entry_names
from tests.server.store.harness import Relay, lookups, lookups_since, metric, replica, some_keys

KEY, OTHER = some_keys(2)
NAME, OTHER_NAME = entry_names("pool", [KEY, OTHER])

DAMAGE = {
    "a flipped bit": lambda redis: redis.setbit(NAME, 40, not redis.getbit(NAME, 40)),
    "cut short": lambda redis: redis.set(NAME, redis.get(NAME)[:-1]),
    "empty": lambda redis: redis.set(NAME, b""),
    "another key's entry": lambda redis: redis.set(NAME, redis.get(OTHER_NAME)),
    "a list": lambda redis: (redis.delete(NAME), redis.rpush(NAME, "x")),
    "a lease without end": lambda redis: redis.set(NAME, b"lease:nobody"),
}


@pytest.fixture
async def store(redis_server):
    async with replica(redis_server.url) as storage:
        yield storage.store


@pytest.fixture(params=DAMAGE)
async def damaged(request, store, redis_server):
    await store.put("pool", [KEY, OTHER], [b"old", b"other"])
    DAMAGE[request.param](redis_server.client)
    return store


async def test_an_entry_is_pinned(store, redis_server):
    await store.put("snapshot", [bytes(range(24))], [b"value"])
    name = b"casi:{u0}:1:snapshot:000102030405060708090a0b0c0d0e0f1011121314151617"
    assert redis_server.client.get(name) == bytes.fromhex("46df3f2f0e39c50a") + b"value"


def test_the_tags_cover_a_cluster_evenly():
    assert [key_slot(tag.encode()) // 1024 for tag in ENTRY_TAGS] == list(range(16))


async def test_everything_in_the_cache_expires(store, redis_server):
    await store.claim("pool", [KEY, OTHER], "me")
    await store.put("pool", [KEY], [b"value"])
    lifetimes = {name: redis_server.client.pttl(name) for name in redis_server.client.scan_iter()}
    assert lifetimes.keys() == {NAME, OTHER_NAME}
    assert 0 < lifetimes[OTHER_NAME] <= 3000 < lifetimes[NAME] <= 600_000


async def test_a_damaged_entry_is_a_counted_miss_and_is_replaced(damaged, redis_server):
    before = lookups()
    assert await damaged.get("pool", [KEY, OTHER]) == [None, b"other"]
    assert lookups_since(before) in ({"hit": 1, "corrupt": 1}, {"hit": 1, "miss": 1})
    assert await damaged.put("pool", [OTHER, KEY], [b"new", b"new"]) == [b"other", b"new"]
    assert await damaged.get("pool", [KEY]) == [b"new"]
    assert redis_server.client.ttl(NAME) > 0


async def test_a_damaged_entry_is_leased_to_one_owner(damaged):
    before = lookups()
    assert await damaged.claim("pool", [OTHER, KEY], "one") == [b"other", Claim.MINE]
    assert await damaged.claim("pool", [KEY], "two") == [Claim.THEIRS]
    assert lookups_since(before) == {"hit": 1, "corrupt": 1}


async def test_each_call_of_a_batch_is_one_command(redis_server):
    keys = some_keys(250)
    async with Relay(redis_server) as relay, replica(relay.url) as storage:
        await storage.store.put("snapshot", [KEY], [b"loads the script"])
        relay.sent.clear()
        await storage.store.get("pool", keys)
        await storage.store.claim("pool", keys, "me")
        await storage.store.put("pool", keys, keys)
        assert sum(NAME in command for command in relay.sent) == 3


async def test_scripts_are_sent_again_when_redis_forgets_them(store, redis_server):
    await store.put("pool", [OTHER], [b"other"])
    redis_server.client.script_flush()
    await store.put("pool", [KEY], [b"value"])
    assert redis_server.client.exists(NAME)


async def test_a_full_redis_is_still_read_and_catches_up_later(store, redis_server):
    await store.put("pool", [OTHER], [b"other"])
    refusals = metric("casi_redis_errors_total", reason="full")
    redis_server.client.config_set("maxmemory", 1)
    assert await store.claim("pool", [KEY, OTHER], "me") == [Claim.MINE, b"other"]
    assert await store.put("pool", [KEY, OTHER], [b"kept", b"second"]) == [b"kept", b"other"]
    assert await store.get("pool", [KEY, OTHER]) == [b"kept", b"other"]
    assert metric("casi_redis_errors_total", reason="full") > refusals
    assert not redis_server.client.exists(NAME)

    redis_server.client.config_set("maxmemory", 0)
    assert await store.claim("pool", [KEY], "me") == [b"kept"]
    async with replica(redis_server.url) as other:
        assert await other.store.get("pool", [KEY]) == [b"kept"]


async def test_a_value_kept_in_a_fault_yields_to_the_one_in_redis(store, redis_server):
    redis_server.client.config_set("maxmemory", 1)
    await store.put("pool", [KEY], [b"noisy"])
    redis_server.client.config_set("maxmemory", 0)
    async with replica(redis_server.url) as other:
        await other.store.put("pool", [KEY], [b"agreed"])
    assert await store.get("pool", [KEY]) == [b"agreed"]
