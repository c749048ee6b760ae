"""One script gets the same credits from its tokens, a marked tool and a log, in any template."""

import json
from pathlib import Path

import jinja2
import numpy as np
import pytest
import torch
import trl

import casi
from casi.files import read_groups
from casi.labels import labelled
from casi.tokens import CompletionReader
from casi.tokens.pools import as_read
from casi.tokens.turns import runs_in
from casi.trainers import Shaper
from casi.trainers.trust import TRAINER_DEFAULTS
from tests.trainers import agent

PAGES = {
    "port": 'The "old" port is in\nMálaga.',
    "cargo": "It ships saffron.",
    "weather": "It rains.",
    "is it saffron": "Nothing was found for is it saffron.",
}
# Two of these are words of the templates' own markup, which no search finds.
ANSWERS = ["Málaga", "saffron", "assistant", "tool response"]
QUERIES = [["port", "port", "cargo"], ["weather", "cargo"], ["is it saffron", "port"], []]
CREDITS = [[1, 0, 1], [0, 1], [0, 1], []]
REWARDS = [1.0, 1.0, 0.0, 0.0]
QUESTION = "Does Málaga ship saffron?"


@casi.search_tool
def search(query):
    return PAGES[query], casi.Action(keys=[query], texts=[PAGES[query]])


def messages(queries):
    said = [{"role": "user", "content": QUESTION}]
    for number, query in enumerate(queries):
        function, id = {"name": "search", "arguments": {"query": query}}, f"call0000{number}"
        call = {"type": "function", "id": id, "function": function}
        said.append({"role": "assistant", "content": "", "tool_calls": [call]})
        said.append({"role": "tool", "name": "search", "tool_call_id": id, "content": PAGES[query]})
    return [*said, {"role": "assistant", "content": "Yes."}]


def rendered(tokenizer, queries):
    row = tokenizer.apply_chat_template(
        messages(queries), return_dict=True, return_assistant_tokens_mask=True
    )
    return row["input_ids"], row["assistant_masks"]


def templates():
    """Those that can show a tool call and its output, and that mark the policy's tokens."""
    tokenizer = agent.tokenizer("")
    for path in sorted(Path(trl.__file__).parent.glob("chat_templates/*_training.jinja")):
        tokenizer.chat_template = path.read_text()
        try:
            ids, mask = map(np.array, rendered(tokenizer, ["cargo"]))
        except (jinja2.TemplateError, TypeError):
            continue
        if "cargo" in tokenizer.decode(ids[mask == 1]) and "ships" in tokenizer.decode(
            ids[mask == 0]
        ):
            yield pytest.param(tokenizer.chat_template, id=path.stem)


TEMPLATES = list(templates())


@pytest.fixture
def shaper(server):
    with casi.Client(server.address) as client:
        yield Shaper(client, trust=1.0)


def numbers(shaped):
    return [[(each.credit, each.advantage) for each in actions] for actions in shaped.actions]


def test_the_usual_templates_are_covered():
    assert {"qwen2_5_training", "qwen3_training", "gptoss_training"} <= {t.id for t in TEMPLATES}


@pytest.mark.parametrize("template", TEMPLATES)
def test_tokens_a_marked_tool_and_a_log_get_the_same_credits(shaper, tmp_path, template):
    lines = [
        {"messages": messages(queries), "question": QUESTION, "answers": ANSWERS, "reward": reward}
        for queries, reward in zip(QUERIES, REWARDS, strict=True)
    ]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    [logged] = read_groups(tmp_path / "log.jsonl")
    logged.options = TRAINER_DEFAULTS
    results = shaper.client.assign(as_read(logged, True)).rollouts
    assert [each.credits.tolist() for each in results] == CREDITS
    from_log = [list(zip(each.credits, each.advantages, strict=True)) for each in results]

    tokenizer, labels = agent.tokenizer(template), casi.HoldsAnswer(ANSWERS)
    ids, masks = zip(*(rendered(tokenizer, queries) for queries in QUERIES), strict=True)
    advantages = [rollout.advantage for rollout in logged.rollouts]
    shaped = shaper.shape_tokens(
        ids, masks, advantages, groups=[0] * 4, tokenizer=tokenizer, labels=[labels] * 4
    )
    assert numbers(shaped) == from_log

    completions = []
    for row, mask, queries in zip(ids, masks, QUERIES, strict=True):
        calls = casi.ToolCalls()
        for (_, end), query in zip(runs_in(np.array(mask, bool)), queries, strict=False):
            with calls.after(row[:end]):
                search(query=query)
        completions.append(CompletionReader(tokenizer).read(row, mask, calls))
    snapshots = [labelled(each.snapshot, labels) for each in completions]
    shaped = shaper.shape([casi.Group(list(map(casi.Rollout, snapshots, advantages)))], completions)
    assert numbers(shaped) == from_log
    assert tokenizer.decode(np.array(ids[0])[shaped.owners[0] == 2]) == "cargo"


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.bfloat16])
@pytest.mark.parametrize("form", ["padded", "nested", "list"])
def test_tensors_come_back_in_the_form_of_the_mask(shaper, dtype, form):
    def batch(rows):
        if form == "nested":
            return torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True) if form == "padded" else rows

    mask = batch([torch.tensor(row, dtype=dtype) for row in ([0, 1, 0, 1], [1, 0, 1])])
    shaped = shaper.shape_tokens(
        batch([torch.arange(4), torch.arange(3)]),
        mask,
        torch.tensor([[1.0], [-1.0]], dtype=torch.bfloat16, requires_grad=True),
        groups=list(torch.tensor([5, 5])),
        scores=torch.tensor([[1.0], [0.0]]),
    )
    assert (type(shaped.advantages), shaped.advantages[0].dtype) == (type(mask), torch.float32)
    shift = TRAINER_DEFAULTS.beta
    assert shaped.advantages[0].tolist() == [0, 1 + shift, 0, 1]
    assert shaped.advantages[1].tolist()[:3] == [-1 - shift, 0, -1]
