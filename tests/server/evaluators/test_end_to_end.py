"""Users' evaluators and scorers behind a real server, held to the definition and their own logs."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, settings

import casi
from casi.files import read_groups
from harness import workload
from harness.servers import CasiServer, wait_until
from tests import definition, strategies
from tests.client.plugins.runners.harness import Served
from tests.server.evaluators.accounting import distinct_pools, for_a_users_evaluator, logged, race
from tests.server.evaluators.bench import PLUGINS, Bench

AUCTION = Path(__file__).parents[3] / "examples/auction.py"


def one_action(query, **options):
    action = casi.Action("", ["a", "b"], [2.0, 1.0], [1.0, 2.0])
    return casi.Group([casi.Rollout([action], 0.0)], query=query, options=casi.Options(**options))


@pytest.fixture(scope="module", params=[None, 10])
def top_k(request, tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("top_k"))
    with bench.server("TopK", depth=request.param) as server, casi.Client(server.address) as client:
        yield bench, server, client, request.param


def test_credits_match_the_definition_and_no_pool_is_asked_twice(top_k):
    bench, server, client, _ = top_k

    @given(strategies.groups())
    @settings(max_examples=60)
    def check(group):
        options = replace(group.options, top_k=10, discount="none")
        result = client.assign(for_a_users_evaluator(group))
        for rollout, outcome in zip(group.rollouts, result.rollouts, strict=True):
            credits = np.array(definition.rollout_credits(rollout.actions, options), float)
            np.testing.assert_allclose(outcome.credits, credits, atol=1e-12)

    check()
    asked = logged(bench.asked)
    assert len(set(asked)) == len(asked) == client.evaluator_calls > 0
    assert server.metric("casi_evaluator_calls_total", evaluator="TopK") == len(asked)


@pytest.mark.parametrize("backend", ["pr_rerun", "pr_filter"])
@pytest.mark.parametrize("fusion", ["none", "rrf"])
def test_calls_equal_the_distinct_pools(top_k, backend, fusion):
    bench, _, client, depth = top_k
    group = workload.group(0, (4, 4, 30), backend=backend, fusion=fusion)
    group.query = f"{backend} {fusion}"
    first, second = group.rollouts[:2]
    first.actions = [*first.actions, first.actions[0], casi.Action()]
    group.rollouts += [casi.Rollout(second.actions[::-1], 0.0), casi.Rollout([casi.Action()], 0.0)]
    before, pools = len(bench.asked), distinct_pools([group], depth)
    assert client.plan(group) == client.assign(group).evaluator_calls == len(pools)
    assert client.plan(group) == client.assign(group).evaluator_calls == 0
    assert sorted(logged(bench.asked[before:])) == sorted(pools)


def test_two_replicas_evaluate_no_pool_twice_and_keep_to_a_budget(bench, redis_server):
    groups = [replace(workload.group(seed, (3, 4, 10)), query=f"q{seed % 6}") for seed in range(8)]
    pools = distinct_pools(groups)
    flags = ["--redis-url", redis_server.url, "--redis-timeout", 10, "--batch-size", 16]
    with (
        bench.server("TopK", *flags) as one,
        bench.server("TopK", *flags) as other,
        casi.Client(one.address) as client,
    ):
        client.set_budget(len(pools) // 2, run="poor")
        outcomes = race([one, other], groups, "poor")
        assert {type(each) for each in outcomes} == {casi.Result, casi.BudgetError}
        paid = sum(each.evaluator_calls for each in outcomes if isinstance(each, casi.Result))
        assert 0 < paid == len(bench.asked) == client.budget("poor").spent <= len(pools) // 2

        client.set_budget(len(pools) - paid, run="exact")
        results = race([one, other], groups, "exact")
        assert sum(result.evaluator_calls for result in results) == len(pools) - paid
        assert sorted(logged(bench.asked)) == sorted(pools)
        assert sum(each.metric("casi_evaluator_calls_total") for each in (one, other)) == len(pools)


def test_a_scorer_sees_each_query_and_candidate_once(bench):
    short = casi.Action("", ["s", "m"], texts=["x", "xx"])
    long = casi.Action("", ["l", "m"], texts=["xxxx", "xx"])
    rollouts = [casi.Rollout([short, long], 0.0), casi.Rollout([long], 0.0)]
    group = casi.Group(rollouts, query="q", options=casi.Options(top_k=2, backend="pr_rerun"))
    with bench.server("Lengths", kind="scorer") as server, casi.Client(server.address) as client:
        result = client.assign(group)
        assert result.rollouts[0].credits.tolist() == [0, 3]  # of the values 3, 6 and 3
        assert (result.evaluator_calls, result.evaluator[:9]) == (3, "Lengths@1")
        assert client.assign(replace(group, options=casi.Options(top_k=1))).evaluator_calls == 0
        assert client.assign(replace(group, query="other")).evaluator_calls == 3
        assert server.metric("casi_evaluator_calls_total") == len(bench.asked) == 6


def test_a_cached_group_notices_a_remotes_new_version(bench):
    with (
        Served(f"{PLUGINS}:Scripted", dict(bench.settings)) as evaluator,
        CasiServer("--evaluator", evaluator.spec) as server,
        casi.Client(server.address) as wary,
    ):
        assert wary.assign(one_action("q")).evaluator_calls == 1
        evaluator.stop()
        evaluator.flags["settings"]["version"] = "2"
        evaluator.start()
        with pytest.raises(casi.ServerChangedError):  # a slow reply may reach only a later group
            wait_until(lambda: wary.assign(one_action("q")).evaluator_calls, seconds=5)
        with casi.Client(server.address) as client:
            assert client.assign(one_action("q")).evaluator.startswith("Scripted@2")
    assert len({batch["pid"] for batch in bench.batches}) == len(bench.asked) == 2


def test_a_busy_worker_stalls_nothing_and_dies_with_the_server(bench):
    with ThreadPoolExecutor() as threads, bench.server("Scripted") as server:
        with casi.Client(server.address) as client:
            client.assign(one_action("print"))
            client.assign(one_action("spawn"))
            with pytest.raises(casi.EvaluatorError, match="the index is corrupt"):
                client.assign(one_action("raise"))
            threads.submit(client.assign, one_action("hog"))
            wait_until(lambda: "hog" in bench.queries)
            assert client.assign(one_action("print")).evaluator_calls == 0
            wait_until(lambda: "not text" in server.log)
            assert all(json.loads(line)["event"] for line in server.log.splitlines())
            assert "corrupt" not in server.log
            family = psutil.Process(server.process.pid).children(recursive=True)
            server.stop(signal.SIGKILL)
        wait_until(lambda: all(map(has_ended, family)))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class InATerminal(CasiServer):
    def spawn(self, **streams):
        return super().spawn(start_new_session=True, **streams)


def test_ctrl_c_lets_the_plugin_finish(bench):
    with (
        ThreadPoolExecutor() as threads,
        bench.server("Scripted", server_type=InATerminal) as server,
        casi.Client(server.address, timeout=30) as client,
    ):
        waiting = threads.submit(client.assign, one_action("sleep 0.5"))
        wait_until(lambda: bench.asked)
        os.killpg(server.process.pid, signal.SIGINT)
        assert waiting.result().rollouts[0].value == 3
        assert server.process.wait(30) == 0
    assert len(bench.asked) == 1
    assert not psutil.pid_exists(bench.batches[0]["pid"])


def test_the_auction_example_as_a_service():
    (group,) = read_groups(AUCTION.with_name("adverts.json"))
    command = [sys.executable, AUCTION, "--port", "0", "--reserve", "0.4"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as auction:
        try:
            with casi.Client.local(evaluator=auction.stderr.readline().split()[-1]) as client:
                (rollout,) = client.assign(group).rollouts
        finally:
            auction.terminate()
    # The bids are 5 and 1 from one action, 4 and 1 from another, and one under the reserve.
    assert rollout.value == pytest.approx(4 * 0.3 + 1 * 0.15 + 0.4 * 0.08)
    assert rollout.credits == pytest.approx([rollout.value / 2, rollout.value / 2, 0])
