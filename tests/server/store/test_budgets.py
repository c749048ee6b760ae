"""Paying, refunding, changing and restoring budgets, on a real Redis."""

import asyncio
import json
import random
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from prometheus_client import REGISTRY
from structlog.testing import capture_logs

from casi.errors import BudgetError, CasiError, UnavailableError
from casi.results import Budget
from casi_server import metrics
from casi_server.store.budgets import RECORDS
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


async def until_budget_is(storage, *counts):
    async def matches():
        with suppress(UnavailableError):
            return await storage.budgets.budget(RUN) == Budget(RUN, *counts)

    await eventually(matches)


def stored_budget(server, run=RUN):
    """The total and the calls spent, or None."""
    if text := server.client.hget(RECORDS, run):
        total, _, charged, refunded = text.decode().split()
        return total, str(int(charged) - int(refunded))
    return None


async def test_a_group_pays_at_once_and_is_refunded_what_it_did_not_make(one):
    async with one.budgets.paying(RUN, 4) as bill:
        await one.budgets.pay(bill, 2)
        assert await one.budgets.budget(RUN) == Budget(RUN, 10, 9)
        bill.made = 5
    assert await one.budgets.budget(RUN) == Budget(RUN, 10, 8)


async def test_too_many_calls_are_refused_with_the_figures(one):
    with pytest.raises(BudgetError, match=r"'exp-7' needs 8 .* has 7 left") as refusal:
        await spend(one, RUN, 8)
    assert (refusal.value.calls_needed, refusal.value.calls_left) == (8, 7)
    await spend(one, RUN, 7)
    assert await one.budgets.set_total(RUN, 2) == Budget(RUN, 2, 10)
    await spend(one, RUN, 0)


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


async def test_any_text_names_a_run(one, relayed):
    runs = ["", "a", "a\0", "a\0b", "{a}", "}{", "a:b", "a/", "1 2 3\n4", "ñ🙂"]
    for i, run in enumerate(runs):
        await one.budgets.set_total(run, 100 + i)
        await spend(relayed, run, i)
    assert [await one.budgets.budget(run) for run in runs] == [
        Budget(run, 100 + i, i) for i, run in enumerate(runs)
    ]


async def test_large_figures_are_exact(one):
    await one.budgets.set_total(RUN, 2**53)
    await spend(one, RUN, 10**15 + 1)
    assert await one.budgets.budget(RUN) == Budget(RUN, 2**53, spent=10**15 + 4)


async def test_racing_replicas_spend_all_of_a_cap_and_no_more(redis_server):
    rng, made = random.Random(0), {"a/0": 0, "a/1": 0, "a/2": 0}

    async def work(storage):
        while sum(made.values()) < 300:
            run, calls = rng.choice(list(made)), rng.randint(1, 9)
            with suppress(BudgetError):
                async with storage.budgets.paying(run, calls) as bill:
                    await asyncio.sleep(0)
                    bill.made = rng.randint(0, calls)
                    made[run] += bill.made

    flags = {"default_budget": 110, "caps": lambda: {"a": 300}, "timeout": 20}
    async with replica(redis_server.url, **flags) as one, replica(redis_server.url, **flags) as two:
        await asyncio.wait_for(asyncio.gather(*map(work, [one, two] * 4)), 60)
        runs = [Budget(run, 110, calls) for run, calls in made.items()]
        assert await one.budgets.list_all() == [Budget("a/", 300, 300), *runs]
    assert sum(made.values()) == 300
    assert max(made.values()) <= 110


async def test_a_cap_outlasts_renaming_and_deleting_and_follows_the_teams_file(redis_server):
    caps = {"a": 5}
    async with replica(redis_server.url, caps=lambda: caps) as storage:
        await storage.budgets.set_total("a/first", 100)
        await spend(storage, "a/first", 4)
        await storage.budgets.delete("a/first")
        with pytest.raises(BudgetError, match=r"team 'a' needs 2 .* has 1 left"):
            await spend(storage, "a/second", 2)
        await spend(storage, "b/first", 100)
        with pytest.raises(CasiError, match="teams file"):
            await storage.budgets.add("a/", 1, "id")
        with capture_logs() as logs:
            caps["a"] = 6
            await eventually(lambda: metric("casi_budget_remaining_calls", run="a/") == 2)
        assert (logs[-1]["total"], logs[-1]["caller"]) == (6, "the teams file")
        await spend(storage, "a/second", 2)


async def test_a_team_with_no_cap_has_the_default_budget_for_all_its_runs(redis_server):
    async with replica(redis_server.url, default_budget=5, caps=lambda: {"a": None}) as storage:
        await spend(storage, "a/first", 4)
        with pytest.raises(BudgetError, match=r"team 'a' needs 2 .* has 1 left"):
            await spend(storage, "a/renamed", 2)
        assert await storage.budgets.list_all() == [Budget("a/", 5, 4), Budget("a/first", 5, 4)]


async def test_a_cap_cannot_be_set_where_nothing_would_be_charged_to_it(redis_server):
    async with replica(redis_server.url, caps=lambda: {"a": None}) as storage:
        with pytest.raises(CasiError, match="teams file"):
            await storage.budgets.set_total("a/", 1)
        assert (await storage.budgets.set_total("folder/", 1)).total == 1


async def test_a_command_resent_after_a_lost_reply_counts_once(relay, relayed):
    relay.lose(b"\r\npay\r\n", times=1, delivered=True)
    async with relayed.budgets.paying(RUN, 3) as bill:
        assert len(relay.lost) == 1
        relay.lose(b"\r\nrefund\r\n", times=3, delivered=True)
        bill.made = 2
    await eventually(lambda: len(relay.lost) == 3)
    await until_budget_is(relayed, 10, 5)


@pytest.mark.parametrize("delivered", [True, False])
async def test_a_payment_that_was_never_answered_is_undone(relay, relayed, redis_server, delivered):
    relay.lose(b"\r\npay\r\n", times=2, delivered=delivered)
    with pytest.raises(UnavailableError):
        await spend(relayed, RUN, 4)
    assert stored_budget(redis_server) == ("10", "7" if delivered else "3")
    await eventually(lambda: any(b"\r\nrefund\r\n" in each for each in relay.sent))
    await until_budget_is(relayed, 10, 3)
    await relay.deliver(relay.lost[0])
    assert stored_budget(redis_server) == ("10", "3")


async def test_old_commands_that_arrive_late_change_nothing(relay, relayed):
    with pytest.raises(BudgetError):
        await spend(relayed, RUN, 8)
    async with relayed.budgets.paying(RUN, 5) as bill:
        bill.made = 2
    await relayed.budgets.set_total(RUN, 20)
    await spend(relayed, RUN, 4)
    commands = [c for c in relay.sent if RUN.encode() in c and b"EVAL" in c]
    for command in commands + commands[::-1]:
        await relay.deliver(command)
    assert await relayed.budgets.budget(RUN) == Budget(RUN, 20, spent=9)


async def test_a_group_cancelled_at_any_point_pays_only_for_calls_made(one):
    await one.budgets.set_total(RUN, 1000)
    made = [3]

    async def group():
        async with one.budgets.paying(RUN, 5) as bill:
            bill.made = 2
            made.append(2)

    for steps in range(60):
        task = asyncio.create_task(group())
        for _ in range(steps):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
    await until_budget_is(one, 1000, sum(made))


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
    for command in [each for each in relay.sent if RUN.encode() in each and b"EVAL" in each]:
        await relay.deliver(command)
    assert await one.budgets.budget(RUN) == Budget(RUN, 20, 4)


async def test_a_refund_from_before_a_deletion_is_no_gift_to_the_next_budget(one):
    async with one.budgets.paying(RUN, 7):
        await one.budgets.delete(RUN)
        await one.budgets.set_total(RUN, 5)
        await spend(one, RUN, 5)
    assert await one.budgets.budget(RUN) == Budget(RUN, 5, 5)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
async def test_budgets_of_a_release_can_be_listed_spent_and_changed(redis_server, release):
    """A sample is every key that the release left in Redis."""
    sample = json.loads(Path(__file__).with_name(f"budgets-{release}.json").read_bytes())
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
        assert await storage.budgets.add("exp-42", 1, "new") == Budget("exp-42", 1001, 255)
        assert await storage.budgets.delete("by default") == Budget("by default", 20)
    assert stored_budget(redis_server, "exp-42") == ("1001", "255")


async def test_without_redis_only_runs_with_a_budget_wait(one, redis_server):
    async with replica(redis_server.url, timeout=0.3) as two:
        with paused(redis_server):
            with pytest.raises(UnavailableError, match="exp-7"):
                await spend(two, RUN, 1)
            with pytest.raises(UnavailableError):
                await two.budgets.set_total("other", 1)
            with pytest.raises(UnavailableError):
                await two.budgets.budget("other")
            await spend(two, "other", 100)
        await until_budget_is(two, 10, 3)


async def test_a_replica_that_never_saw_redis_refuses_costly_calls(redis_server):
    redis_server.stop()
    async with (
        replica(redis_server.url) as plain,
        replica(redis_server.url, default_budget=5) as metered,
    ):
        async with plain.budgets.paying(RUN, 1, costly=False):
            pass
        with pytest.raises(UnavailableError):
            await spend(plain, RUN, 1)
        with pytest.raises(UnavailableError):
            async with metered.budgets.paying(RUN, 1, costly=False):
                pass


async def test_budgets_go_on_in_a_full_redis(one, redis_server):
    redis_server.client.config_set("maxmemory", 1)
    await spend(one, RUN, 3)
    await one.budgets.set_total("new", 4)
    assert (stored_budget(redis_server), stored_budget(redis_server, "new")) == (
        ("10", "6"),
        ("4", "0"),
    )


async def test_eviction_of_the_cache_spares_budgets(one, redis_server):
    redis = redis_server.client
    redis.config_set("maxmemory-policy", "volatile-lru", "maxmemory", "4mb")
    for number in range(100):
        await put(one.cache, some_ids(1), [[1] * 12_500], page(str(number)))
    assert redis.info("stats")["evicted_keys"] > 0
    assert redis.ttl(RECORDS) == -1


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
    async with one.budgets.paying(RUN, 6) as bill:
        redis_server.client.flushall()
        bill.made = 2
    assert stored_budget(redis_server) == ("10", "5")


async def test_a_restart_from_an_old_snapshot_is_brought_up_to_date(one, redis_server):
    await one.budgets.set_total(RUN, 100)
    redis_server.client.save()
    await one.budgets.set_total(RUN, 10)
    await spend(one, RUN, 1)
    redis_server.stop(signal.SIGKILL)
    await until_redis_is(up=False)
    redis_server.start()
    await eventually(lambda: stored_budget(redis_server) == ("10", "4"))


async def test_an_unreadable_record_is_restored_or_stops_the_run(one, redis_server):
    redis_server.client.hset(RECORDS, mapping={RUN: "?", "unknown": "10 1 2", b"\xff": "- 0 1 0"})
    assert await one.budgets.budget(RUN) == Budget(RUN, 10, 3)
    async with replica(redis_server.url) as two:
        with pytest.raises(UnavailableError, match=r"unreadable.*HDEL"):
            await spend(two, "unknown", 1)
        await spend(two, RUN, 1)
        redis_server.client.hdel(RECORDS, "unknown")
        assert await two.budgets.set_total("unknown", 5) == Budget("unknown", 5)


async def test_gauges_follow_another_replicas_spending(one, redis_server):
    await one.budgets.set_total(RUN, 10)
    # Replicas in one process share the gauges, so this one's part is played by hand.
    redis_server.client.hset(RECORDS, RUN, f"12 {2**50} 5 1")
    await eventually(lambda: metric("casi_budget_remaining_calls", run=RUN) == 8)
    assert metric("casi_budget_total_calls", run=RUN) == 12
    assert metric("casi_budget_spent_calls", run=RUN) == 4


async def test_all_budgets_bind_and_the_latest_have_gauges(redis_server):
    runs = [f"many-{i}" for i in range(2500)]
    redis_server.client.hset(RECORDS, mapping={run: f"5 {i} 0 0" for i, run in enumerate(runs)})
    async with replica(redis_server.url) as storage:
        shown = {
            sample.labels["run"]
            for family in REGISTRY.restricted_registry(["casi_budget_total_calls"]).collect()
            for sample in family.samples
        }
        assert shown & set(runs) == set(runs[-metrics.MAX_RUN_LABELS :])
        with pytest.raises(BudgetError):
            await spend(storage, runs[0], 6)
