"""verl's own worker, tool loop, parsers and reward worker, called in this process."""

import asyncio
import json
from types import SimpleNamespace

import numpy as np
import pytest
import transfer_queue as tq
import yaml
from transformers.utils import get_json_schema
from verl.experimental.reward_loop.reward_loop import RewardLoopWorker
from verl.tools import function_tool
from verl.trainer.ppo.v1 import AgentLoopWorkerTQ, PPOTrainerSync

import casi
from casi.trainers import read_record
from casi.trainers.verl.failures import ReportingWorker
from casi.trainers.verl.trainer import with_credit
from harness.servers import free_port
from tests import manual
from tests.trainers import agent
from tests.trainers.verl import agent_job, job

MULTI_TURN = "actor_rollout_ref.rollout.multi_turn"


class Worker(ReportingWorker, AgentLoopWorkerTQ.__ray_actor_class__):
    pass


class Manager:
    def __init__(self, config, server):
        self._config, self._server, self.batches = config, server, 0

    def generate_sequences(self, batch):
        async def generate():
            scorer = SimpleNamespace(remote=RewardLoopWorker(self._config).compute_score)
            worker = Worker(
                self._config, self._server, None, [SimpleNamespace(compute_score=scorer)]
            )
            await worker.generate_sequences(batch)
            await asyncio.gather(*worker.background_tasks)

        self.batches += 1
        assert self.batches == 1, "verl is replacing a failed group"
        asyncio.run(generate())


@pytest.fixture
def step(queue, server, tmp_path, monkeypatch):
    monkeypatch.setattr(function_tool, "FUNCTION_TOOL_REGISTRY", {})

    def build(*overrides, format="hermes", tools=agent_job.TOOLS, source=""):
        (tmp_path / "tools.py").write_text(tools)
        (tmp_path / "credit.py").write_text(
            "import casi, casi.trainers\n"
            f"client = casi.Client({server.address!r})\n"
            f"record = {str(tmp_path / 'groups.jsonl')!r}\n"
            "from tests.trainers.agent import OPTIONS\n"
            "shaper = casi.trainers.Shaper(client, options=OPTIONS, trust=1.0, record=record)\n"
            "def labels(row):\n"
            "    return casi.HoldsAnswer(row['extra_info']['facts'])\n" + source
        )
        config = job.configuration(
            *agent_job.overrides(tmp_path, format),
            f"{MULTI_TURN}.function_tool_path={tmp_path / 'tools.py'}",
            f"+casi.path={tmp_path / 'credit.py'}",
            *overrides,
        )
        trainer, llm = with_credit(PPOTrainerSync)(config), agent_job.ScriptedServer(format)
        trainer.policy = llm.policy
        return trainer, agent_job.sampled_batch(trainer, Manager(config, llm))

    yield build
    for partition, keys in tq.kv_list().items():
        if keys:
            tq.kv_clear(list(keys), partition)


def by_script(trainer, batch):
    """The rows' keys, in the script's order."""
    responses = job.column(batch, "responses")
    texts = {
        trainer.tokenizer.decode(responses[key]): key for key in batch.keys if "pad" not in key
    }
    return [texts[text] for text in sorted(texts)]


def credits(folder):
    [recorded] = read_record(folder / "groups.jsonl")
    return sorted([action.credit for action in rollout] for rollout in recorded.actions)


def assert_credited_as_scripted(trainer, batch):
    metrics, rewards = {}, np.array(agent.REWARDS)
    advantages = job.column(trainer._compute_advantage(batch, metrics), "advantages")
    plain = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)
    for row, (key, shifts) in enumerate(
        zip(by_script(trainer, batch), agent.shifts(trainer.shaper.client), strict=True)
    ):
        wanted = plain[row] + np.append(shifts, 0)[trainer.policy.owners(row)]
        np.testing.assert_allclose(list(filter(None, advantages[key])), wanted, atol=1e-5)
    assert (metrics["casi/failed_calls"], metrics["casi/reward_mismatches"]) == (1, 0)


@pytest.mark.parametrize("format", agent_job.FORMATS)
def test_only_the_searches_that_ran_are_credited_and_dumped(step, tmp_path, format):
    trainer, batch = step(format=format)
    assert_credited_as_scripted(trainer, batch)
    trainer._init_dump_executor()
    trainer._log_rollout_data(batch, {}, str(tmp_path))
    trainer._shutdown_dump_executor()
    lines = map(json.loads, (tmp_path / "1.jsonl").read_text().splitlines())
    dumped = list(map({line["uid"]: line for line in lines}.get, by_script(trainer, batch)))
    assert [[each["credit"] for each in line["casi_actions"]] for line in dumped] == agent.CREDITS
    assert [[each["turn"] for each in line["casi_actions"]] for line in dumped] == agent.TURNS
    [recorded] = read_record(tmp_path / "groups.jsonl")
    assert (recorded.group.id, recorded.group.query) == (dumped[0]["casi_group"], "What has Red?")


def test_the_guides_tool_and_credit_file(step, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tools = manual.example("guides/search-agent.md", "@function_tool")
    trainer, batch = step(
        tools=f"from tests.trainers.agent import INDEX as index\n{tools}",
        source=manual.example("guides/search-agent.md", "def labels"),
    )
    with trainer.shaper.client:
        trainer._compute_advantage(batch, {})
    assert credits(tmp_path) == [[], [0, 1], [0, 1, 0], [1, 0, 0]]


def test_a_tool_that_is_a_class_is_credited(step, tmp_path):
    schema = get_json_schema(agent.search)
    tool = {
        "class_name": f"{agent_job.__name__}.Library",
        "config": {"type": "native"},
        "tool_schema": schema,
    }
    (tmp_path / "tools.yaml").write_text(yaml.dump({"tools": [tool]}))
    assert_credited_as_scripted(
        *step(f"{MULTI_TURN}.tool_config_path={tmp_path / 'tools.yaml'}", tools="")
    )


@pytest.mark.parametrize(
    ("setting", "expected", "truncated"),
    [
        ("max_parallel_calls=1", [[], [0, 1], [0, 1], [1, 0, 2]], 0),
        ("max_tool_response_length=30", [[], [0, 1], [0, 1, 1], [1, 0, 1]], 4),
    ],
)
def test_calls_that_verl_skips_and_output_that_it_cuts_earn_nothing(
    step, tmp_path, setting, expected, truncated
):
    trainer, batch = step(
        f"{MULTI_TURN}.{setting}", f"{MULTI_TURN}.tool_response_truncate_side=right"
    )
    trainer._compute_advantage(batch, metrics := {})
    assert (credits(tmp_path), metrics["casi/truncated_calls"]) == (expected, truncated)


LONG_PAGES = """
import casi
from verl.tools.function_tool import function_tool
from tests.trainers import agent

def words(word):
    return " ".join([word] * 50)

PAGES = {
    "Alpha": words("alpha") * 2,
    "Beta": f"{words('beta')} the capital is Canberra {words('beta')}",
    "Gamma": words("gamma") * 2,
}

@casi.search_tool
def search(query: str, page: int = 1):
    texts = [f'"{title}"\\n{text}{END}' for title, text in PAGES.items()]
    found = casi.Action(keys=[5012331, 884201, 19000412], texts=texts)
    lines = [f'Doc {n}(Title: "{title}") {PAGES[title]}\\n' for n, title in enumerate(PAGES, 1)]
    return ("".join(lines), found) if REWORDS else found

search.__doc__ = agent.search.__doc__
function_tool(search), function_tool(agent.sql)
"""


@pytest.mark.parametrize(("rewords", "end"), [(False, ""), (True, ""), (False, " ")])
def test_an_answer_that_verls_default_cut_takes_out_earns_nothing(step, tmp_path, rewords, end):
    trainer, batch = step(
        tools=f"REWORDS, END = {rewords}, {end!r}{LONG_PAGES}",
        source="def labels(row):\n    return casi.HoldsAnswer(['Canberra', 'Alpha'])\n",
    )
    trainer._compute_advantage(batch, metrics := {})
    [recorded] = read_record(tmp_path / "groups.jsonl")
    found = [action for rollout in recorded.group.rollouts for action in rollout.actions]
    assert {tuple(action.keys) for action in found} == {("5012331", "19000412")}
    assert {tuple(action.values) for action in found} == {(1, 0)}
    assert metrics["casi/truncated_calls"] == len(found)


def test_with_no_marked_tool_each_turn_is_credited_whole(step, tmp_path):
    tools = agent_job.TOOLS.replace("agent.search", "search").replace(
        "function_tool(search)",
        "def search(query: str, page: int = 1):\n"
        "    return ' '.join(agent.look_up(query, page).texts)\n"
        "search.__doc__ = agent.search.__doc__\n"
        "function_tool(search)",
    )
    trainer, batch = step(tools=tools)
    trainer._compute_advantage(batch, metrics := {})
    assert credits(tmp_path) == [[], [0, 0, 1], [1, 0, 2], [1, 1]]
    assert {"casi/agreement", "casi/trust", "casi/wasted_share"} <= metrics.keys()


@pytest.mark.parametrize("refill", [False, True])
def test_an_error_in_the_reward_stops_the_job_and_no_rollout_is_dropped(step, tmp_path, refill):
    source = (
        "from casi.trainers.verl import value_reward\n"
        f"down = casi.trainers.Shaper(casi.Client('127.0.0.1:{free_port()}', timeout=0.2))\n"
        "def score(solution_str, extra_info, **_):\n"
        f"    return value_reward(down, []) if {refill} or '#1' in solution_str else 0.0\n"
    )
    with pytest.raises(casi.UnavailableError, match=r"127\.0\.0\.1"):
        step(
            f"reward.custom_reward_function.path={tmp_path / 'credit.py'}",
            "reward.custom_reward_function.name=score",
            f"trainer.v1.sampler.sync_refill_failed_groups={refill}",
            source=source,
        )


def test_a_resumed_job_takes_the_steps_that_it_repeats_out_of_the_record(step, tmp_path):
    trainer, batch = step()
    for trainer.global_steps in 1, 2, 3:
        trainer._compute_advantage(batch, {})
    trainer.global_steps = 2
    trainer.on_train_begin()
    assert [each.step for each in read_record(tmp_path / "groups.jsonl")] == [1]
