"""What every store must do."""

import asyncio
import random
from contextlib import nullcontext

import pytest

from casi_server.store import memory
from casi_server.store.contract import Claim
from casi_server.store.redis import entries
from tests.server.store.harness import eventually, lookups, lookups_since, replica, some_keys
from tests.server.store.topologies import cluster, cluster_url
from tests.servers import RedisServer, free_port

MINE, THEIRS = Claim.MINE, Claim.THEIRS


@pytest.fixture(scope="module", params=["memory", "redis", "cluster", "redis away", "redis full"])
def url(request):
    if request.param == "cluster":
        with cluster() as nodes:
            yield cluster_url(nodes[:1])
    elif request.param == "redis away":
        yield f"redis://127.0.0.1:{free_port()}"
    else:
        flags = ["--maxmemory", 1] if request.param == "redis full" else []
        with nullcontext() if request.param == "memory" else RedisServer(*flags) as server:
            yield server and server.url


@pytest.fixture
async def store(url):
    async with replica(url) as storage:
        yield storage.store


@pytest.fixture
def keys(request):
    return some_keys(3, request.node.name)


async def test_values_come_back_in_the_order_asked(store, keys):
    a, b, c = keys
    assert await store.put("pool", [a, c], [b"A", b"C"]) == [b"A", b"C"]
    assert await store.get("pool", [c, b, a, c]) == [b"C", None, b"A", b"C"]


async def test_any_bytes_are_a_value(store, keys):
    values = [b"", b"lease:me", bytes(range(256))]
    await store.put("pool", keys, values)
    assert await store.get("pool", keys) == values
    assert await store.claim("pool", keys, "me") == values


async def test_the_first_value_stands(store, keys):
    a, b, _ = keys
    await store.put("pool", [a], [b"first"])
    assert await store.put("pool", [a, b, b], [b"second", b"x", b"y"]) == [b"first", b"x", b"x"]


async def test_tiers_are_apart(store, keys):
    await store.put("pool", keys, keys)
    assert await store.get("snapshot", keys) == [None] * 3
    assert await store.claim("candidate", keys, "me") == [MINE] * 3


async def test_no_keys(store):
    assert await store.get("pool", []) == []
    assert await store.put("pool", [], []) == []
    assert await store.claim("pool", [], "me") == []
    await store.release("pool", [], "me")


async def test_a_miss_has_one_owner_until_it_is_filled(store, keys):
    a, b, c = keys
    assert await store.claim("pool", [a, b], "one") == [MINE, MINE]
    assert await store.claim("pool", keys, "two") == [THEIRS, THEIRS, MINE]
    assert await store.get("pool", keys) == [None] * 3
    await store.put("pool", [a], [b"A"])
    assert await store.claim("pool", [a, b, c], "one") == [b"A", MINE, THEIRS]


async def test_release_ends_only_the_owners_leases(store, keys):
    a, b, c = keys
    await store.claim("pool", [a, c], "one")
    await store.claim("pool", [b], "two")
    await store.put("pool", [c], [b"C"])
    await store.release("pool", keys, "one")
    assert await store.claim("pool", keys, "three") == [MINE, THEIRS, b"C"]


async def test_a_lease_that_is_not_renewed_passes_on(store, keys, monkeypatch):
    monkeypatch.setattr(memory, "LEASE_SECONDS", 0.4)
    monkeypatch.setattr(entries, "LEASE_SECONDS", 0.4)
    renewed, dropped, _ = keys
    await store.claim("pool", [renewed, dropped], "one")

    async def dropped_is_free():
        await store.claim("pool", [renewed], "one")
        answers = await store.claim("pool", [renewed, dropped], "two")
        assert answers[0] is THEIRS
        return answers[1] is MINE

    await eventually(dropped_is_free)


async def test_entries_expire(url, keys):
    async with replica(url, ttl=0.05) as storage:
        await storage.store.put("pool", keys, keys)
        await asyncio.sleep(0.1)
        assert await storage.store.get("pool", keys) == [None] * 3


async def test_lookups_are_counted_once(store, keys):
    await store.put("pool", keys[:1], [b"A"])
    before = lookups()
    await store.get("pool", keys)
    assert lookups_since(before) == {"hit": 1, "miss": 2}
    before = lookups()
    await store.claim("pool", keys, "one")
    await store.claim("pool", keys[1:], "one")
    await store.claim("pool", keys[1:], "two")
    assert lookups_since(before) == {"hit": 1, "miss": 2}


async def test_more_keys_and_bytes_than_one_command_takes(store):
    keys = some_keys(9000, "many")
    values = [key * 100_000 if i % 4000 == 0 else key for i, key in enumerate(keys)]
    assert await store.claim("pool", keys, "me") == [MINE] * len(keys)
    assert await store.put("pool", keys[::2], values[::2]) == values[::2]
    await store.release("pool", keys, "me")
    expected = [MINE if i % 2 else value for i, value in enumerate(values)]
    assert await store.claim("pool", keys, "next") == expected


async def test_concurrent_claims_give_each_key_one_owner(store):
    keys = some_keys(40, "contended")
    claims = await asyncio.gather(*(store.claim("pool", keys, str(owner)) for owner in range(120)))
    assert [column.count(MINE) for column in zip(*claims, strict=True)] == [1] * len(keys)


async def test_random_calls_agree_with_two_dictionaries(store, monkeypatch):
    monkeypatch.setattr(memory, "LEASE_SECONDS", 600)
    monkeypatch.setattr(entries, "LEASE_SECONDS", 600)
    rng, universe = random.Random(0), some_keys(150, "random")
    values, owners = {}, {}

    def claim(key, owner):
        if key in values:
            return values[key]
        return MINE if owners.setdefault(key, owner) == owner else THEIRS

    for _ in range(60):
        keys, owner = rng.choices(universe, k=rng.randrange(12)), rng.choice("ab")
        assert await store.claim("pool", keys, owner) == [claim(key, owner) for key in keys]
        filled = rng.choices(keys + universe[:1], k=2)
        new = [rng.randbytes(8) for _ in filled]
        assert await store.put("pool", filled, new) == list(map(values.setdefault, filled, new))
        released = rng.choices(universe, k=20)
        await store.release("pool", released, owner)
        owners = {key: who for key, who in owners.items() if who != owner or key not in released}
        assert await store.get("pool", keys) == [values.get(key) for key in keys]
