"""The guides' TRL jobs run, with a scripted policy in place of the reader's."""

import re
import shlex
import subprocess
import sys
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import trl.chat_template_utils

from casi.trainers import read_record
from tests import manual
from tests.trainers import agent, world
from tests.trainers.trl import job

AGENT, REWRITER = "guides/search-agent.md", "guides/query-rewriter.md"
EXAMPLE = manual.ROOT / "examples/search_agent/train.py"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_example_learns_to_search_sooner_than_plain_grpo(tmp_path):
    (tmp_path / "examples").symlink_to(manual.ROOT / "examples")
    _, *command = shlex.split(manual.example(AGENT, "train.py", "sh"))
    printed = subprocess.check_output([sys.executable, *command], text=True)
    rows = re.findall(r"^ +\d+ +([\d.]+) +([\d.]+)$", printed, re.MULTILINE)
    plain, shaped = np.array(rows, float).T
    assert plain[-1] > plain[0] + 0.1
    assert shaped.mean() > plain.mean()


def test_casi_adds_at_most_six_lines_to_the_example():
    _, _, code = EXAMPLE.read_text().split('"""', 2)
    lines = [line for line in code.splitlines() if re.search(r"(import|from) casi|casi\.", line)]
    assert all(line.endswith("# casi") for line in lines)
    assert code.count("# casi") <= 6


def run_job(code, tokenizer, policy=None, **names):
    """The job loads its model and tokenizer from a folder, as the reader's does."""
    job.tiny_model(tokenizer).save_pretrained("model")
    tokenizer.save_pretrained("model")
    config = job.configuration(
        "output",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=1,
        max_completion_length=2048,
    )
    names = manual.run(code.replace("trainer.train()", ""), model="model", args=config, **names)
    if policy:
        job.script_generation(names["trainer"], policy)
    names["trainer"].train()
    names["trainer"].shaper.client.close()
    return names


def run_agent(recipe="", marked=True):
    """A recipe's `credit` goes in place of the job's own arguments."""
    tokenizer = agent.tokenizer(trl.chat_template_utils.qwen3_chat_template)
    row = {
        "prompt": [{"role": "user", "content": "What?"}],
        "answers": ["gold"],
        "gold_ids": ["j1"],
    }
    start, _, end = manual.example(AGENT, "GRPOTrainer(").partition("trainer = GRPOTrainer(")
    tool = manual.example(AGENT, "@casi.search_tool")
    if not marked:
        tool = tool.replace("@casi.search_tool", "").replace("casi.Action(", "dict(")
    building = "trainer = (lambda model, **own: GRPOTrainer(model, **own | credit))("
    script = [
        [turn.replace(', "page": 2', "") for turn in each] for each in agent.script(agent.json_call)
    ]
    return run_job(
        f"{start}\n{tool}\ncredit = {{}}\n{recipe}\n{building}{end}",
        tokenizer,
        agent.Policy(tokenizer, script),
        index=agent.INDEX,
        dataset=datasets.Dataset.from_list([row]),
        exact_match=lambda **_: agent.REWARDS,
    )


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [("", [[1, 0, 0], [0, 1, 0], [0, 1], []]), ("gold_ids", [[0, 0, 0], [1, 0, 0], [0, 0], []])],
)
def test_an_agent_with_answers_or_gold_passages(capsys, recipe, expected):
    run_agent(recipe and manual.example(AGENT, recipe))
    [recorded] = read_record("groups.jsonl")
    assert [[action.credit for action in each] for each in recorded.actions] == expected
    manual.run(manual.example(AGENT, "read_record"))
    assert (
        f"0 2 search(query='red') 0.0 {recorded.actions[0][2].advantage}" in capsys.readouterr().out
    )


def test_an_agent_whose_tool_is_not_marked():
    run_agent(marked=False)
    [recorded] = read_record("groups.jsonl")
    assert [action.credit for action in recorded.actions[0]] == [1, 0, 0]


def test_an_agent_with_the_logprob_evaluator():
    recipe = manual.example(AGENT, "LogProbEvaluator")
    names = run_agent(re.sub(r"HuggingFaceTB/[\w-]+", "model", recipe))
    [recorded] = read_record("groups.jsonl")
    first, repeat, _ = (action.credit for action in recorded.actions[0])
    assert (first != 0, repeat) == (True, 0)
    assert job.logged(names["trainer"], "casi/credit_std") > 0


def test_a_query_rewriter():
    rewrites = [["red", "junk"], ["blue"], ["junk"], []]
    policy = SimpleNamespace(next_turn=lambda _, row: world.written(rewrites[row])[0].tolist())
    names = run_job(
        manual.example(REWRITER, "GRPOTrainer("),
        world.TOKENIZER,
        policy,
        search=lambda text: (world.INDEX[text], None),
        dataset=datasets.Dataset.from_list([{"prompt": "Shoes", "qid": "q"}]),
        qrels={"q": world.LABELS},
    )
    assert job.logged(names["trainer"], "casi/shaped_rollouts") == 1
    snapshots = [each.actions for each in next(read_record("groups.jsonl")).group.rollouts]
    recall = manual.run(manual.example(REWRITER, "def recall"), qrels=names["qrels"])["recall"]
    assert recall(snapshots, "qqqq") == [0.5, 0.5, 0, 0]
