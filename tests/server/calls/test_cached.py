"""Sharing, cancellation, repeats and budgets, on real worker processes."""

import asyncio
import gc
from dataclasses import replace

import numpy as np
import pytest

from casi import BudgetError, EvaluatorError, UnavailableError
from casi_server.calls.repeats import Samples
from casi_server.store.redis import pages
from tests.client.plugins.runners.harness import until
from tests.server.calls.asking import Asking, Tally
from tests.server.store.harness import replica


async def test_a_pool_is_paid_for_once(bench):
    async with bench.open():
        assert await bench.price("q", 2) == 2
        assert await bench.ask("q", 2, keep=None) == ([[3, 1, 1, 2], [5, 1, 2, 3]], 2)
        assert await bench.price("q", 3) == 1
        assert await bench.totals("q", 3) == ([3, 5, 7], 1)
        assert await bench.totals("q", 3) == ([3, 5, 7], 0)
    assert bench.asked[0] == ["q", ["a", "b", "c"], [0, -1, -2]]
    assert len(bench.asked) == bench.tally.charged == 3


async def test_overlapping_requests_share_their_pools(bench):
    async with bench.open(batch_size=7):
        results = await asyncio.gather(*(bench.totals("q", range(i, i + 20)) for i in range(8)))
    for i, (totals, _) in enumerate(results):
        assert totals == [2 * first + 3 for first in range(i, i + 20)]
    assert sum(calls for _, calls in results) == len(bench.asked) == 27


async def test_cached_pools_do_not_wait_for_a_group_that_shares_them(bench):
    async with bench.open():
        calls = bench.call_set("wait gate", 2)
        await bench.storage.cache.put(calls.keys[[0]], np.array([[42.0]]))
        slow = bench.ask("wait gate", 2)
        await until(lambda: bench.asked)
        assert await bench.totals("wait gate") == ([42], 0)
        await bench.open_gate()
        assert await slow == ([[42], [5]], 1)


async def test_a_cancelled_group_stops_spending_and_keeps_what_it_paid_for(bench):
    async with bench.open(batch_size=2):
        cancelled = bench.ask("wait gate", 50)
        await until(lambda: bench.tally.charged == 4)
        heir = bench.ask("wait gate", 7)
        cancelled.cancel()
        await bench.open_gate()
        assert (await heir)[1] == 3
    assert len(bench.asked) == bench.tally.charged == 7


async def test_leases_outlast_a_slow_batch_and_lapse_with_their_replica(
    bench, redis_server, monkeypatch
):
    monkeypatch.setattr(pages, "LEASE_SECONDS", 0.8)
    other = Asking(bench.folder)
    async with replica(redis_server.url) as one, replica(redis_server.url) as two:
        bench.storage, other.storage = replace(one, budgets=bench.tally), two
        async with bench.open(), other.open():
            slow, cancelled = bench.ask("wait gate"), bench.ask("wait gate", [1])
            await until(lambda: bench.tally.charged == 2)
            cancelled.cancel()
            async with replica(redis_server.url) as dying:
                orphan = bench.call_set("orphan")
                assert (await dying.cache.claim(orphan.keys))[1].all()
            waiting = other.ask("wait gate", 2)
            assert await other.totals("orphan") == ([3], 1)
            await asyncio.sleep(0.5)
            await bench.open_gate()
            assert [calls for _, calls in await asyncio.gather(slow, waiting)] == [1, 0]


async def test_the_first_value_stored_wins(bench):
    async with bench.open():
        late = bench.ask("wait gate")
        await until(lambda: bench.asked)
        calls = bench.call_set("wait gate")
        await bench.storage.cache.put(calls.keys, np.array([[42.0]]))
        await bench.open_gate()
        assert await late == ([[42]], 1)


@pytest.mark.parametrize(("repeats", "row"), [(3, [3, 1, 0, 3]), (4, [4, 1, 2.5, 1.5])])
async def test_repeats_take_the_median_and_each_is_a_call(bench, repeats, row):
    async with bench.open(repeats=repeats, batch_size=5):
        assert await bench.price("noisy", 4) == 4 * repeats
        assert await bench.ask("noisy", 4, keep=None) == ([row] * 4, 4 * repeats)
    assert len(bench.asked) == 4 * repeats


@pytest.mark.parametrize(
    ("of_scorer", "rows", "median"),
    [(False, [[1, 0, 0], [3, 1, 3]], [2, 0, 0]), (True, [[1, 30], [2, 10], [3, 20]], [2, 20])],
    ids=["totals and gains leave no gains", "a scorer's numbers take their own"],
)
def test_medians(of_scorer, rows, median):
    samples = Samples(len(rows), of_scorer=of_scorer)
    added = [samples.add([(np.array([7]), np.array([row], float))]) for row in rows]
    assert [places.tolist() for places, _ in added] == [[]] * (len(rows) - 1) + [[7]]
    assert added[-1][1].tolist() == [median]


async def test_a_scorer_gives_what_it_provides(bench):
    async with bench.open("Lengths", "scorer", {"provides": ["value"]}, repeats=2):
        assert await bench.ask("q", [4, 1], keep=2) == ([[0, 5], [0, 2]], 4)


async def test_calls_for_a_replaced_evaluator_are_not_made(bench):
    async with bench.open() as calls:
        with pytest.raises(UnavailableError, match="replaced"):
            await bench.ask("q", info=replace(calls.runner.info, digest=b"old"))
    assert (bench.asked, bench.tally.charged) == ([], 0)


async def test_a_budget_is_held_before_anything_is_spent(bench, redis_server):
    async def ask(query, pools, run="tight"):
        return (await bench.ask(query, pools, run=run))[1]

    async with (
        replica(redis_server.url, default_budget=10, timeout=10) as bench.storage,
        bench.open(batch_size=2, repeats=2),
    ):
        with pytest.raises(BudgetError) as refusal:
            await ask("q", 6)
        assert (refusal.value.calls_needed, refusal.value.calls_left) == (12, 10)
        assert not bench.asked

        # Resent while its pools are in flight, it is neither refused nor charged again.
        first = asyncio.create_task(ask("wait gate", 5))
        await until(lambda: bench.asked)
        resent = asyncio.create_task(ask("wait gate", 5))
        await bench.open_gate()
        assert await asyncio.gather(first, resent) == [10, 0]
        assert await ask("wait gate", 5) == 0

        # Of groups that fit one at a time, as many pass as the budget can pay for in full.
        rivals = [ask(f"rival {i}", 2, "contested") for i in range(5)]
        outcomes = await asyncio.gather(*rivals, return_exceptions=True)
        assert outcomes.count(4) == 2
        assert sum(isinstance(outcome, BudgetError) for outcome in outcomes) == 3
        assert (await bench.storage.budgets.budget("contested")).spent == 8
    assert len(bench.asked) == 18


async def test_calls_that_are_turned_away_cost_nothing(bench, redis_server):
    async with (
        replica(redis_server.url, default_budget=6, timeout=10) as bench.storage,
        bench.open(),
    ):
        assert await bench.totals("later", 6) == ([3, 5, 7, 9, 11, 13], 6)
        assert (await bench.storage.budgets.budget("test")).spent == 6
    assert [len(batch) for batch in bench.queries_by_batch] == [6, 3, 3]


class DistantTally(Tally):
    charges = 0

    async def hold(self, calls):
        await asyncio.sleep(0.1)
        return True

    async def charge(self, calls):
        self.charges += 1
        await super().charge(calls)


async def test_a_distant_budget_is_charged_ahead_and_refunded_what_is_not_made(bench):
    tally = DistantTally()
    bench.storage = replace(bench.storage, budgets=tally)
    async with bench.open(batch_size=2):
        await bench.ask("q", 200)
        assert (tally.charged, len(bench.asked)) == (200, 200)
        assert tally.charges < 30

        with pytest.raises(EvaluatorError):
            await bench.ask("error", 200)
        assert tally.charged == len(bench.asked) < 220

        cancelled = bench.ask("wait gate", 200)
        await until(lambda: "wait gate" in bench.queries)
        cancelled.cancel()
        await bench.open_gate()
    assert tally.charged == len(bench.asked) < 230


async def test_groups_that_waited_for_the_same_pool_read_it_together(bench, monkeypatch):
    cache, claims = bench.storage.cache, []

    async def slow_claim(keys, claim=cache.claim):
        claims.append(len(keys))
        await asyncio.sleep(0)
        return await claim(keys)

    monkeypatch.setattr(cache, "claim", slow_claim)
    async with bench.open():
        results = await asyncio.gather(*(bench.totals("q") for _ in range(30)))
    assert results == [([3], 1)] + [([3], 0)] * 29
    assert (sum(claims), len(claims)) == (1, 30)


async def test_a_failure_after_a_cancellation_is_not_logged(bench, caplog):
    """The event loop would quote the error, and with it the group's query and texts."""
    async with bench.open():
        cancelled = bench.ask("wait-crash gate")
        await until(lambda: bench.asked)
        cancelled.cancel()
        await bench.open_gate()
        await until(lambda: not bench.calls._rounds)
    del cancelled
    gc.collect()
    assert not [record for record in caplog.records if record.name == "asyncio"]
