import dataclasses
import pickle
from decimal import Decimal
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest

import casi
from casi.evaluators import TryLater
from casi.plugins.answering import answer
from casi.plugins.calls import CandidateTable, PoolCalls, pool_rows
from casi.plugins.loading import load
from tests.client.plugins.runners.harness import waits

TABLE = CandidateTable("q", {"a": "b"}, b"7\0x\0y\0")
FULL = dataclasses.replace(
    TABLE, values=np.array([1.0, 2, 3]), texts=["s", "", "é"], payloads=[b"\0", b"", b"p\0"]
)


def pools(table=TABLE):
    """The pools y, 7, x and 7."""
    return PoolCalls(
        table, np.array([3, 1]), np.array([2, 0, 1, 0]), np.array([9.0, 8, 7, 6]), True
    )


def run(batch, **attributes):
    return answer(load(SimpleNamespace(version="1", **attributes), {}), batch, "1")[0]


def outcome(returned, meddle=lambda pool: None):
    """The error, total or gains that this answer to the first pool comes to."""
    answers = run([pools()], evaluate=lambda given: meddle(given[0]) or [returned, 0.0])
    total, has_gains, *gains = answers.numbers[0].tolist()
    return answers.errors.get(0) or (gains if has_gains else total)


def test_pools_carry_every_column_in_pool_order():
    seen = []
    run([pools(FULL), pools()], evaluate=lambda given: seen.extend(given) or [0] * 4)
    first, second, bare, _ = seen
    for pool in (first, pickle.loads(pickle.dumps(first)), dataclasses.replace(first)):
        assert isinstance(pool, casi.Pool)
        assert (pool.query, pool.context, pool.keys) == ("q", {"a": "b"}, ["y", "7", "x"])
        assert (pool.rank_scores.tolist(), pool.values.tolist()) == ([9, 8, 7], [3, 1, 2])
        assert (pool.texts, pool.payloads) == (["é", "s", ""], [b"p\0", b"\0", b""])
    assert (second.keys, second.rank_scores.tolist(), second.texts) == (["7"], [6], ["s"])
    assert (bare.values, bare.texts, bare.payloads) == (None, None, None)


@pytest.mark.parametrize(
    ("returned", "read"),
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
def test_answers_as_users_write_them(returned, read):
    assert outcome(returned) == read


@pytest.mark.parametrize(
    ("returned", "message"),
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
def test_anything_else_is_an_error(returned, message):
    assert message in outcome(returned)
    assert len(outcome(returned)) < 700


def test_gains_keep_their_keys_when_the_plugin_sorts_its_pool():
    assert outcome({"7": 1.0, "x": 2.0}, lambda pool: pool.keys.sort()) == [0, 1, 2]


def test_a_generator_may_reuse_its_dict():
    def evaluate(given, buffer={}):  # noqa: B006
        for pool in given:
            buffer["7"] = len(pool.keys)
            yield buffer

    assert run([pools()], evaluate=evaluate).numbers.tolist() == [[3, 1, 0, 3], [1, 1, 1, 0]]


def test_a_total_does_not_depend_on_the_other_pools_of_the_batch():
    gains = np.random.default_rng(0).normal(size=(50, 20)).tolist()
    alone, beside = pool_rows(gains), pool_rows([*gains, [1.0] * 300])
    assert alone[:, 0].tolist() == beside[:-1, 0].tolist()


def test_a_table_is_padded():
    seen = []
    run([pools(FULL)], evaluate_table=lambda table: seen.append(table) or [0] * len(table))
    for table in (seen[0], pickle.loads(pickle.dumps(seen[0]))):
        assert (table.query, table.context, table.keys) == ("q", {"a": "b"}, ["7", "x", "y"])
        assert (table.values.tolist(), table.texts) == ([1, 2, 3], ["s", "", "é"])
        assert table.rows.tolist() == [[2, 0, 1], [0, -1, -1]]
        assert table.rank_scores.tolist() == [[9, 8, 7], [6, -np.inf, -np.inf]]


@pytest.mark.parametrize(
    ("returned", "rows"),
    [
        ([1, 2], [[1, 0], [2, 0]]),
        (np.float32([0.5, 2]), [[0.5, 0], [2, 0]]),
        ([[1, 2, 0], [4, np.nan, np.inf]], [[3, 1, 1, 2], [4, 1, 4, 0]]),
        (np.ma.masked_equal([[1, 0, 0], [4, 9, 9]], 9), [[1, 1, 1], [4, 1, 4]]),
        (np.ma.masked_equal([1, 9], 9), [[1, 0], [np.nan, 0]]),
        (np.zeros((2, 3), bool), [[0, 1], [0, 1]]),
    ],
)
def test_a_tables_totals_or_gains(returned, rows):
    answers = run([pools()], evaluate_table=lambda _: returned)
    np.testing.assert_array_equal(answers.numbers, rows)
    assert not answers.errors


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (np.ones((2, 1)), "shape (2, 1), not totals of shape (2,) or gains of shape (2, 3)"),
        (1.0, "shape (), not totals"),
        (None, "returned NoneType, not an array of real numbers"),
        (["1", "2"], "not an array of real numbers"),
        (np.ones(2, complex), "not an array of real numbers"),
        (KeyError("advert"), "KeyError: 'advert'"),
    ],
)
def test_a_table_that_fails_fails_no_other(returned, message):
    def evaluate_table(table):
        return [5, 6] if table.texts else returned

    answers = run([pools(FULL), pools(), pools(FULL)], evaluate_table=evaluate_table)
    assert answers.numbers[[0, 1, 4, 5], 0].tolist() == [5, 6, 5, 6]
    assert list(answers.errors) == [2, 3]
    assert message in answers.errors[2]


def test_a_table_that_is_turned_away_keeps_the_answers_before_it():
    replies = iter([[5, TryLater()], TryLater(3)])
    answers = run([pools()] * 3, evaluate_table=lambda _: next(replies))
    assert (answers.numbers[0, 0], waits(answers)) == (5, {1: None, 2: 3, 3: 3, 4: 3, 5: 3})


def test_a_scorers_answers():
    returned = [1.0, (1, 2), np.array([3, 4]), {"value": 6, "rank_score": 5}, (1,), {"value": 1}]
    seen = []
    answers = run(
        [TABLE, FULL],
        provides=["rank_score", "value"],
        score=lambda given: seen.extend(given) or returned,
    )
    assert [(each.key, each.text) for each in seen[2:4]] == [("y", None), ("7", "s")]
    assert answers.numbers[:4].tolist() == [[1, 1], [1, 2], [3, 4], [5, 6]]
    assert list(answers.errors) == [4, 5]
    answers = run([TABLE], provides="value", score=lambda _: np.arange(3))
    assert answers.numbers.tolist() == [[0, 0], [0, 1], [0, 2]]
