import tracemalloc

from casi_server.store.memory import ENTRY_OVERHEAD_BYTES, MemoryStore
from tests.server.store.harness import some_keys


async def test_the_least_recently_used_entry_goes_first():
    a, b, c = keys = some_keys(3)
    store = MemoryStore(ttl=60, max_bytes=2 * (ENTRY_OVERHEAD_BYTES + 1))
    await store.put("pool", [a, b], [b"A", b"B"])
    await store.get("pool", [a])
    await store.put("pool", [c], [b"C"])
    assert await store.get("pool", keys) == [b"A", None, b"C"]


async def test_a_value_larger_than_the_store_is_returned_and_evicts_nothing():
    a, b = keys = some_keys(2)
    store = MemoryStore(ttl=60, max_bytes=1000)
    await store.put("pool", [a], [b"A"])
    assert await store.put("pool", [b], [bytes(2000)]) == [bytes(2000)]
    assert await store.get("pool", keys) == [b"A", None]


async def test_real_memory_stays_within_the_bound_for_tiny_values():
    bound = 2**20
    store = MemoryStore(ttl=60, max_bytes=bound)
    tracemalloc.start()
    try:
        for batch in range(40):
            keys = some_keys(250, f"{batch}:")
            await store.claim("pool", keys, "me")
            await store.put("pool", keys, [key[:8] for key in keys])
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert bound / 2 < used <= bound
