import asyncio
import random
import signal
from contextlib import suppress

import pytest
from prometheus_client import REGISTRY
from structlog.testing import capture_logs

from casi.errors import BudgetError, CasiError, UnavailableError
from casi.results import Budget
from casi_server import metrics
from casi_server.store.redis import accounts
from casi_server.store.redis import budgets as budgets_module
from casi_server.store.redis.keys import BUDGET_KEYS, RECEIPTS, RECORDS
from tests.server.store.harness import (
    eventually,
    metric,
    page,
    paused,
    put,
    replica,
    some_ids,
    spend,
    until_redis_is,
)

RUN = "exp-42"


@pytest.fixture
async def one(redis_server):
    async with replica(redis_server.url) as storage:
        yield storage


@pytest.fixture
async def two(redis_server):
    async with replica(redis_server.url) as storage:
        yield storage


@pytest.fixture
async def relayed(relay):
    """A replica behind the relay, with 10 calls for `RUN`."""
    async with replica(relay.url) as storage:
        await storage.budgets.set_total(RUN, 10)
        yield storage


async def until_budget_is(storage, *counts):
    async def matches():
        with suppress(UnavailableError):
            return await storage.budgets.budget(RUN) == Budget(RUN, *counts)

    await eventually(matches)


def stored_budget(server, run=RUN):
    """The total and the calls charged, or None."""
    record = server.client.hget(RECORDS, run)
    return record and tuple(record.decode().split()[::2])


async def test_a_hold_is_charged_by_batch_and_the_rest_released(one):
    assert await one.budgets.set_total(RUN, 10) == Budget(RUN, 10)
    async with one.budgets.reservation(RUN) as reservation:
        assert await reservation.hold(7)
        await reservation.charge(2)
        assert await one.budgets.budget(RUN) == Budget(RUN, 10, spent=2, reserved=5)
        assert await reservation.hold(1)
        await reservation.charge(3)
        assert await reservation.hold(4)
        assert await one.budgets.budget(RUN) == Budget(RUN, 10, spent=5, reserved=4)
    assert await one.budgets.budget(RUN) == Budget(RUN, 10, spent=5)


@pytest.mark.parametrize("method", ["hold", "charge"])
async def test_too_many_calls_are_refused_with_the_figures(one, method):
    await one.budgets.set_total(RUN, 10)
    await spend(one, RUN, 4)
    async with one.budgets.reservation(RUN) as reservation:
        with pytest.raises(BudgetError, match=r"'exp-42' needs 7 .* has 6 left") as refusal:
            await getattr(reservation, method)(7)
        assert (refusal.value.calls_needed, refusal.value.calls_left) == (7, 6)
        assert await one.budgets.budget(RUN) == Budget(RUN, 10, spent=4)
        await reservation.charge(6)


async def test_no_calls_need_neither_a_budget_nor_redis(one, redis_server):
    await one.budgets.set_total(RUN, 0)
    redis_server.stop()
    async with one.budgets.reservation(RUN) as reservation:
        assert await reservation.hold(0)
        await reservation.charge(0)


async def test_anothers_hold_is_in_the_way_until_it_ends(one, two):
    await one.budgets.set_total(RUN, 10)
    async with two.budgets.reservation(RUN) as second:
        async with one.budgets.reservation(RUN) as first:
            assert await first.hold(7)
            assert await second.hold(2)
            assert not await second.hold(4)
            with pytest.raises(BudgetError, match="has 3 left"):
                await second.charge(4)
            assert await one.budgets.budget(RUN) == Budget(RUN, 10, reserved=9)
        assert await second.hold(10)


async def test_a_lowered_total_binds_calls_already_held(one):
    await one.budgets.set_total(RUN, 10)
    async with one.budgets.reservation(RUN) as reservation:
        await reservation.hold(8)
        await reservation.charge(3)
        assert await one.budgets.set_total(RUN, 2) == Budget(RUN, 2, spent=3, reserved=5)
        with pytest.raises(BudgetError, match="has 0 left"):
            await reservation.charge(1)
    assert await one.budgets.budget(RUN) == Budget(RUN, 2, spent=3)


async def test_the_default_is_each_runs_until_it_has_its_own(redis_server):
    async with replica(redis_server.url, default_budget=5) as storage:
        assert await storage.budgets.budget(RUN) == Budget(RUN, 5)
        assert redis_server.client.keys() == []
        await spend(storage, RUN, 5)
        await spend(storage, "other", 4)
        with pytest.raises(BudgetError):
            await spend(storage, RUN, 1)
        assert await storage.budgets.set_total(RUN, 6) == Budget(RUN, 6, spent=5)
    async with replica(redis_server.url, default_budget=50) as storage:
        assert await storage.budgets.budget(RUN) == Budget(RUN, 6, spent=5)
        assert await storage.budgets.budget("other") == Budget("other", 50, spent=4)


async def test_a_run_with_no_budget_costs_no_command(relay, monkeypatch):
    monkeypatch.setattr(accounts, "TRUST_SECONDS", 60)
    async with replica(relay.url) as storage:
        await spend(storage, RUN, 10**9)
        assert not any(RUN.encode() in command for command in relay.sent)
        assert await storage.budgets.budget(RUN) == Budget(RUN, None)


@pytest.mark.parametrize("refresh_seconds", [0.02, 600])
async def test_a_new_budget_binds_another_replicas_next_group(
    redis_server, monkeypatch, refresh_seconds
):
    monkeypatch.setattr(accounts, "REFRESH_SECONDS", refresh_seconds)
    monkeypatch.setattr(accounts, "TRUST_SECONDS", 0.3)
    async with replica(redis_server.url) as one, replica(redis_server.url) as two:
        await spend(two, RUN, 100)
        await one.budgets.set_total(RUN, 1)
        with pytest.raises(BudgetError):
            await spend(two, RUN, 2)


async def test_any_text_names_a_run(one, two):
    runs = ["", "a", "a\0", "a\0b", "{a}", "}{", "a:b", "slot:a", "reserved:a", "1 2 3\n4", "ñ🙂"]
    await asyncio.gather(*(one.budgets.set_total(run, 100 + i) for i, run in enumerate(runs)))
    for i, run in enumerate(runs):
        async with two.budgets.reservation(run) as reservation:
            await reservation.hold(i + 1)
            await reservation.charge(i)
            assert await one.budgets.budget(run) == Budget(run, 100 + i, spent=i, reserved=1)
    assert not any([(await one.budgets.budget(run)).reserved for run in runs])


async def test_large_figures_are_exact(one):
    await one.budgets.set_total(RUN, 2**64 - 1)
    await spend(one, RUN, 10**15 + 1)
    assert await one.budgets.budget(RUN) == Budget(RUN, 2**64 - 1, spent=10**15 + 1)


async def test_concurrent_replicas_spend_all_of_a_budget_and_no_more(one, two, redis_server):
    rng, made = random.Random(0), []

    async def work(storage):
        while sum(made) < 500:
            with suppress(BudgetError):
                async with storage.budgets.reservation(RUN) as reservation:
                    batches = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
                    if await reservation.hold(sum(batches)):
                        for calls in batches[: rng.randint(1, 3)]:
                            await reservation.charge(calls)
                            made.append(calls)

    await one.budgets.set_total(RUN, 500)
    await asyncio.wait_for(asyncio.gather(*map(work, [one, two] * 8)), 60)
    assert sum(made) == 500
    assert await one.budgets.budget(RUN) == Budget(RUN, 500, spent=500)
    assert redis_server.client.hlen(RECEIPTS) <= 16


async def test_a_command_resent_after_a_lost_reply_pays_once(relay, relayed):
    relay.lose(RUN.encode(), times=1, delivered=True)
    await spend(relayed, RUN, 3)
    assert len(relay.lost) == 1
    assert await relayed.budgets.budget(RUN) == Budget(RUN, 10, spent=3)


async def test_a_charge_that_was_never_answered_is_refunded(relay, relayed, two, redis_server):
    restored = metric("casi_budgets_restored_total")
    async with relayed.budgets.reservation(RUN) as reservation:
        relay.lose(RUN.encode(), times=2, delivered=True)
        with pytest.raises(UnavailableError):
            await reservation.charge(3)
        assert stored_budget(redis_server) == ("10", "3")
        await two.budgets.budget(RUN)  # sees the charge, and must not take its refund for a loss
    await until_budget_is(two, 10, 0)
    assert metric("casi_budgets_restored_total") == restored


async def test_old_commands_that_arrive_late_change_nothing(relay, relayed):
    async with relayed.budgets.reservation(RUN) as reservation:
        await reservation.hold(5)
        await reservation.charge(2)
        await reservation.charge(1)
    await relayed.budgets.set_total(RUN, 20)
    await spend(relayed, RUN, 4)
    commands = [c for c in relay.sent if RUN.encode() in c and b"EVALSHA" in c]
    for command in commands + commands[::-1]:
        await relay.deliver(command)
    assert await relayed.budgets.budget(RUN) == Budget(RUN, 20, spent=7)


async def test_a_charge_that_arrives_after_its_group_failed_is_ignored(
    relay, relayed, redis_server
):
    relay.lose(RUN.encode(), times=2, delivered=False)
    with pytest.raises(UnavailableError):
        await spend(relayed, RUN, 3)
    await eventually(lambda: redis_server.client.exists(RECEIPTS))  # Redis has heard of the end
    await relay.deliver(relay.lost[0])
    assert stored_budget(redis_server) == ("10", "0")


async def test_a_group_cancelled_at_any_point_pays_only_for_calls_made(one):
    await one.budgets.set_total(RUN, 1000)
    made = []

    async def group():
        async with one.budgets.reservation(RUN) as reservation:
            await reservation.hold(5)
            await reservation.charge(2)
            made.append(2)

    for steps in range(60):
        task = asyncio.create_task(group())
        for _ in range(steps):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
    await until_budget_is(one, 1000, sum(made))


async def test_a_hold_lasts_as_long_as_its_replica(redis_server, two, monkeypatch):
    monkeypatch.setattr(budgets_module, "HOLD_SECONDS", 0.5)
    async with replica(redis_server.url) as dying:
        await dying.budgets.set_total(RUN, 10)
        never_left = dying.budgets.reservation(RUN)
        reservation = await never_left.__aenter__()
        await reservation.hold(8)
        await reservation.charge(1)
        await asyncio.sleep(0.8)
        await until_budget_is(two, 10, 1, 7)
    await until_budget_is(two, 10, 1, 0)

    await spend(two, RUN, 9)
    with pytest.raises(BudgetError):  # it was only stalled, and its hold is gone
        await reservation.charge(1)
    await never_left.__aexit__(None, None, None)


async def test_without_redis_only_runs_with_a_budget_wait(one, redis_server):
    await one.budgets.set_total(RUN, 10)
    async with replica(redis_server.url, timeout=0.3) as two:
        with paused(redis_server):
            with pytest.raises(UnavailableError, match="exp-42"):
                await spend(two, RUN, 1)
            with pytest.raises(UnavailableError):
                await two.budgets.set_total("other", 1)
            with pytest.raises(UnavailableError):
                await two.budgets.budget("other")
            await spend(two, "other", 100)
        await until_budget_is(two, 10, 0)


async def test_a_replica_that_never_saw_redis_refuses_costly_calls(redis_server):
    redis_server.stop()
    async with (
        replica(redis_server.url) as plain,
        replica(redis_server.url, default_budget=5) as metered,
    ):
        async with plain.budgets.reservation(RUN, costly=False) as reservation:
            await reservation.charge(1)
        with pytest.raises(UnavailableError):
            await spend(plain, RUN, 1)
        with pytest.raises(UnavailableError):
            async with metered.budgets.reservation(RUN, costly=False) as reservation:
                await reservation.charge(1)


async def test_budgets_go_on_in_a_full_redis(one, redis_server):
    redis_server.client.config_set("maxmemory", 1)
    await one.budgets.set_total(RUN, 10)
    await spend(one, RUN, 3)
    assert stored_budget(redis_server) == ("10", "3")


async def test_eviction_of_the_cache_spares_budgets(one, redis_server):
    redis = redis_server.client
    redis.config_set("maxmemory-policy", "volatile-lru", "maxmemory", "4mb")
    await one.budgets.set_total(RUN, 10)
    await spend(one, RUN, 3)
    assert [redis.ttl(key) for key in BUDGET_KEYS] == [-1] * 4
    for number in range(100):
        await put(one.cache, some_ids(1), [[1] * 12_500], page(str(number)))
    assert redis.info("stats")["evicted_keys"] > 0
    assert redis.exists(*BUDGET_KEYS) == 4


async def test_a_policy_that_evicts_budgets_is_refused(one, redis_server):
    redis_server.client.config_set("maxmemory-policy", "allkeys-lfu")
    with pytest.raises(CasiError, match=r"allkeys-lfu.*volatile-lru"):
        await one.budgets.set_total(RUN, 10)
    with pytest.raises(CasiError, match="volatile-lru"):
        async with replica(redis_server.url, default_budget=5):
            pass


async def test_such_a_policy_is_reported_when_it_comes_later(one, redis_server):
    await one.budgets.set_total(RUN, 10)
    with capture_logs() as logs:
        redis_server.client.config_set("maxmemory-policy", "allkeys-lru")
        await eventually(lambda: any("volatile-lru" in line.get("error", "") for line in logs))


LOSSES = {
    "flush": lambda redis: redis.flushall(),
    "the records": lambda redis: redis.delete(RECORDS),
    "one record": lambda redis: redis.hdel(RECORDS, RUN),
}


@pytest.mark.parametrize("loss", LOSSES)
async def test_an_idle_replica_restores_a_lost_budget(redis_server, loss):
    async with replica(redis_server.url) as gone:
        await gone.budgets.set_total(RUN, 10)
        await spend(gone, RUN, 3)
    async with replica(redis_server.url):
        restored = metric("casi_budgets_restored_total")
        with capture_logs() as logs:
            LOSSES[loss](redis_server.client)
            await eventually(lambda: metric("casi_budgets_restored_total") == restored + 1)
        assert stored_budget(redis_server) == ("10", "3")
        assert [(line["run"], line["spent"]) for line in logs if "run" in line] == [(RUN, 3)]


async def test_a_flush_in_the_middle_of_a_group_loses_nothing(one, redis_server):
    await one.budgets.set_total(RUN, 10)
    async with one.budgets.reservation(RUN) as reservation:
        await reservation.hold(8)
        await reservation.charge(3)
        redis_server.client.flushall()
        await reservation.charge(2)
        assert await one.budgets.budget(RUN) == Budget(RUN, 10, spent=5, reserved=3)


async def test_a_restart_from_an_old_snapshot_is_brought_up_to_date(one, redis_server):
    await one.budgets.set_total(RUN, 100)
    redis_server.client.save()
    await one.budgets.set_total(RUN, 10)
    await spend(one, RUN, 3)
    redis_server.stop(signal.SIGKILL)
    await until_redis_is(up=False)
    redis_server.start()
    await eventually(lambda: stored_budget(redis_server) == ("10", "3"))


async def test_an_unreadable_record_is_restored_or_stops_the_run(one, redis_server):
    await one.budgets.set_total(RUN, 10)
    redis_server.client.hset(RECORDS, mapping={RUN: "?", "unknown": "10 1 2", b"\xff": "- 0 1 0"})
    assert await one.budgets.budget(RUN) == Budget(RUN, 10)
    async with replica(redis_server.url) as two:
        with pytest.raises(UnavailableError, match=r"unreadable.*HDEL"):
            await spend(two, "unknown", 1)
        await spend(two, RUN, 1)
        redis_server.client.hdel(RECORDS, "unknown")
        assert await two.budgets.set_total("unknown", 5) == Budget("unknown", 5)


async def test_the_stored_format_is_pinned(redis_server):
    """Budgets outlive releases. Add a case for a new format, and keep this one."""
    redis, far_future = redis_server.client, 2**50
    records = {RUN: "1000 1798761600000 250 8", "by default": "- 0 7 0"}
    redis.hset("casi:{budgets}:1:records", mapping=records)
    redis.zadd("casi:{budgets}:1:changes", {RUN: 1798761600000000})
    receipts = {"slot:a": f"9 5 30 {RUN}", "slot:b": f"4 0 12 {RUN}", f"reserved:{RUN}": 42}
    redis.hset("casi:{budgets}:1:receipts", mapping=receipts)
    redis.zadd("casi:{budgets}:1:deadlines", {"a": far_future, "b": 1})
    async with replica(redis_server.url, default_budget=20) as storage:
        assert await storage.budgets.budget(RUN) == Budget(RUN, 1000, spent=242, reserved=30)
        assert await storage.budgets.budget("by default") == Budget("by default", 20, spent=7)
        await spend(storage, RUN, 5)
    assert redis.hget("casi:{budgets}:1:records", RUN) == b"1000 1798761600000 255 8"


async def test_gauges_follow_another_replicas_spending(one, redis_server):
    await one.budgets.set_total(RUN, 10)
    # Replicas in one process share the gauges, so this one's part is played by hand.
    redis_server.client.hset(RECORDS, RUN, f"12 {2**50} 5 1")
    redis_server.client.zincrby("casi:{budgets}:1:changes", 1, RUN)
    await eventually(lambda: metric("casi_budget_remaining_calls", run=RUN) == 8)
    assert metric("casi_budget_total_calls", run=RUN) == 12
    assert metric("casi_budget_spent_calls", run=RUN) == 4


async def test_all_budgets_bind_and_the_latest_have_gauges(redis_server):
    runs = [f"many-{i}" for i in range(2500)]
    redis_server.client.hset(RECORDS, mapping=dict.fromkeys(runs, "5 1 0 0"))
    redis_server.client.zadd("casi:{budgets}:1:changes", {run: i + 1 for i, run in enumerate(runs)})
    async with replica(redis_server.url) as storage:
        shown = {
            sample.labels["run"]
            for family in REGISTRY.restricted_registry(["casi_budget_total_calls"]).collect()
            for sample in family.samples
        }
        assert shown & set(runs) == set(runs[-metrics.MAX_RUN_LABELS :])
        with pytest.raises(BudgetError):
            await spend(storage, runs[0], 6)
