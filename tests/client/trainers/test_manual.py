"""The examples for trainers that need no trainer."""

import re
from types import SimpleNamespace

from harness.small_tokenizers import byte_level
from tests import manual

REWRITER = "guides/query-rewriter.md"


def test_the_rewriters_first_example_prints_what_its_comments_say(capsys):
    code = manual.example(REWRITER, "list_items")
    manual.run(code)
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)


def test_the_rewriters_reward_for_verl(server):
    code = manual.example(REWRITER, "compute_score").replace("localhost:50051", server.address)
    names = manual.run(code, search=lambda text: ([text], [1.0]), qrels={"q": {"tents": 2}})
    assert names["compute_score"]("<search>tents</search>", "q")["score"] == 2


def test_one_step_by_hand():
    backend = byte_level()
    tokenizer = SimpleNamespace(backend_tokenizer=backend, encode=lambda t: backend.encode(t).ids)
    names = manual.run(manual.example("trainers.md", "batch_advantages"), tokenizer=tokenizer)
    assert names["rewards"] == [4, 1]
    assert len(set(names["advantages"][0])) == 4  # two actions, shared text and padding
