"""Adding to, deleting and listing budgets."""

import asyncio
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from casi.errors import BudgetError, CasiError, UnavailableError
from casi.results import Budget
from casi_server.store.redis.keys import RECORDS
from casi_server.store.redis.records import Record
from tests.server.store.harness import eventually, metric, replica, spend, until_redis_is

RUN = "exp-7"


@pytest.fixture
async def one(redis_server):
    """A replica, with 3 of the 10 calls of `RUN` spent."""
    async with replica(redis_server.url) as storage:
        await storage.budgets.set_total(RUN, 10)
        await spend(storage, RUN, 3)
        yield storage


@pytest.fixture
async def relayed(relay, one):
    async with replica(relay.url) as storage:
        yield storage


async def test_additions_from_several_replicas_all_count(one, relayed):
    adding = [(one, relayed)[i % 2].budgets.add(RUN, i, f"id{i}") for i in range(50)]
    await asyncio.gather(*adding)
    assert await one.budgets.budget(RUN) == Budget(RUN, 10 + sum(range(50)), 3)


@pytest.mark.parametrize("delivered", [True, False])
async def test_an_addition_that_is_retried_counts_once(one, relay, relayed, delivered):
    relay.lose(b"\r\nadd\r\n", times=2, delivered=delivered)
    with pytest.raises(UnavailableError):
        await relayed.budgets.add(RUN, 5, "id")
    assert await one.budgets.add(RUN, 5, "id") == Budget(RUN, 15, 3)
    await relay.deliver(relay.lost[0])
    assert await one.budgets.budget(RUN) == Budget(RUN, 15, 3)


async def test_a_total_that_is_set_during_additions_is_not_dropped(one, relayed):
    adding = [relayed.budgets.add(RUN, 1, f"id{i}") for i in range(200)]
    await asyncio.gather(one.budgets.set_total(RUN, 1000), *adding)
    assert 1000 <= (await one.budgets.budget(RUN)).total <= 1200


async def test_additions_that_make_no_sense_change_nothing(one):
    with pytest.raises(CasiError, match="no budget to add to"):
        await one.budgets.add("other", 5, "id")
    with pytest.raises(CasiError, match=r"would pass 2\*\*53"):
        await one.budgets.add(RUN, 2**53 - 9, "id")
    assert await one.budgets.list_all() == [Budget(RUN, 10, 3)]
    assert await one.budgets.add(RUN, 2**53 - 10, "id") == Budget(RUN, 2**53, 3)


async def test_a_deleted_budget_is_gone_with_its_spending_and_its_gauges(one):
    assert await one.budgets.delete(RUN) == Budget(RUN, None)
    await spend(one, RUN, 1000)
    assert await one.budgets.list_all() == []
    assert metric("casi_budget_remaining_calls", run=RUN) is None
    assert await one.budgets.set_total(RUN, 5) == Budget(RUN, 5)


async def test_a_deleted_budget_starts_again_from_the_default(redis_server):
    async with replica(redis_server.url, default_budget=4) as storage:
        assert await storage.budgets.add(RUN, 6, "id") == Budget(RUN, 10)
        await spend(storage, RUN, 9)
        assert await storage.budgets.delete(RUN) == Budget(RUN, 4)
        assert await storage.budgets.list_all() == []
        await spend(storage, RUN, 4)
        with pytest.raises(BudgetError):
            await spend(storage, RUN, 1)
        assert await storage.budgets.list_all() == [Budget(RUN, 4, 4)]


@pytest.mark.parametrize("flushed", [False, True])
async def test_a_replica_that_missed_a_deletion_does_not_undo_it(
    one, relay, relayed, redis_server, flushed
):
    await spend(relayed, RUN, 2)
    relay.lose(b"", times=10**9, delivered=False)
    await until_redis_is(up=0)
    await one.budgets.delete(RUN)
    if flushed:
        redis_server.client.flushall()
    relay.lose(b"", times=0, delivered=False)
    await until_redis_is(up=1)

    async def is_gone():
        return await relayed.budgets.budget(RUN) == Budget(RUN, None)

    await eventually(is_gone)
    async with replica(redis_server.url) as new:
        assert await new.budgets.list_all() == []


async def test_a_deletion_that_arrives_late_leaves_a_newer_budget(one, relay, relayed):
    await relayed.budgets.delete(RUN)
    await one.budgets.set_total(RUN, 20)
    await spend(one, RUN, 4)
    for command in [each for each in relay.sent if RUN.encode() in each and b"EVALSHA" in each]:
        await relay.deliver(command)
    assert await one.budgets.budget(RUN) == Budget(RUN, 20, 4)


async def test_a_group_outlives_the_deletion_of_its_budget_and_leaves_no_hold(one):
    async with one.budgets.reservation(RUN) as reservation:
        assert await reservation.hold(7)
        await one.budgets.delete(RUN)
        await reservation.charge(100)
    assert await one.budgets.set_total(RUN, 5) == Budget(RUN, 5)


async def test_the_list_has_what_is_spent_and_reserved(one, relayed):
    await one.budgets.set_total("a", 0)
    async with one.budgets.reservation(RUN) as reservation:
        await reservation.hold(2)
        assert await relayed.budgets.list_all() == [Budget("a", 0), Budget(RUN, 10, 3, 2)]


async def test_budgets_of_format_1_can_be_listed_spent_and_changed(redis_server):
    """The sample is every key that the first release left in Redis."""
    sample = json.loads(Path(__file__).with_name("budgets-format-1.json").read_bytes())
    for key, fields in sample.items():
        if key.endswith(("records", "receipts")):
            redis_server.client.hset(key, mapping=fields)
        else:
            redis_server.client.zadd(key, fields)
    async with replica(redis_server.url, default_budget=20) as storage:
        assert await storage.budgets.list_all() == [
            Budget("by default", 20, 7),
            Budget("exp-42", 1000, 250),
            Budget("läuft {1}", 2**53),
        ]
        await spend(storage, "exp-42", 5)
        assert await storage.budgets.add("exp-42", 1, "id") == Budget("exp-42", 1001, 255)
        assert await storage.budgets.delete("by default") == Budget("by default", 20)
    assert all(map(Record.parse, redis_server.client.hvals(RECORDS)))


@given(st.lists(st.sampled_from(["set", "delete", "charge"]), min_size=1, max_size=8), st.data())
def test_merging_any_two_copies_gives_the_later(changes, data):
    history = [Record()]
    for now, change in enumerate(changes, 1):
        last = history[-1]
        history.append(
            {
                "set": Record(now, now, last.charged, last.refunded),
                "delete": Record(None, now, last.charged, last.charged),
                "charge": Record(last.total, last.set_at, last.charged + 1, last.refunded),
            }[change]
        )
    i, j = (data.draw(st.integers(0, len(changes))) for _ in range(2))
    assert history[i].merge(history[j]) == history[max(i, j)]
