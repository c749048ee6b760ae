from decimal import Decimal
from types import MappingProxyType

import numpy as np
import pytest

from casi.evaluators import messages
from casi.v1 import evaluator_pb2 as pb

TABLE = {"query": "q", "context": {"a": "b"}, "keys": ["7", "x", "y"]}
POOLS = {"sizes": [3, 1], "rows": [2, 0, 1, 0], "rank_scores": [9, 8, 7, 6]}


def outcome(answer, meddle=lambda pool: None):
    """What is sent for this answer to the pool y, 7, x."""

    def answerer(pools):
        meddle(pools[0])
        return [answer, 0.0]

    request = pb.EvaluateRequest(rollouts=[{"candidates": TABLE, **POOLS}])
    sent = messages.evaluate(request, pb.Declaration(), answerer).answers[0]
    kind = sent.WhichOneof("outcome")
    return sent.gains.values[:] if kind == "gains" else getattr(sent, kind)


def test_pools_carry_every_column_in_pool_order():
    columns = {"values": [1, 2, 3], "texts": ["s", "", "é"], "payloads": [b"\0", b"", b"p\0"]}
    rollouts = [{"candidates": TABLE | columns, **POOLS}, {"candidates": TABLE, **POOLS}]
    pools = []
    request = pb.EvaluateRequest(rollouts=rollouts)
    messages.evaluate(request, pb.Declaration(), lambda batch: pools.extend(batch) or [0] * 4)
    first, second, bare, _ = pools
    assert (first.query, first.context, first.keys) == ("q", {"a": "b"}, ["y", "7", "x"])
    assert (first.rank_scores.tolist(), first.values.tolist()) == ([9, 8, 7], [3, 1, 2])
    assert (first.texts, first.payloads) == (["é", "s", ""], [b"p\0", b"\0", b""])
    assert (second.keys, second.rank_scores.tolist(), second.texts) == (["7"], [6], ["s"])
    assert (bare.values, bare.texts, bare.payloads) == (None, None, None)


@pytest.mark.parametrize(
    ("answer", "sent"),
    [
        (2, 2.0),
        (True, 1.0),
        (np.float32(0.5), 0.5),
        (np.array(1.5), 1.5),
        (Decimal("0.25"), 0.25),
        ({}, []),
        ({"y": 1, "7": np.float32(2)}, [1, 2]),
        ({"x": 3.0, "y": np.int64(1)}, [1, 0, 3]),
        (MappingProxyType({7: 2.0}), [0, 2]),
    ],
    ids=repr,
)
def test_answers_as_users_write_them(answer, sent):
    assert outcome(answer) == sent


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ([1.0, 2.0, 3.0], "returned list, not a total"),
        (np.ones(1), "returned ndarray, not a total"),
        (np.complex128(1j), "returned complex128"),
        (10**400, "OverflowError"),
        ({"y": "1"}, "returned str, not a gain"),
        ({"y": None}, "returned NoneType, not a gain"),
        ({"y": 1, "7": 1, "x": 1, "z": 1}, "unknown key, 'z'"),
        (ValueError("\ud800" + "é" * 10_000), "ValueError: ?ééé"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_is_an_error(answer, message):
    assert message in outcome(answer)
    assert len(outcome(answer)) < 700


def test_gains_keep_their_keys_when_the_plugin_sorts_its_pool():
    assert outcome({"7": 1.0, "x": 2.0}, lambda pool: pool.keys.sort()) == [0, 1, 2]


def test_a_scorers_answers():
    answers = [1.0, (1, 2), np.array([3, 4]), {"value": 6, "rank_score": 5}, (1,), {"value": 1}]
    request = pb.ScoreRequest(rollouts=[TABLE, TABLE | {"texts": ["a", "b", "c"]}])
    declaration = pb.Declaration(provides_rank_score=True, provides_value=True)
    seen = []
    sent = messages.score(request, declaration, lambda batch: seen.extend(batch) or answers).answers
    assert [(each.key, each.text) for each in seen[2:4]] == [("y", None), ("7", "a")]
    assert [(each.rank_score, each.value) for each in sent[:4]] == [(1, 1), (1, 2), (3, 4), (5, 6)]
    assert [each.HasField("error") for each in sent] == [False] * 4 + [True] * 2
