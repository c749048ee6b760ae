import tracemalloc

import numpy as np

from casi_server.store.memory import RUN_OVERHEAD_BYTES, MemoryCache
from tests.server.store.harness import get, keys, page, put, some_ids

ONE = some_ids(1)


async def test_the_least_recently_used_page_goes_first():
    a, b, c = pages = [page(name) for name in "abc"]
    cache = MemoryCache(ttl=60, max_bytes=2 * (RUN_OVERHEAD_BYTES + 24))
    await put(cache, ONE, [[1]], a)
    await put(cache, ONE, [[2]], b)
    await get(cache, ONE, a)
    await put(cache, ONE, [[3]], c)
    assert [await get(cache, ONE, each) for each in pages] == [[[1]], [None], [[3]]]


async def test_a_row_larger_than_the_cache_is_returned_and_evicts_nothing():
    a, b = ids = some_ids(2)
    cache = MemoryCache(ttl=60, max_bytes=2000)
    await put(cache, [a], [[1]])
    assert await put(cache, [b], [[7] * 250]) == [[7] * 250]
    assert await get(cache, ids) == [[1], None]


async def test_a_page_larger_than_the_cache_keeps_its_newest_entries():
    cache, ids = MemoryCache(ttl=60, max_bytes=2**20), some_ids(100_000)
    for part in np.split(ids, 400):
        await cache.put(keys(part), np.ones((250, 2)))
    found = (await cache.get(keys(ids))).found
    assert found[-20_000:].all()
    assert found.sum() <= 2**20 / 32


async def test_the_default_size_holds_a_scorers_step_of_128_groups():
    cache, ids = MemoryCache(ttl=60, max_bytes=64 * 2**20), some_ids(4000)
    for group in range(128):
        for part in np.split(ids, 4):
            await cache.put(keys(part, page(str(group))), np.ones((1000, 2)))
    assert all([(await cache.get(keys(ids, page(str(group))))).found.all() for group in range(128)])


async def test_real_memory_stays_within_the_bound_for_tiny_pages():
    bound = 2**20
    cache = MemoryCache(ttl=60, max_bytes=bound)
    tracemalloc.start()
    try:
        for number in range(3000):
            await put(cache, ONE, [[1]], page(str(number)))
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert bound / 2 < used <= bound


async def test_rows_of_two_widths_by_turns_still_make_few_runs():
    cache, ids = MemoryCache(ttl=60, max_bytes=2**26), some_ids(300 * 264)
    for part in np.split(ids, 300):
        await cache.put(keys(part[:8]), np.ones((8, 255)))
        await cache.put(keys(part[8:]), np.ones((256, 1)))
    assert len(cache) < 20
    assert (await cache.get(keys(ids))).found.all()
