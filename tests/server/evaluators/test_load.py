"""Whole training steps, large groups, and several evaluators on one server."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest

import casi
from harness.servers import CasiServer, wait_until
from tests.server.evaluators.bench import PLUGINS
from tests.server.store.harness import Relay


def unscored(query, rollouts=8, actions=5, candidates=100):
    def action(name):
        return casi.Action("", [f"{name}-{i}" for i in range(candidates)])

    snapshots = [[action(f"{r}-{a}") for a in range(actions)] for r in range(rollouts)]
    return casi.Group([casi.Rollout(each, 0.0) for each in snapshots], query=query)


def scored(query, *keys):
    actions = [casi.Action("", [key], [1.0], [1.0 + len(key)]) for key in keys]
    return casi.Group([casi.Rollout(actions, 0.0)], query=query, options=casi.Options("pr_rerun"))


def test_a_scorers_step_is_paid_for_once_in_the_default_cache():
    step = [unscored(f"q{number}") for number in range(128)]
    flags = {"scorer_settings": {"provides": ["rank_score", "value"]}, "batch_size": 4000}
    with casi.Client.local(scorer=f"{PLUGINS}:Flat", **flags) as client:
        list(client.stream_values(step))
        assert client.evaluator_calls == 128 * 4000
        assert {result.evaluator_calls for result in client.stream(step)} == {0}


def test_a_streams_groups_get_the_evaluator_one_after_another(bench):
    groups = [scored(f"sleep 0.02{number:02}", *"abcde") for number in range(24)]
    with (
        bench.server("Scripted", "--batch-size", 16) as server,
        casi.Client(server.address) as client,
    ):
        list(client.stream(groups))
    assert bench.queries == [group.query for group in groups for _ in range(31)]


def test_groups_that_go_together_share_calls_and_fail_apart(bench):
    """Under the query "error", a pool that starts with "a" fails."""
    with bench.server("Scripted") as server, casi.Client(server.address) as client:
        for attempt in range(200):  # groups go together once the evaluator has been quick
            groups = [scored("error", *keys) for keys in ("xy", "xya", "xz", "yw")]
            for group in groups:
                group.context = {"attempt": str(attempt)}
            client.assign(scored(f"quick {attempt}", "a"))
            asked, before = (
                len(bench.asked),
                server.metric("casi_stage_seconds_count", stage="total"),
            )
            first, failed, third, fourth = client.stream(groups, return_exceptions=True)
            passes = server.metric("casi_stage_seconds_count", stage="total") - before
            if passes == 2:  # all four, and then the three that did not fail
                break
    assert passes == 2
    assert isinstance(failed, casi.EvaluatorError)
    assert [each.evaluator_calls for each in (first, third, fourth)] == [3, 2, 2]
    assert [each.rollouts[0].value for each in (first, third, fourth)] == [4, 4, 4]
    pools = [tuple(keys) for _, keys, _ in bench.asked[asked:]]
    assert len(pools) == len(set(pools)) == 3 + 4 + 2 + 2


def test_a_group_that_the_budget_covers_is_not_refused_with_its_neighbour(bench, redis_server):
    """Each pair's first group pays for a pool that fails once, so its second must pay again."""
    with bench.server("Scripted", "--redis-url", redis_server.url) as server:
        for attempt in range(10):  # groups go together once the evaluator has been quick
            groups = [scored("flaky", *keys) for keys in ("a", "ax", "a", "ax")]
            for place, group in enumerate(groups):
                group.context = {"attempt": f"{attempt}, pair {place // 2}"}
            with casi.Client(server.address, run=str(attempt)) as client:
                client.assign(scored(f"quick {attempt}", "a"))
                client.set_budget(7)
                replies = list(client.stream(groups, return_exceptions=True))
                assert client.budget().spent == 7
            assert {type(each) for each in replies[1::2]} == {casi.Result, casi.BudgetError}


def many_candidates():
    rng = np.random.default_rng(0)
    scores = rng.random(8000)

    def action():
        rows = rng.permutation(8000)[:1000]
        return casi.Action("", rows, scores[rows], scores[rows])

    return [[action() for _ in range(10)] for _ in range(32)]


def long_texts():
    def action(name):
        keys = [f"{name}-{i}" for i in range(200)]
        ones = np.ones(200)
        return casi.Action("", keys, ones, ones, texts=[key.ljust(4000) for key in keys])

    return [[action(f"{r}-{a}") for a in range(8)] for r in range(16)]


@pytest.mark.parametrize("snapshots", [many_candidates, long_texts])
def test_a_large_group_is_served_in_proportionate_memory(snapshots):
    rollouts = [casi.Rollout(actions, 0.0) for actions in snapshots()]
    flags = ["--evaluator", f"{PLUGINS}:PoolSizes", "--backend", "pr_rerun"]
    with CasiServer(*flags) as server, casi.Client(server.address) as client:
        result = client.assign(casi.Group(rollouts))
        memory = psutil.Process(server.process.pid).memory_info().rss
    for rollout, got in zip(rollouts, result.rollouts, strict=True):
        assert got.value == len({key for action in rollout.actions for key in action.keys})
    assert memory < 900e6


def test_a_named_evaluator_that_hangs_holds_up_no_other(bench):
    own = {name: {"evaluator_settings": bench.settings} for name in ("slow", "quick")}
    specs = [f"--evaluator={name}={PLUGINS}:Scripted" for name in own]
    with (
        ThreadPoolExecutor(1) as threads,
        CasiServer(
            *specs, "--default-evaluator", "slow", "--per-evaluator", json.dumps(own)
        ) as server,
        casi.Client(server.address) as client,
    ):
        backlog = [scored("wait gate", "a", str(number)) for number in range(1500)]
        hanging = threads.submit(list, client.stream(backlog))
        wait_until(lambda: bench.asked)

        def under(name):
            return replace(scored("q", "a"), options=casi.Options(evaluator=name))

        assert [client.assign(under(name)).options.evaluator for name in ("quick", "builtin")] == [
            "quick",
            "builtin",
        ]
        with pytest.raises(casi.InvalidInputError, match="unknown evaluator 'quik'; use quick"):
            client.assign(under("quik"))
        kinds = {name: each.kind for name, each in client.describe().evaluators.items()}
        assert kinds == {"slow": "evaluator", "quick": "evaluator", "builtin": "builtin"}
        assert server.metric("casi_evaluator_calls_total", evaluator="quick") == 1
        assert not hanging.done()
        (bench.folder / "gate").touch()
        assert {result.options.evaluator for result in hanging.result()} == {"slow"}


@pytest.mark.parametrize(
    ("shape", "options", "words"),
    [
        ((1, 17, 1), {"method": "banzhaf"}, "banzhaf values every subset"),
        ((1, 5, 3), {"method": "permutation", "max_evaluations": 4}, "one order"),
        ((100, 16, 100), {"top_k": 100}, "too much work"),
    ],
)
def test_nothing_is_scored_for_a_group_that_is_refused(flat, shape, options, words):
    group = replace(unscored("q", *shape), options=casi.Options("pr_rerun", **options))
    with casi.Client(flat.address) as client, pytest.raises(casi.InvalidInputError, match=words):
        client.assign(group)
    assert flat.metric("casi_evaluator_calls_total") == 0


@pytest.fixture(scope="module")
def flat():
    settings = '{"provides": ["rank_score", "value"]}'
    with CasiServer("--scorer", f"{PLUGINS}:Flat", "--scorer-settings", settings) as server:
        yield server


def test_streams_that_fill_one_evaluator_take_no_room_from_another(bench):
    flags = ["--max-groups-in-flight", 8]
    with (
        ThreadPoolExecutor(10) as threads,
        bench.server("Scripted", *flags) as server,
        casi.Client(server.address, timeout=20) as client,
    ):
        stuck = [
            threads.submit(list, client.stream([scored("wait gate", k)])) for k in "abcdefghij"
        ]
        wait_until(lambda: server.metric("casi_groups_in_flight") == 8)
        other = replace(scored("q", "a"), options=casi.Options(evaluator="builtin"))
        try:
            assert len(list(client.stream([other] * 20))) == 20
        finally:
            (bench.folder / "gate").touch()
        assert [each.result()[0].rollouts[0].value for each in stuck] == [2] * 10


def test_a_wait_of_a_day_is_reported_and_holds_nothing(bench):
    with bench.server("Scripted") as server, casi.Client(server.address, timeout=2) as client:
        with pytest.raises(casi.UnavailableError, match=r"Scripted turns calls away.* s more"):
            client.assign(scored("later 86400", "aa"))
        assert server.metric("casi_evaluator_calls_total") == 0
    assert len(bench.asked) == 1


async def test_groups_do_not_take_turns_for_sharing_an_empty_rollout(redis_server):
    """In turn, each would wait for its own read and its own write."""
    groups = [scored("", str(number)) for number in range(24)]
    for group in groups:
        group.rollouts.append(casi.Rollout([], 0.0))
    async with Relay(redis_server) as relay:
        server = CasiServer("--redis-url", relay.url, "--redis-timeout", 10)
        await asyncio.to_thread(server.__enter__)
        try:
            async with casi.AsyncClient(server.address) as client:
                relay.delay = 0.25
                begun = time.monotonic()
                await asyncio.gather(*(anext(client.stream([group])) for group in groups))
                assert time.monotonic() - begun < len(groups) * 2 * relay.delay
        finally:
            server.__exit__()
