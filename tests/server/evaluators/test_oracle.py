"""Batching, sharing, budgets and failures, on real worker processes."""

import asyncio
import dataclasses

import numpy as np
import pytest

from casi import BudgetError, EvaluatorError, UnavailableError
from casi_server.evaluators import inquiry
from casi_server.evaluators.supervisor import Supervisor
from casi_server.store import memory
from casi_server.store.contract import Claim
from casi_server.store.storage import open_storage
from tests.server.evaluators.bench import KEYS, PLUGINS, Tally, until


async def test_a_pool_is_paid_for_once(bench):
    async with bench.open() as oracle:
        assert await oracle.price(bench.questions("q", 2)) == 2
        answers, calls = await bench.ask("q", 2, need_gains=True)
        assert [answer.tolist() for answer in answers] == [[3, 1, 2, 0], [5, 2, 3, 0]]
        assert calls == 2
        assert await oracle.price(bench.questions("q", 3)) == 1
        assert await bench.totals("q", 3) == ([3, 5, 7], 1)
        assert await bench.totals("q", 3) == ([3, 5, 7], 0)
    assert bench.asked[0] == ["q", ["a", "b", "c"], [0, -1, -2]]
    assert len(bench.asked) == bench.tally.charged == 3
    assert all(batch["main_thread"] for batch in bench.batches)


async def test_overlapping_requests_share_their_pools(bench):
    async with bench.open(batch_size=7):
        results = await asyncio.gather(*(bench.totals("q", range(i, i + 20)) for i in range(8)))
    for i, (totals, _) in enumerate(results):
        assert totals == [2 * first + 3 for first in range(i, i + 20)]
    assert sum(calls for _, calls in results) == len(bench.asked) == 27


async def test_batches_are_bounded_filled_and_fair(bench):
    async with bench.open(batch_size=10):
        busy = await bench.occupy()
        asks = [bench.ask("large", 95), *(bench.ask(f"small {i}", 3) for i in range(3))]
        await bench.open_gate()
        await asyncio.gather(busy, *asks)
    batches = [[entry[0] for entry in batch["asked"]] for batch in bench.batches[2:]]
    assert sorted(map(len, batches)) == [5, 9, *[10] * 9]
    assert [f"small {i}" for i in range(3) for _ in range(3)] in batches[:3]


@pytest.mark.parametrize(("declared", "sizes"), [(4, [4, 4, 2]), (9, [6, 4])])
async def test_an_evaluator_can_lower_the_batch_size_but_not_raise_it(bench, declared, sizes):
    async with bench.open(batch_size=6, declare={"max_batch_size": declared}):
        await bench.ask("q", 10)
    assert sorted(len(batch["asked"]) for batch in bench.batches) == sorted(sizes)


async def test_batches_are_bounded_in_bytes(bench, monkeypatch):
    monkeypatch.setattr(Supervisor, "max_batch_bytes", 13_000)
    async with bench.open():
        # 2,000 bytes a text, and each pool after a batch's first adds one.
        assert (await bench.totals("q", 8, texts=["é" * 1000] * len(KEYS)))[1] == 8
        assert await bench.totals("alone", 2, texts=["x" * 9000] * len(KEYS)) == ([3, 5], 2)
    assert [len(batch["asked"]) for batch in bench.batches] == [4, 4, 1, 1]


async def test_what_is_declared_unused_is_not_sent(bench):
    declare = {"uses_query": False, "uses_context": False, "depth": 3, "tolerance": 1e-3}
    async with bench.open(declare=declare) as oracle:
        await bench.ask("secret")
        assert (oracle.identity.depth, oracle.identity.tolerance) == (3, 1e-3)
    assert bench.queries == [""]
    assert bench.batches[0]["context"] == {}


async def test_a_bad_answer_fails_only_its_group_and_is_not_cached(bench):
    faults = {
        "nan": "returned NaN",
        "inf": "returned -inf",
        "huge": r"returned 1e\+301",
        "cancelling": r"returned 1e\+308",
        "unknown": "unknown key, 'stranger'",
        "none": "returned NoneType",
        "text": "returned str",
        "error": "KeyError: 'no such advert'",
        "flaky": "OSError: try again",
    }
    async with bench.open() as oracle:
        busy = await bench.occupy()
        asks = {query: bench.ask(query, 2) for query in faults}
        good = bench.ask("good", 2)
        await bench.open_gate()
        for query, message in faults.items():
            with pytest.raises(EvaluatorError, match=f"the evaluator Scripted .*{message}"):
                await asks[query]
            assert await oracle.price(bench.questions(query, 2)) == 1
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
        for answers, calls in await asyncio.gather(before, after):
            assert [answer[0] for answer in answers] == [3, 5]
            assert calls >= 4  # more if the crash also lost its reply
        await busy
    assert bench.queries.count(query) == 4
    assert len(bench.asked) == bench.tally.charged


async def test_a_failed_group_stops_spending(bench):
    async with bench.open(batch_size=2):
        with pytest.raises(EvaluatorError):
            await bench.ask("raise", 100)
    assert bench.tally.charged == 4


async def test_a_cancelled_group_stops_spending_and_keeps_what_it_paid_for(bench):
    async with bench.open(batch_size=2):
        cancelled = bench.ask("wait gate", 50)
        await until(lambda: bench.tally.charged == 4)
        heir = Tally()
        waiting = bench.ask("wait gate", 7, reservation=heir)
        cancelled.cancel()
        await bench.open_gate()
        assert (await waiting)[1] == heir.charged == 3
    assert bench.tally.charged == 4
    assert len(bench.asked) == 7


async def test_leases_outlast_a_slow_batch_and_lapse_with_their_holder(bench, monkeypatch):
    monkeypatch.setattr(memory, "LEASE_SECONDS", 0.5)
    monkeypatch.setattr(inquiry, "_RENEW_SECONDS", 0.02)
    async with bench.open():
        slow, cancelled = bench.ask("wait gate"), bench.ask("wait gate", [1])
        await until(lambda: bench.tally.charged == 2)
        cancelled.cancel()
        orphans = [question.key for question in bench.questions("orphan")]
        assert await bench.store.claim("pool", orphans, "a dead replica") == [Claim.MINE]
        others = [bench.ask("wait gate", 2), bench.ask("orphan")]
        await asyncio.sleep(0.8)
        await bench.open_gate()
        assert [calls for _, calls in await asyncio.gather(slow, *others)] == [1, 0, 1]


async def test_the_first_value_stored_wins(bench):
    async with bench.open():
        late = bench.ask("wait gate")
        await until(lambda: bench.asked)
        (question,) = bench.questions("wait gate")
        await bench.store.put("pool", [question.key], [np.array([42.0]).tobytes()])
        await bench.open_gate()
        assert (await late)[0][0].tolist() == [42]


async def test_what_others_stored_meanwhile_is_not_paid_for(bench, monkeypatch):
    monkeypatch.setattr(inquiry, "_RENEW_SECONDS", 0.02)
    async with bench.open():
        busy = await bench.occupy()
        queued = bench.ask("q")
        await asyncio.sleep(0.01)
        await bench.store.put("pool", [bench.questions("q")[0].key], [np.array([42.0]).tobytes()])
        assert (await queued)[1] == 0
        await bench.open_gate()
        await asyncio.gather(busy, bench.ask("last"))
    assert "q" not in bench.queries


@pytest.mark.parametrize(("repeats", "answer"), [(3, [3, 0, 3, 0]), (4, [4, 2.5, 1.5, 0])])
async def test_repeats_take_the_median_and_each_is_a_call(bench, repeats, answer):
    async with bench.open(repeats=repeats, batch_size=5) as oracle:
        assert await oracle.price(bench.questions("noisy", 4)) == 4 * repeats
        answers, calls = await bench.ask("noisy", 4, need_gains=True)
    assert calls == len(bench.asked) == 4 * repeats
    assert [each.tolist() for each in answers] == [answer] * 4


def test_a_median_of_totals_and_gains_has_no_gains():
    assert inquiry.median([[1], [3, 1, 2]], "pool") == [2]


def test_a_scorers_numbers_take_their_own_medians():
    assert inquiry.median([[1, 30], [2, 10], [3, 20]], "candidate") == [2, 20]


async def test_totals_are_refused_where_gains_are_needed_and_harm_no_other_pool(bench):
    async with bench.open():
        for i in range(40):
            with pytest.raises(EvaluatorError, match=r"only totals.*pr_rerun"):
                await bench.ask(f"total {i // 2}", 2, need_gains=True)
        assert len(bench.asked) == 40  # each is paid for once
        assert await bench.totals("total 0", 3) == ([3, 5, 7], 1)
        assert await bench.totals("more gains", need_gains=True) == ([3], 1)


async def test_a_scorer_gives_what_it_provides(bench):
    texts = ["x" * (row + 1) for row in range(len(KEYS))]
    async with bench.open(f"{PLUGINS}:Lengths", "scorer", {"provides": ["value"]}, repeats=2):
        answers, calls = await bench.ask("q", [4, 1], texts=texts, width=1)
    np.testing.assert_array_equal(answers, [[np.nan, 5], [np.nan, 2]])
    assert calls == 4


async def test_a_superseded_identity_is_refused(bench):
    async with bench.open() as oracle:
        old = dataclasses.replace(oracle.identity, digest=b"old")
        asking = {"reservation": bench.tally, "run": "r", "backend": "b", "need_gains": False}
        with pytest.raises(UnavailableError, match="replaced"):
            await oracle.ask(bench.questions("q"), identity=old, **asking)
    assert not bench.asked


async def test_a_budget_is_held_before_anything_is_spent(bench, redis_server):
    async with open_storage(
        redis_url=redis_server.url, redis_timeout=10, ttl=600, cache_bytes=2**20, default_budget=10
    ) as storage:
        bench.store = storage.store

        async def ask(query, pools, run="tight"):
            async with storage.ledger.reservation(run) as reservation:
                return (await bench.ask(query, pools, reservation=reservation))[1]

        async with bench.open(batch_size=2, repeats=2):
            with pytest.raises(BudgetError) as refusal:
                await ask("q", 6)
            assert (refusal.value.calls_needed, refusal.value.calls_left) == (12, 10)
            assert not bench.asked

            # Resent while its pools are in flight, it is neither refused nor charged again.
            first = asyncio.create_task(ask("wait gate", 5))
            await until(lambda: bench.asked)
            resent = asyncio.create_task(ask("wait gate", 5))
            await asyncio.sleep(0.1)
            await bench.open_gate()
            assert await asyncio.gather(first, resent) == [10, 0]
            assert await ask("wait gate", 5) == 0

            # Of groups that fit one at a time, as many pass as the budget can pay for in full.
            rivals = [ask(f"rival {i}", 2, "contested") for i in range(5)]
            outcomes = await asyncio.gather(*rivals, return_exceptions=True)
            assert outcomes.count(4) == 2
            assert sum(isinstance(outcome, BudgetError) for outcome in outcomes) == 3
            assert (await storage.ledger.budget("contested")).spent == 8
    assert len(bench.asked) == 18
