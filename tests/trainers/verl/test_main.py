import json
import runpy
import sys

import pytest

import casi
from harness.servers import CasiServer, RedisServer
from tests.trainers.verl import agent_job, job


@pytest.fixture
def launch(cluster, tmp_path, monkeypatch):
    """Runs `python -m casi.trainers.verl` on the test's cluster, with this as the shaper's file."""

    def run(source, *overrides):
        path = tmp_path / "credit.py"
        path.write_text(source)
        arguments = [*job.OVERRIDES, *overrides, f"+casi.path={path}", f"hydra.run.dir={tmp_path}"]
        monkeypatch.setattr(sys, "argv", ["verl", *arguments])
        monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
        runpy.run_module("casi.trainers.verl", run_name="__main__", alter_sys=True)

    return run


def test_the_command_extends_the_synchronous_trainer_in_its_actor(launch, server, tmp_path):
    report = tmp_path / "metrics.json"
    launch(
        "from tests.trainers.verl import job\n"
        f"shaper = job.without_models({server.address!r}, {str(report)!r})"
    )
    metrics = json.loads(report.read_text())
    assert (metrics["mode"], metrics["casi/shaped_rollouts"]) == ("sync", 6)


def test_a_shaper_that_fails_to_load_ends_the_job(launch):
    with pytest.raises(RuntimeError, match="No module named 'not_installed'"):
        launch("import not_installed")


AGENT = """
import json, pathlib, uuid
import casi
from casi.trainers import Shaper
from casi.trainers.verl import value_reward
from tests.trainers.verl import agent_job

client = casi.Client({address!r})
shaper = Shaper(client, trust=1.0)
labels = lambda row: {{"r1", "b1"}}

def score(solution_str, **_):
    rollout = [casi.Action("", [str(uuid.uuid4())], [1], [1])]  # never cached
    return value_reward(shaper, rollout)["score"]

def fit(trainer, manager):
    trainer._compute_advantage(agent_job.sampled_batch(trainer, manager), metrics := {{}})
    pathlib.Path({report!r}).write_text(json.dumps(metrics))
    client.set_budget(0)
    agent_job.sampled_batch(trainer, manager)

agent_job.without_models(fit)
"""


def test_in_verls_own_actors_an_agent_is_credited_and_a_spent_budget_ends_the_job(launch, tmp_path):
    report, tools = tmp_path / "metrics.json", tmp_path / "tools.py"
    tools.write_text(agent_job.TOOLS)
    with (
        RedisServer() as redis,
        CasiServer("--redis-url", redis.url) as metered,
        pytest.raises(casi.BudgetError, match="budget"),
    ):
        launch(
            AGENT.format(address=metered.address, report=str(report)),
            *agent_job.overrides(tmp_path),
            f"actor_rollout_ref.rollout.multi_turn.function_tool_path={tools}",
            f"reward.custom_reward_function.path={tmp_path / 'credit.py'}",
            "reward.custom_reward_function.name=score",
            "trainer.v1.sampler.sync_refill_failed_groups=True",
        )
    metrics = json.loads(report.read_text())
    assert (metrics["casi/actions"], metrics["casi/shaped_rollouts"]) == (8, 3)
