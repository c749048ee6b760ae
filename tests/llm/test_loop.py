import dataclasses
import zlib

import numpy as np
import pytest

from casi.context import Decoding, Passage, Plan, Portfolio, Question, usage
from casi.context.schedulers import SCHEDULERS
from tests.llm import tiny

DOCS = [Passage(f"Shoe {i} is {'very ' * i}good.", id=f"d{i}") for i in range(8)]
QUESTION = Question(tiny.QUESTION, DOCS)


def embed(texts):
    return [np.random.default_rng(zlib.crc32(text.encode())).normal(size=8) for text in texts]


def loop(model, seed=0, **settings):
    decoding = Decoding(max_new_tokens=6, **settings)
    return Portfolio(model, embed, decoding, seed=seed, clock=lambda: 0.0)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_each_round_is_probed_and_a_resumed_run_is_the_same(model, scheduler):
    plan = Plan(scheduler, k=3, rounds=4)
    rounds = loop(model).run(QUESTION, plan)
    for each in rounds:
        passages = {str(n): doc.text for n, doc in enumerate(DOCS, 1) if doc.id in each.offered}
        shares = usage.shares(tiny.plain_leave_one_out(model, passages, each.answer))
        assert each.shares == pytest.approx(shares, abs=1e-3)
        assert each.used == [id for id, s in zip(each.offered, shares, strict=True) if s > 0.277]
    resumed = loop(model).stream(QUESTION, plan, rounds[:2])
    for again, first in zip(resumed, rounds[2:], strict=True):
        assert again == dataclasses.replace(first, shares=pytest.approx(first.shares, abs=1e-3))


def test_ascp_moves_on_and_steers_from_what_earlier_rounds_used(model):
    plan = Plan(k=6, rounds=4)
    steered, plain = (
        loop(model).run(QUESTION, plan),
        loop(model, alpha=0, eta=0).run(QUESTION, plan),
    )
    assert len({tuple(each.offered) for each in steered}) > 1
    first = next(n for n, each in enumerate(steered) if each.steered_from)
    helped = {i for r in steered[:first] for i, s in zip(r.offered, r.shares, strict=True) if s}
    assert set(steered[first].steered_from) <= helped & set(steered[first].offered)
    assert steered[0] == plain[0]
    assert steered[first].answer != plain[first].answer
    assert not any(each.steered_from for each in plain)


def test_rounds_and_seeds_sample_afresh(model):
    plan = Plan("top-k", k=2, rounds=2)
    assert len({r.answer for seed in (0, 1) for r in loop(model, seed).run(QUESTION, plan)}) == 4


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("count", [0, 1, 2])
def test_fewer_passages_than_k(model, scheduler, count):
    rounds = loop(model).run(Question("Which?", DOCS[:count]), Plan(scheduler, k=5, rounds=2))
    assert [each.offered for each in rounds] == [["d0", "d1"][:count]] * 2


def test_an_empty_answer_uses_nothing(model):
    model.network.lm_head.weight.data.zero_()  # greedy decoding now ends at once
    first, second = loop(model, temperature=0).run(QUESTION, Plan(k=3, rounds=2))
    assert (first.answer, first.shares, first.used) == ("", [0, 0, 0], [])
    assert second == first
