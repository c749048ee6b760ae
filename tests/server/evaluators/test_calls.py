"""Sharing, batches, failures, cancellation and payment, through one real server."""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest

import casi
from harness.servers import CasiServer, RedisServer
from tests.server.evaluators.bench import PLUGINS, Bench
from tests.server.store.harness import eventually

KEYS = ["a", "b", "c", *(f"k{row}" for row in range(3, 500))]
BATCH = 10


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("calls"))
    own = {
        "plain": {"evaluator_settings": bench.settings},
        "thrice": {
            "evaluator_settings": bench.settings | {"max_batch_size": 4, "cache_ttl": 600},
            "repeats": 3,
        },
    }
    specs = [f"--evaluator={name}={PLUGINS}:Scripted" for name in own]
    flags = ["--per-evaluator", json.dumps(own), "--budget", 10**6]
    with (
        RedisServer() as redis,
        CasiServer(
            *specs,
            *flags,
            "--redis-url",
            redis.url,
            "--batch-size",
            BATCH,
            "--default-evaluator",
            "plain",
        ) as server,
    ):
        yield bench, server, redis


class Job:
    """A run of its own, whose groups no other test's cache entries can answer."""

    def __init__(self, bench, server, run, clients):
        self.bench, self.server, self.run, self._clients = bench, server, run, clients
        self.client = self.connect()

    def connect(self):
        client = casi.AsyncClient(self.server.address, run=self.run, timeout=60)
        self._clients.push_async_callback(client.close)
        return client

    def group(self, query, pools=1, evaluator=None):
        """Pool i is candidates i, i + 1 and i + 2, and is worth 2i + 3."""
        rollouts = [
            casi.Rollout([casi.Action("", KEYS[i : i + 3], [3, 2, 1], [i + 1, i + 2, i + 3])], 0.0)
            for i in (range(pools) if isinstance(pools, int) else pools)
        ]
        options = casi.Options("pr_rerun", evaluator=evaluator)
        return casi.Group(rollouts, query=query, context={"run": self.run}, options=options)

    def ask(self, *arguments):
        """From a client of its own. The task gives the pools' values, and the calls made."""

        async def asking():
            result = await self.connect().assign(self.group(*arguments))
            return [each.value for each in result.rollouts], result.evaluator_calls

        return asyncio.create_task(asking())

    async def spent(self):
        return (await self.client.budget()).spent

    async def until_spent(self, calls):
        async def matches():
            return await self.spent() == calls

        await eventually(matches)

    async def queue_up(self, *groups):
        """Asks while the plug-in is held at a gate, and opens it once all have been paid for."""
        await self.ask("first")  # groups share batches only once the plug-in's pace is known
        (self.bench.folder / "asked").unlink()
        asks, paid = [], 1
        for query, pools in [("wait gate", 1), ("next", 1), *groups]:
            asks.append(self.ask(query, pools))
            await self.until_spent(paid := paid + pools)
        self.open_gate()
        return (await asyncio.gather(*asks, return_exceptions=True))[2:]

    def open_gate(self):
        (self.bench.folder / "gate").touch()

    @property
    def batch_sizes(self):
        return [len(batch["asked"]) for batch in self.bench.batches]


@pytest.fixture
async def job(processes, request):
    bench, server, _ = processes
    for name in ("asked", "gate"):
        (bench.folder / name).unlink(missing_ok=True)
    async with AsyncExitStack() as clients:
        job = Job(bench, server, request.node.name[:200], clients)
        yield job
        job.open_gate()


async def test_overlapping_groups_pay_once_for_each_pool(job):
    results = await asyncio.gather(*(job.ask("q", range(i, i + 20)) for i in range(8)))
    for i, (values, _) in enumerate(results):
        assert values == [2 * first + 3 for first in range(i, i + 20)]
    assert sum(calls for _, calls in results) == len(job.bench.asked) == await job.spent() == 27
    assert await job.client.plan(job.group("q", 30)) == 3


async def test_batches_are_bounded_and_filled_and_small_groups_pass_a_large_one(job):
    await job.queue_up(("large", 95), *((f"small {i}", 3) for i in range(3)))
    assert sorted(job.batch_sizes[2:]) == [4, *[BATCH] * 10]
    assert list(dict.fromkeys(job.bench.queries[2:])) == ["small 0", "small 1", "small 2", "large"]


async def test_cached_groups_pass_a_plug_in_that_is_stuck(job):
    await job.ask("q", 2)
    stuck = job.ask("wait gate")
    await eventually(lambda: "wait gate" in job.bench.queries)
    assert await job.ask("q", 2) == ([3, 5], 0)
    assert not stuck.done()
    job.open_gate()
    await stuck


async def test_a_cancelled_group_is_refunded_and_keeps_what_it_paid_for(job):
    before = job.server.metric("casi_groups_total", status="cancelled")
    cancelled = job.ask("wait gate", 200)
    await eventually(lambda: job.bench.asked)
    assert await job.spent() == 200
    cancelled.cancel()
    await eventually(lambda: job.server.metric("casi_groups_total", status="cancelled") > before)
    heir = job.ask("wait gate", 50)
    job.open_gate()
    assert 0 < (await heir)[1] < 50
    await job.until_spent(50)
    assert len(job.bench.asked) == 50


async def test_a_backlog_is_not_paid_for_until_its_turn_is_near(job):
    async def stream():
        groups = [job.group("wait gate", range(40 * i, 40 * i + 40)) for i in range(10)]
        return [each async for each in job.client.stream(groups)]

    await job.ask("sleep 0.02")  # groups that go together also pay together
    streaming = asyncio.create_task(stream())
    await eventually(lambda: job.server.metric("casi_groups_in_flight") == 10)
    await eventually(lambda: "wait gate" in job.bench.queries)
    assert await job.spent() < 200
    job.open_gate()
    assert sum(each.evaluator_calls for each in await streaming) == 400


async def test_a_bad_answer_fails_only_its_group_and_is_not_cached(job):
    faults = {
        "nan": "returned NaN",
        "inf": "returned -inf",
        "huge": "returned 1e+301",
        "cancelling": "returned -1e+308",
        "unknown": "unknown key, 'stranger'",
        "none": "returned NoneType",
        "text": "returned str",
        "error": "KeyError: 'no such advert'",
        "flaky": "OSError: try again",
    }
    *failures, good = await job.queue_up(*((query, 2) for query in [*faults, "good"]))
    for failure, (query, message) in zip(failures, faults.items(), strict=True):
        assert isinstance(failure, casi.EvaluatorError)
        assert message in str(failure)
        assert await job.client.plan(job.group(query, 2)) == 1
    assert good == ([3, 5], 2)
    assert job.batch_sizes[2:] == [BATCH, BATCH]
    assert await job.ask("flaky", 2) == ([5, 5], 1)
    assert await job.spent() == 1 + len(job.bench.asked)


@pytest.mark.parametrize(
    ("query", "message", "tries"),
    [
        ("raise", "RuntimeError: the index is corrupt (plugins.py, line", 2),
        ("exit", "SystemExit: goodbye", 2),
        ("short", "returned 0 answers for a batch of 2", 2),
        ("crash", "crashed: it exited with status 7", 3),
    ],
)
async def test_a_failed_batch_is_retried_group_by_group_and_paid_for(job, query, message, tries):
    before, bad, after = await job.queue_up(("before", 2), (query, 2), ("after", 2))
    assert isinstance(bad, casi.EvaluatorError)
    assert message in str(bad)
    assert before == after == ([3, 5], 4)
    assert job.bench.queries.count(query) == 2 * tries
    assert await job.spent() == 1 + len(job.bench.asked)


async def test_a_failed_group_is_refunded_the_calls_that_it_did_not_make(job):
    with pytest.raises(casi.EvaluatorError):
        await job.ask("raise", 200)
    assert await job.spent() == len(job.bench.asked) < 100


async def test_a_retry_that_the_budget_cannot_pay_is_not_made(job):
    await job.client.set_budget(3)
    with pytest.raises(casi.BudgetError):
        await job.ask("crash", 2)
    assert await job.spent() == len(job.bench.asked) == 2


async def test_calls_that_are_turned_away_cost_nothing(job):
    await job.client.set_budget(6)
    assert await job.ask("later", 6) == ([3, 5, 7, 9, 11, 13], 6)
    assert (await job.spent(), job.batch_sizes) == (6, [6, 3, 3])


async def test_a_group_pays_for_all_its_calls_or_none(job):
    await job.client.set_budget(10)
    with pytest.raises(casi.BudgetError) as refusal:
        await job.ask("q", 4, "thrice")
    assert (refusal.value.calls_needed, refusal.value.calls_left) == (12, 10)
    rivals = [job.ask(f"rival {i}", 4) for i in range(5)]
    outcomes = await asyncio.gather(*rivals, return_exceptions=True)
    assert sum(isinstance(outcome, casi.BudgetError) for outcome in outcomes) == 3
    assert await job.spent() == len(job.bench.asked) == 8


async def test_a_group_that_is_resent_is_neither_refused_nor_charged_again(job):
    await job.client.set_budget(5)
    first = job.ask("wait gate", 5)
    await job.until_spent(5)
    resent = job.ask("wait gate", 5)
    await eventually(lambda: job.server.metric("casi_groups_in_flight") == 2)
    job.open_gate()
    assert [calls for _, calls in await asyncio.gather(first, resent)] == [5, 0]


async def test_repeats_take_the_median_and_an_evaluator_can_lower_the_batch_size(job):
    assert await job.client.plan(job.group("noisy", 3, "thrice")) == 9
    assert await job.ask("noisy", 3, "thrice") == ([3, 3, 3], 9)
    assert job.batch_sizes == [4, 4, 1]


async def test_an_evaluator_can_have_its_answers_kept_for_less_time(job, processes):
    redis = processes[2].client
    for evaluator, most in [("thrice", 600), ("plain", 86_400)]:
        before = set(redis.keys("*:pool:*"))
        await job.ask(job.run, 1, evaluator)
        (name,) = set(redis.keys("*:pool:*")) - before
        assert most / 2 - 10 < redis.ttl(name) <= most
