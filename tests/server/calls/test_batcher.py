"""Batches, their order and their failures, on real worker processes."""

import asyncio
import itertools

import pytest

from casi import EvaluatorError
from casi_server.calls import batcher


def in_order(bench):
    """The queries after those of `occupy`, each once for as long as it goes on."""
    return [query for query, _ in itertools.groupby(bench.queries[2:])]


async def test_batches_are_bounded_and_filled_and_small_groups_pass_a_large_one(bench):
    async with bench.open(batch_size=10):
        busy = await bench.occupy()
        asks = [bench.ask("large", 95), *(bench.ask(f"small {i}", 3) for i in range(3))]
        await bench.open_gate()
        await asyncio.gather(busy, *asks)
    assert sorted(map(len, bench.queries_by_batch[2:])) == [4, *[10] * 10]
    assert in_order(bench) == ["small 0", "small 1", "small 2", "large"]


async def test_a_streams_groups_end_in_order_and_streams_take_turns(bench):
    async with bench.open(batch_size=4):
        busy = await bench.occupy()
        asks = [bench.ask(f"{name}{i}", 8, stream=name) for name in "ab" for i in range(3)]
        await bench.open_gate()
        await asyncio.gather(busy, *asks)
    assert in_order(bench) == ["a0", "b0", "a1", "b1", "a2", "b2"]


async def test_a_stream_of_small_groups_does_not_starve_a_large_one(bench):
    async with bench.open(batch_size=4):
        busy = await bench.occupy()
        large = bench.ask("large", 40)
        small = [bench.ask(f"small {i}", 4, stream="small") for i in range(40)]
        await bench.open_gate()
        await asyncio.gather(busy, large, *small)
    assert 9 <= in_order(bench).index("large") <= 11


async def test_a_backlog_is_not_claimed_until_its_turn_is_near(bench):
    async with bench.open(batch_size=2) as calls:
        busy = await bench.occupy()
        asks = [bench.ask(f"q{i}", 8, stream="one") for i in range(50)]
        for _ in range(100):
            await asyncio.sleep(0)
        free = [calls._flights.free(bench.call_set(f"q{i}", 8).keys.ids).all() for i in range(50)]
        assert free == [False] * 4 + [True] * 46
        await bench.open_gate()
        await asyncio.gather(busy, *asks)


@pytest.mark.parametrize(("declared", "sizes"), [(4, [4, 4, 2]), (9, [6, 4])])
async def test_an_evaluator_can_lower_the_batch_size_but_not_raise_it(bench, declared, sizes):
    async with bench.open(batch_size=6, declare={"max_batch_size": declared}):
        await bench.ask("q", 10)
    assert list(map(len, bench.queries_by_batch)) == sizes


async def test_batches_are_bounded_in_candidates(bench, monkeypatch):
    monkeypatch.setattr(batcher, "_MAX_BATCH_CANDIDATES", 12)
    async with bench.open():
        await bench.ask("q", 10)
    assert list(map(len, bench.queries_by_batch)) == [4, 4, 2]


async def test_a_bad_answer_fails_only_its_group_and_is_not_cached(bench):
    faults = {
        "nan": "returned NaN",
        "inf": "returned -inf",
        "huge": r"returned 1e\+301",
        "cancelling": r"returned -1e\+308",
        "unknown": "unknown key, 'stranger'",
        "none": "returned NoneType",
        "text": "returned str",
        "error": "KeyError: 'no such advert'",
        "flaky": "OSError: try again",
    }
    async with bench.open():
        busy = await bench.occupy()
        asks = {query: bench.ask(query, 2) for query in faults}
        good = bench.ask("good", 2)
        await bench.open_gate()
        for query, message in faults.items():
            with pytest.raises(EvaluatorError, match=f"the evaluator Scripted .*{message}"):
                await asks[query]
            assert await bench.price(query, 2) == 1
        assert (await good)[1] == 2
        assert len(bench.batches) == 3
        assert await bench.totals("flaky", 2) == ([5, 5], 1)
        await busy
    assert len(bench.asked) == bench.tally.charged


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("raise", r"RuntimeError: the index is corrupt \(plugins.py, line \d+\)"),
        ("exit", "SystemExit: goodbye"),
        ("short", "returned 0 answers for a batch of 2"),
        ("crash", "crashed: it exited with status 7"),
    ],
)
async def test_a_failed_batch_is_retried_group_by_group(bench, query, message):
    async with bench.open():
        busy = await bench.occupy()
        before, bad, after = bench.ask("before", 2), bench.ask(query, 2), bench.ask("after", 2)
        await bench.open_gate()
        with pytest.raises(EvaluatorError, match=message):
            await bad
        for rows, calls in await asyncio.gather(before, after):
            assert rows == [[3], [5]]
            assert calls >= 4  # more if the crash also lost its reply
        await busy
    assert bench.queries.count(query) == 4
    assert len(bench.asked) == bench.tally.charged


async def test_a_failed_group_stops_spending(bench):
    async with bench.open(batch_size=2):
        with pytest.raises(EvaluatorError):
            await bench.ask("raise", 100)
    assert bench.tally.charged == 4


async def test_a_stated_wait_is_kept(bench):
    async with bench.open():
        await bench.ask("later 0.3", 2)
    first, second, third = (batch["time"] for batch in bench.batches)
    assert min(second - first, third - second) >= 0.3
