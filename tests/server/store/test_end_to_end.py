"""Budgets and Redis's faults, as a trainer sees them through real servers."""

import json
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

import casi
from casi_server.store.budgets import RECORDS
from harness.servers import CasiServer, RedisServer, wait_until
from tests.server.store.harness import paused

CALLS = 7  # for a group: the non-empty subsets of three actions
CREDITS = [8 / 3, 5 / 3, 2 / 3]  # each value, less a third of the one that the full set drops


def group(query):
    """The best two of three candidates count, and each action finds one."""
    actions = [
        casi.Action("", [f"{query}/{value}"], [float(value)], [float(value)]) for value in (3, 2, 1)
    ]
    return casi.Group([casi.Rollout(actions, 0.0)], query=query)


def assert_right(result):
    assert result.rollouts[0].credits == pytest.approx(CREDITS)


class Deployment:
    """Two replicas on one Redis, with an evaluator that logs its calls."""

    def __init__(self, redis, replicas, log):
        self.redis, self.replicas, self._log = redis, replicas, log
        self.run = uuid.uuid4().hex

    def client(self, replica=0, run="", **options):
        return casi.Client(self.replicas[replica].address, run=self.run + run, **options)

    def group(self, name):
        return group(f"{self.run}:{name}")

    def calls(self):
        return [line for line in self._log.read_text().splitlines() if self.run in line]

    def wait_for_redis(self, up):
        wait_until(lambda: all(each.metric("casi_redis_up") == up for each in self.replicas))


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    log = tmp_path_factory.mktemp("calls") / "log"
    log.touch()
    with RedisServer() as redis:
        flags = [
            *("--redis-url", redis.url, "--backend", "pr_rerun", "--batch-size", 4),
            *("--evaluator", f"{Path(__file__).with_name('counting.py')}:Counting"),
            *("--evaluator-settings", json.dumps({"log": str(log)})),
        ]
        with CasiServer(*flags) as one, CasiServer(*flags) as two:
            yield redis, [one, two], log


@pytest.fixture
def deployment(processes):
    deployment = Deployment(*processes)
    deployment.wait_for_redis(up=True)
    return deployment


@contextmanager
def killed(redis):
    redis.stop(signal.SIGKILL)
    try:
        yield
    finally:
        redis.start()


@contextmanager
def full(redis):
    redis.client.config_set("maxmemory", 1)
    try:
        yield
    finally:
        redis.client.config_set("maxmemory", 0)


def test_eight_clients_on_two_replicas_repeat_no_call_and_keep_to_the_budget(deployment):
    total = 20 * CALLS + 3
    groups = [deployment.group(i) for i in range(40)]

    def train(worker):
        with deployment.client(worker % 2) as client:
            shifted = groups[worker // 2 :] + groups[: worker // 2]
            return list(client.stream(shifted, return_exceptions=True))

    with deployment.client() as client, ThreadPoolExecutor(8) as workers:
        client.set_budget(total)
        outcomes = [outcome for each in workers.map(train, range(8)) for outcome in each]
        budget = client.budget()

    results = [outcome for outcome in outcomes if not isinstance(outcome, casi.BudgetError)]
    for result in results:
        assert_right(result)
    calls = deployment.calls()
    assert len(set(calls)) == len(calls) == 20 * CALLS
    assert sum(result.evaluator_calls for result in results) == len(calls)
    assert budget.spent == len(calls)
    for replica in deployment.replicas:
        wait_until(lambda r=replica: r.metric("casi_budget_remaining_calls", run=budget.run) == 3)


def test_a_budget_binds_on_every_replica_at_once_and_cached_groups_pass(deployment):
    with deployment.client(0) as one, deployment.client(1) as two:
        two.assign(deployment.group("cached"))
        one.set_budget(CALLS - 1)
        with pytest.raises(casi.BudgetError, match=deployment.run) as refusal:
            two.assign(deployment.group("new"))
        assert (refusal.value.calls_needed, refusal.value.calls_left) == (CALLS, CALLS - 1)
        assert_right(two.assign(deployment.group("cached")))
    assert len(deployment.calls()) == CALLS


@pytest.mark.parametrize("fault", [killed, paused, full], ids=lambda fault: fault.__name__)
def test_a_run_with_no_budget_goes_on_and_repeats_no_call(deployment, fault):
    groups = [deployment.group(i) for i in range(5)]
    with deployment.client(0) as one, deployment.client(1) as two:
        with fault(deployment.redis):
            results = [*one.stream(groups), *one.stream(groups)]
        deployment.wait_for_redis(up=True)
        results += [*one.stream(groups), *two.stream(groups)]
    for result in results:
        assert_right(result)
    assert len(deployment.calls()) == 5 * CALLS


@pytest.mark.parametrize("fault", [killed, paused], ids=lambda fault: fault.__name__)
def test_a_run_with_a_budget_waits_for_redis_and_pays_once(deployment, fault):
    with deployment.client() as client, ThreadPoolExecutor(1) as background:
        client.set_budget(100)
        client.assign(deployment.group("before"))
        refused = deployment.replicas[0].metric("casi_groups_total", status="unavailable")
        with fault(deployment.redis):
            waiting = background.submit(client.assign, deployment.group("during"))
            wait_until(
                lambda: (
                    deployment.replicas[0].metric("casi_groups_total", status="unavailable")
                    > refused
                )
            )
            assert len(deployment.calls()) == CALLS
        assert_right(waiting.result())
        wait_until(lambda: client.budget() == casi.Budget(deployment.run, 100, 2 * CALLS))
    assert len(deployment.calls()) == 2 * CALLS


def test_a_flush_does_not_reset_a_budget(deployment):
    def restored():
        return sum(each.metric("casi_budgets_restored_total") for each in deployment.replicas)

    with deployment.client() as client:
        client.set_budget(CALLS)
        client.assign(deployment.group(0))
        before = restored()
        deployment.redis.client.flushall()
        with pytest.raises(casi.BudgetError):
            client.assign(deployment.group(0))
    assert deployment.redis.client.hexists(RECORDS, deployment.run)
    wait_until(lambda: restored() > before)


def test_the_default_budget_meters_the_built_in_evaluator_across_a_restart(redis_server):
    flags = ["--redis-url", redis_server.url, "--backend", "pr_rerun", "--top-k", 2]
    with CasiServer(*flags, "--budget", 2 * CALLS) as server:
        with casi.Client(server.address) as client:
            outcomes = list(client.stream(map(group, "abc"), return_exceptions=True))
        assert [type(outcome) for outcome in outcomes].count(casi.BudgetError) == 1
        server.stop()
        server.start()
        with casi.Client(server.address) as client, casi.Client(server.address, run="b") as other:
            assert client.budget() == casi.Budget("default", 2 * CALLS, 2 * CALLS)
            assert_right(other.assign(group("d")))


def test_a_team_has_only_its_own_budgets_and_a_cap_over_them(redis_server, tmp_path):
    teams = {"search": {"tokens": ["s-token"], "cap": 2 * CALLS}, "ads": {"tokens": ["a-token"]}}
    (tmp_path / "teams.json").write_text(json.dumps(teams))
    flags = ["--redis-url", redis_server.url, "--backend", "pr_rerun"]
    with (
        CasiServer(*flags, "--teams", tmp_path / "teams.json") as server,
        casi.Client(server.address, token="s-token", run="exp") as search,
        casi.Client(server.address, token="s-token", run="renamed") as renamed,
        casi.Client(server.address, token="a-token", run="search/exp") as ads,
    ):
        search.set_budget(CALLS)
        ads.assign(group("a"))
        ads.delete_budget("search/")
        search.assign(group("b"))
        renamed.assign(group("c"))
        search.delete_budget()
        with pytest.raises(casi.BudgetError, match="team 'search' needs 7"):
            search.assign(group("d"))
        search.set_budget(100)
        assert search.list_budgets() == [
            casi.Budget("search/", 2 * CALLS, 2 * CALLS),
            casi.Budget("exp", 100),
        ]
        assert (ads.list_budgets(), ads.budget().total) == ([], None)
        lines = [json.loads(line) for line in server.log.splitlines() if "budget changed" in line]
    assert [(line["caller"], line["change"], line["run"]) for line in lines] == [
        ("team search", "set", "search/exp"),
        ("team ads", "delete", "ads/search/"),
        ("team search", "delete", "search/exp"),
        ("team search", "set", "search/exp"),
    ]
