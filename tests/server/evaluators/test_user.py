"""How groups become questions for a user's evaluator or scorer, through a real server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import casi
from harness import workload
from harness.servers import CasiServer, wait_until

PLUG_INS = """
import asyncio

class Waiting:
    version = "1"

    async def evaluate(self, pools):
        await asyncio.sleep(0.5 * any(pool.query == "slow" for pool in pools))
        return [len(pool.keys) + len(pool.context) for pool in pools]
"""


@pytest.fixture(scope="module")
def plug_ins(tmp_path_factory):
    path = tmp_path_factory.mktemp("plug_ins") / "plug_ins.py"
    path.write_text(PLUG_INS)
    return path


@pytest.fixture(scope="module")
def waiting(plug_ins):
    flags = ["--backend", "pr_rerun", "--batch-size", 8]
    with CasiServer("--evaluator", f"{plug_ins}:Waiting", *flags) as server:
        yield server


def test_a_context_is_the_same_whether_the_group_or_the_rollout_gives_it(waiting):
    actions = [casi.Action("", ["a"], [1])]
    whole = casi.Group([casi.Rollout(actions, 0)], context={"x": "1", "y": "2"})
    laid = casi.Group([casi.Rollout(actions, 0, context={"x": "1"})], context={"y": "2", "x": "0"})
    swapped = casi.Group([casi.Rollout(actions, 0)], context={"x": "2", "y": "1"})
    with casi.Client(waiting.address) as client:
        results = [client.assign(group) for group in (whole, laid, swapped)]
    assert [(r.rollouts[0].value, r.evaluator_calls) for r in results] == [(3, 1), (3, 0), (3, 1)]


def test_permutation_is_sized_by_max_evaluations(waiting):
    group = workload.group(0, (32, 20, 100), method="permutation", max_evaluations=24)
    with casi.Client(waiting.address) as client:
        assert 32 * 12 <= client.plan(group) <= 32 * 24


def test_a_small_group_does_not_wait_for_a_large_one_to_end(waiting):
    large = workload.group(0, (9, 8, 1024))
    large.query = "slow"
    small = casi.Group([casi.Rollout([casi.Action("", ["small"], [1])], 0)])
    with ThreadPoolExecutor(1) as threads, casi.Client(waiting.address, run="two") as client:
        running = threads.submit(client.assign, large)
        wait_until(lambda: waiting.metric("casi_evaluator_calls_total", run="two"))
        assert client.assign(small).evaluator_calls == 1
        assert not running.done()
