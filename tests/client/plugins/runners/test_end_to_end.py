"""Faults of plug-ins and remotes, as a trainer meets them."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import casi
from harness.servers import wait_until
from tests.client.plugins.runners.harness import PLUGINS, Served, batches
from tests.client.plugins.runners.plugins import Restless


def group(query, actions=2):
    actions = [casi.Action("", [f"{action}"], [1.0]) for action in range(actions)]
    return casi.Group([casi.Rollout(actions, 0.0)], query=query)


@pytest.fixture
def served(tmp_path):
    with Served(f"{PLUGINS}:Scripted", {"folder": str(tmp_path)}) as served:
        yield served


def test_a_pool_that_crashes_a_remote_fails_only_its_group_and_soon(served, tmp_path):
    done = threading.Event()

    def supervise():
        while not done.wait(0.02):
            if served.process.poll() is not None:
                with (served.folder / "log").open("w") as log:
                    served.process = served.spawn(stderr=log)

    flags = {"backend": "pr_rerun", "batch_size": 3}  # a group to a batch
    with (
        ThreadPoolExecutor(1) as thread,
        casi.Client.local(evaluator=served.spec, **flags) as client,
    ):
        thread.submit(supervise)
        try:
            results = list(client.stream(map(group, ["a", "crash", "b"]), return_exceptions=True))
        finally:
            done.set()
    assert [type(each) for each in results] == [casi.Result, casi.EvaluatorError, casi.Result]
    assert "crashed" in str(results[1])
    assert [batch["query"] for batch in batches(tmp_path)].count("crash") == 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_remote_that_is_restarted_during_a_batch_fails_no_group(served, tmp_path, number):
    with (
        ThreadPoolExecutor(1) as thread,
        casi.Client.local(evaluator=served.spec, backend="pr_rerun") as client,
    ):
        results = thread.submit(list, client.stream(group(f"wait {n}") for n in range(200)))
        wait_until(lambda: batches(tmp_path))
        served.process.send_signal(number)
        (tmp_path / "gate").touch()
        served.process.wait(60)
        served.start()
        assert [each.rollouts[0].value for each in results.result()] == [1] * 200


def test_long_texts_reach_a_served_plugin_in_one_batch(served, tmp_path):
    keys = [[f"{action}-{row}" for row in range(200)] for action in range(8)]
    actions = [
        casi.Action("", each, [1.0] * 200, texts=[key.ljust(8000) for key in each]) for each in keys
    ]
    with casi.Client.local(evaluator=served.spec, backend="pr_rerun") as client:
        assert client.assign(casi.Group([casi.Rollout(actions, 0.0)])).evaluator_calls == 255
    assert len(batches(tmp_path)) == 1


def test_a_served_plugins_new_version_is_used_by_the_very_next_group(tmp_path):
    version = tmp_path / "version"
    version.write_text("0")
    with (
        Served(f"{PLUGINS}:InTraining", {"folder": str(tmp_path)}) as served,
        casi.Client.local(evaluator=served.spec, backend="pr_rerun", accept_changes=True) as client,
    ):
        for step in range(20):
            version.write_text(str(step))
            first, again = client.assign(group("q")), client.assign(group("q"))
            assert (first.evaluator_calls, again.evaluator_calls) == (3, 0)
            assert first.evaluator.startswith(f"InTraining@{step}+")


def scripted(folder, **flags):
    settings = {"folder": str(folder)}
    return casi.Client.local(
        evaluator=f"{PLUGINS}:Scripted", evaluator_settings=settings, backend="pr_rerun", **flags
    )


def test_one_death_of_a_worker_fails_no_group(tmp_path):
    with scripted(tmp_path, batch_size=3) as client:  # a group to a batch
        results = client.stream(map(group, ["a", "die", "b"]))
        assert [each.rollouts[0].value for each in results] == [1] * 3
    assert [batch["query"] for batch in batches(tmp_path)].count("die") == 2


def test_a_group_that_hangs_has_the_whole_time_out_once_and_fails_alone(tmp_path):
    queries = ["a", "b", "hang", "c", "d"]
    with scripted(tmp_path, evaluator_timeout=2) as client:
        client.assign(group("first"))  # so that groups are known to be quick, and go together
        results = list(client.stream(map(group, queries), return_exceptions=True))
    assert [isinstance(each, casi.Result) for each in results] == [q != "hang" for q in queries]
    assert "timed out after 2 s" in str(results[2])
    assert [batch["query"] for batch in batches(tmp_path)].count("hang") <= 2


def test_a_version_that_moves_with_every_call_is_refused_before_the_time_out():
    with (
        casi.Client.local(evaluator=Restless(), backend="pr_rerun") as client,
        pytest.raises(casi.EvaluatorError, match="changes its version during every batch"),
    ):
        client.assign(group("q"))
