"""The examples for trainers that need no trainer."""

import re

import casi
from casi.trainers import Shaper
from casi.trainers.trust import TRAINER_DEFAULTS
from harness.small_tokenizers import bytewise, transcript
from tests import manual

REWRITER = "guides/query-rewriter.md"


def test_the_rewriters_first_example_prints_what_its_comments_say(capsys):
    code = manual.example(REWRITER, "list_items")
    manual.run(code)
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)


def test_the_rewriters_reward_for_verl(server):
    code = manual.example(REWRITER, "compute_score").replace("localhost:50051", server.address)
    names = manual.run(
        code, retrieve=lambda text: casi.Action(keys=[text]), qrels={"q": {"tents": 2}}
    )
    assert names["compute_score"]("<search>tents</search>", "q")["score"] == 2


def test_one_step_from_tokens_and_one_with_a_finder():
    tokenizer, done = bytewise(), "Done."
    rows = [
        transcript(tokenizer, "<search>cargo</search>", "saffron", done),
        transcript(tokenizer, "<search>ports</search>", "nothing", done),
    ]
    ids, mask = zip(*rows, strict=True)
    step = {"ids": ids, "mask": mask, "advantages": [1, -1], "tokenizer": tokenizer}
    code = manual.example("trainers.md", "shape_tokens(")
    names = manual.run(code, **step, uids=["q", "q"], answers=["saffron"] * 2)
    shift = TRAINER_DEFAULTS.beta
    assert names["shaped"].advantages[0] == [1 + shift] * 22 + [0] * 7 + [1] * 5
    names |= {"search": lambda text: casi.Action(keys=[text]), "labels": [{"cargo"}] * 2}
    names = manual.run(manual.example("trainers.md", "batch_advantages"), **names)
    assert names["by_token"][0, 7:14].tolist() == [1, *[1 + shift] * 5, 1]


def test_the_reference_names_every_statistic_and_the_trainers_defaults(client):
    page = (manual.ROOT / "docs/trainers.md").read_text()
    table = page.partition("### Statistics")[2].partition("\n#")[0]
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))
    assert {f"casi/{name}" for name in listed} == Shaper(client).shape([], []).metrics.keys()
    rule = "`{backend}` and `{method}`, with `beta` {beta:g} and `kappa` {kappa:g}"
    assert rule.format(**TRAINER_DEFAULTS.given()) in page
