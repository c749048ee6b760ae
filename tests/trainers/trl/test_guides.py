"""The guides' TRL jobs run, with a scripted policy in place of the reader's."""

import re
import shlex
import subprocess
import sys
from types import SimpleNamespace

import datasets
import pytest
import trl.chat_template_utils

import casi
from casi.trainers import read_record
from tests import manual
from tests.trainers import agent, world
from tests.trainers.trl import job

AGENT, REWRITER = "guides/search-agent.md", "guides/query-rewriter.md"
EXAMPLE = manual.ROOT / "examples/search_agent/train.py"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_example_learns_to_search(tmp_path):
    (tmp_path / "examples").symlink_to(manual.ROOT / "examples")
    _, *command = shlex.split(manual.example(AGENT, "train.py", "sh"))
    printed = subprocess.check_output([sys.executable, *command], text=True)
    rewards = list(map(float, re.findall(r"^ +\d+ +([\d.]+) +\d+$", printed, re.MULTILINE)))
    assert sum(rewards[-4:]) / 4 > rewards[0] + 0.1


def test_casi_adds_at_most_ten_lines_to_the_example():
    _, _, code = EXAMPLE.read_text().split('"""', 2)
    lines = [line for line in code.splitlines() if re.search("casi[^/]*$|[Ss]haper", line)]
    assert all(line.endswith("# casi") for line in lines)
    assert len(lines) <= 10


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


def run_agent(recipe="", **arguments):
    """A recipe's `credit` goes in place of the job's own arguments."""
    tokenizer = agent.tokenizer(trl.chat_template_utils.qwen3_chat_template)
    row = {
        "prompt": [{"role": "user", "content": "What?"}],
        "answers": ["gold"],
        "gold_ids": ["j1"],
    }
    start, _, end = manual.example(AGENT, "GRPOTrainer(").partition("trainer = GRPOTrainer(")
    building = "trainer = (lambda model, **own: GRPOTrainer(model, **own | credit))("
    script = [
        [turn.replace(', "page": 2', "") for turn in each] for each in agent.script(agent.json_call)
    ]
    return run_job(
        f"{start}\ncredit = {{}}\n{recipe}\n{building}{end}",
        tokenizer,
        agent.Policy(tokenizer, script),
        index=agent.INDEX,
        dataset=datasets.Dataset.from_list([row]),
        exact_match=lambda **_: agent.REWARDS,
        **arguments,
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


def test_an_agent_with_the_logprob_evaluator():
    recipe = manual.example(AGENT, "LogProbEvaluator").replace(
        "options=options", "options=options, record='own.jsonl'"
    )
    names = run_agent(re.sub(r"HuggingFaceTB/[\w-]+", "model", recipe))
    [recorded] = read_record("own.jsonl")
    first, repeat, _ = (action.credit for action in recorded.actions[0])
    assert (first != 0, repeat) == (True, 0)
    assert job.logged(names["trainer"], "casi/shaped_rollouts") == 3


def test_an_agent_with_a_loop_of_its_own(server):
    turns = iter(
        ["<search>red</search>", "So.", "<search>junk</search>", "<search>red</search>", "So."] * 6
    )
    names = manual.run(
        manual.example(AGENT, "def rollout_func"),
        casi=casi,
        search=agent.search,
        generate=lambda _: world.TOKENIZER.encode(next(turns)),
        query_in=lambda text: "".join(re.findall("<search>(.*)</search>", text)),
    )
    shaper = casi.trainers.Shaper(casi.Client(server.address), record="groups.jsonl")
    arguments = {"retriever": None, "labels": lambda _: agent.LABELS}
    job.build("output", shaper, rollout_func=names["rollout_func"], **arguments).train()
    credits = [
        [action.credit for action in each] for each in next(read_record("groups.jsonl")).actions
    ]
    assert credits == [[1], [0, 1]] * 2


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
