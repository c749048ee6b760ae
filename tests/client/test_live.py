"""Objects and functions of the caller's process, as evaluators and scorers of a private server."""

import asyncio
import gc
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import casi
from casi.evaluators import TryLater
from harness.servers import RedisServer, wait_until

ROOT = Path(__file__).parents[2]


def group(query="q", **options):
    """Two rollouts of the same two actions, which make three distinct pools."""
    actions = [casi.Action("", [key], [1.0], [value]) for key, value in [("a", 1.0), ("b", 2.0)]]
    options = casi.Options(backend="pr_rerun", **options)
    return casi.Group([casi.Rollout(actions, 0.0)] * 2, query=query, options=options)


class Weighted:
    def __init__(self, weight=1.0, version="1"):
        self.weight, self.version = weight, version

    def evaluate(self, pools):
        return [self.weight * sum(pool.values) for pool in pools]


def test_the_guide_prints_what_its_comments_say(capsys):
    page = (ROOT / "docs/guides/evaluator.md").read_text()
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)


def test_with_no_version_answers_are_shared_within_a_group_and_never_beyond():
    weight = 1

    def evaluate(pools):
        return [weight * sum(pool.values) for pool in pools]

    with casi.Client.local(evaluator=evaluate) as client:
        assert [each.evaluator_calls for each in client.stream([group()] * 5)] == [3] * 5
        weight = 10
        assert client.assign(group()).rollouts[1].credits.tolist() == [10, 20]


def test_a_group_never_gets_the_values_of_an_earlier_version():
    model = Weighted()
    with casi.Client.local(evaluator=model) as client:
        for step in range(50):
            model.weight, model.version = step, step
            results = list(client.stream([group()] * 2))
            assert [each.rollouts[0].value for each in results] == [3 * step] * 2
            assert sum(each.evaluator_calls for each in results) == 3
            assert results[0].evaluator.startswith(f"Weighted@{step}+")
        model.version = 1.5
        with pytest.raises(casi.EvaluatorError, match="`version` must be a string"):
            client.assign(group())


def test_a_batch_that_was_waiting_when_the_version_changed_is_not_charged():
    class Updated(Weighted):
        max_batch_size, calls = 1, 0

        def evaluate(self, pools):
            self.version, self.calls = "2", self.calls + len(pools)
            return super().evaluate(pools)

    model = Updated()
    with (
        RedisServer() as redis,
        casi.Client.local(evaluator=model, run="job", redis_url=redis.url) as client,
    ):
        client.set_budget(100)
        assert client.assign(group()).rollouts[0].value == 3
        assert client.budget().spent == model.calls


def test_the_version_of_a_class_is_read_for_every_group_too():
    class Constant:
        version = 1

        def evaluate(self, pools):
            return [self.version] * len(pools)

    with casi.Client.local(evaluator=Constant) as client:
        assert client.values(group())[0] == 1
        Constant.version = 2
        assert client.values(group())[0] == 2


def test_several_by_name_do_not_share_answers():
    evaluators = {"one": Weighted(1), "two": Weighted(2), "built": Weighted}
    with casi.Client.local(
        evaluator=evaluators | {"named": f"{__file__}:Weighted"},
        scorer={"scored": lambda candidates: [7] * len(candidates)},
        per_evaluator={
            "built": {"evaluator_settings": {"weight": 3}},
            "named": {"evaluator_settings": {"weight": 4}},
        },
    ) as client:
        names = [None, *evaluators, "named", "scored"]
        values = [client.values(group(evaluator=name))[0] for name in names]
    assert values == [3, 3, 6, 9, 12, 14]


def test_failures_and_refusals_reach_only_their_groups():
    refusals = iter([TryLater(0.01)] * 3)

    def evaluate(pools):
        if any(pool.query == "bad" for pool in pools):
            raise LookupError("no such advert")
        return [next(refusals, 1.0) for _ in pools]

    with casi.Client.local(evaluator=evaluate) as client:
        assert client.assign(group()).evaluator_calls == 3
        good, bad = client.stream([group(), group("bad")], return_exceptions=True)
    assert good.rollouts[0].value == 1
    assert re.search(r"LookupError: no such advert \(test_live.py, line", str(bad))


def test_a_batch_that_hangs_times_out_and_later_ones_are_served_once_it_returns():
    gate = threading.Event()

    def evaluate(pools):
        return [float(gate.wait())] * len(pools)

    with casi.Client.local(evaluator=evaluate, evaluator_timeout=2) as client:
        with pytest.raises(casi.EvaluatorError, match="timed out"):
            client.values(group())
        gate.set()
        assert client.values(group("next")).tolist() == [1, 1]


async def test_an_async_one_runs_on_the_async_clients_loop():
    loop = asyncio.get_running_loop()

    async def evaluate(pools):
        return [float(asyncio.get_running_loop() is loop)] * len(pools)

    async with casi.AsyncClient.local(evaluator=evaluate) as client:
        assert (await client.values(group())).tolist() == [1, 1]
    with casi.Client.local(evaluator=evaluate) as blocking:  # as in a notebook
        assert blocking.values(group()).tolist() == [0, 0]


def test_the_process_is_left_as_it_was():
    def state():
        handlers = list(map(signal.getsignal, signal.valid_signals()))
        collector = gc.get_freeze_count(), gc.get_threshold()
        return handlers, collector, sys.getswitchinterval(), dict(os.environ), [*sys.meta_path]

    before, threads = state(), set(threading.enumerate())
    with casi.Client.local(evaluator=Weighted, evaluator_concurrency=2) as client:
        client.assign(group())
        assert state() == before
    with pytest.raises(casi.CasiError, match="bakend"):
        casi.Client.local(evaluator=Weighted, bakend="pr_rerun")
    del client
    wait_until(
        lambda: not any("plug-in" in each.name for each in {*threading.enumerate()} - threads)
    )


def test_what_is_no_plugin_is_refused():
    with pytest.raises(casi.CasiError, match="int has no `evaluate` method"):
        casi.Client.local(evaluator=7)
    with pytest.raises(casi.CasiError, match="a name has only letters"):
        casi.Client.local(evaluator={"my model": Weighted})


FORKING = """
import casi
from tests.client.test_live import group
from tests.client.plugins.runners.plugins import Forking

with casi.Client.local(evaluator=Forking(), batch_size=1) as client:
    print({each.rollouts[0].value for each in client.stream(group(f"{n}") for n in range(5))})
"""


def test_one_that_forks_behaves_as_when_called_directly():
    command = [sys.executable, "-c", FORKING]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert (done.stdout, done.stderr) == ("{1.0}\n", "")  # gRPC's fork handlers would write there
