"""What every cache must do."""

import asyncio
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from casi_server.store.cache import Keys
from harness.servers import RedisServer, free_port
from tests.server.store.harness import get, keys, page, put, replica, some_ids
from tests.server.store.topologies import cluster, cluster_url

A, B, C = IDS = some_ids(3)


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
async def cache(url):
    async with replica(url) as storage:
        yield storage.cache


@pytest.fixture(params=[False, True], ids=["one query", "shared"])
def own(request):
    return page(request.node.name, shared=request.param)


async def test_rows_come_back_in_the_order_asked_and_go_on_in_zeros(cache, own):
    assert await put(cache, [A], [[1]], own) == [[1]]
    assert await put(cache, [C], [[0, -2, 0]], own) == [[0, -2, 0]]
    assert await get(cache, [C, B, A], own) == [[0, -2, 0], None, [1, 0, 0]]


async def test_the_first_row_stands(cache, own):
    await put(cache, [A], [[1]], own)
    assert await put(cache, [B, A], [[2], [3]], own) == [[2], [1]]


async def test_pages_are_apart_and_both_halves_of_an_id_count(cache, own):
    await put(cache, [A], [[1]], own)
    assert await get(cache, [A], page("another")) == [None]
    assert await get(cache, [[A[0], B[1]], [B[0], A[1]]], own) == [None, None]


async def test_one_call_takes_several_pages(cache, own):
    other = page(f"beside {own}")
    both = Keys(np.array([A, A, B]), [own, other], np.array([1, 0, 1]))
    await cache.put(both, np.array([[1.0], [2], [3]]))
    assert (await cache.get(both)).numbers.tolist() == [[1], [2], [3]]
    assert await get(cache, [A, B], own) == [[2], None]


async def test_no_ids(cache, own):
    assert await get(cache, IDS[:0], own) == []
    assert len(await cache.put(keys(IDS[:0], own), np.zeros((0, 2)))) == 0


async def test_a_lone_replica_claims_everything(cache, own):
    async with cache.claiming(keys(IDS, own)) as first, cache.claiming(keys(IDS, own)) as second:
        assert first.tolist() == second.tolist() == [True] * 3


@pytest.mark.parametrize(("of_cache", "of_page"), [(0.05, 600), (600, 0.05)])
async def test_entries_expire_by_the_lower_ttl(url, own, of_cache, of_page):
    own = replace(own, ttl=of_page)
    async with replica(url, ttl=of_cache) as storage:
        await put(storage.cache, [A], [[1]], own)
        await asyncio.sleep(0.1)
        assert await get(storage.cache, [A], own) == [None]


async def test_more_ids_and_bytes_than_one_command_takes(cache, own):
    ids, numbers = some_ids(9000), np.arange(4500 * 200.0).reshape(4500, 200)
    np.testing.assert_array_equal(await cache.put(keys(ids[::2], own), numbers), numbers)
    rows = await cache.get(keys(ids, own))
    assert rows.found.tolist() == [True, False] * 4500
    np.testing.assert_array_equal(rows.numbers[::2], numbers)


async def test_random_calls_agree_with_a_dictionary(cache, own):
    rng, ids, stored = np.random.default_rng(0), some_ids(300), {}

    def padded(rows):
        return [row and row + [0] * (4 - len(row)) for row in rows]

    for _ in range(60):
        places = rng.permutation(300)[: rng.integers(1, 12)]
        new = rng.integers(1, 9, (len(places), rng.integers(1, 5))).tolist()
        standing = list(map(stored.setdefault, places, new))
        assert padded(await put(cache, ids[places], new, own)) == padded(standing)
        places = rng.permutation(300)[:30]
        assert padded(await get(cache, ids[places], own)) == padded(map(stored.get, places))
