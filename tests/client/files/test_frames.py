import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import casi
from casi.files import groups_from_table
from tests.client.files.tables import as_json, shuffled_rows, some_groups

FRAMES = {
    "pandas": pd.DataFrame,
    "pandas objects": lambda rows: pd.DataFrame(rows, dtype=object, index=range(len(rows))[::-1]),
    "pandas nullable": lambda rows: pd.DataFrame(rows).convert_dtypes(),
    "pandas categories": lambda rows: pd.DataFrame(rows).astype("category"),
    "polars": lambda rows: pl.DataFrame(rows, infer_schema_length=None),
    "polars categories": lambda rows: pl.DataFrame(rows, infer_schema_length=None).cast(
        {"key": pl.Categorical}
    ),
    "arrow": pa.Table.from_pylist,
    "dict": lambda rows: {name: [row[name] for row in rows] for name in rows[0]},
}


def small(**changed):
    """Group "g" has rows 0 to 2, and group "h" row 3."""
    columns = {
        "group": ["g", "g", "g", "h"],
        "rollout": [0, 0, 0, 0],
        "action": ["a", "a", "b", "a"],
        "key": ["x", "y", "x", "x"],
        "rank_score": [2, 1, 2, 2],
        "value": [1, 0, 1, 1],
    }
    return pd.DataFrame({name: cells for name, cells in (columns | changed).items() if cells})


def first_action(frame, **columns):
    return groups_from_table(frame, **columns)[0].rollouts[0].actions[0]


@pytest.mark.parametrize("kind", FRAMES)
@pytest.mark.parametrize("seed", range(3))
def test_every_field_comes_back_from_rows_in_any_order(kind, seed):
    groups = some_groups(seed)
    frame = FRAMES[kind](shuffled_rows(groups))
    assert as_json(groups_from_table(frame, context=["user"])) == as_json(groups)


def test_the_server_credits_the_groups_as_it_does_their_originals(server):
    groups, options = some_groups(0), casi.Options(fusion="max", top_k=2)
    read = groups_from_table(pd.DataFrame(shuffled_rows(groups)), options=options)
    with casi.Client(server.address) as client:
        for group, result in zip(groups, client.stream(read), strict=True):
            group.options = options
            for ours, theirs in zip(result.rollouts, client.assign(group).rollouts, strict=True):
                assert ours.advantages.tolist() == theirs.advantages.tolist()


def test_columns_may_have_other_names():
    frame = small(step=[3] * 4).rename(
        columns={"action": "query", "value": "reward", "key": " Key", "rank_score": "bm25"}
    )
    columns = {"action": "query", "value": "reward", "rank_score": "bm25", "rollout": None}
    _, group = groups_from_table(frame, group=["step", "group"], **columns)
    expected = casi.Group([casi.Rollout([casi.Action("a", ["x"], [2.0], [1.0])], 0.0)], id="3/h")
    assert as_json([group]) == as_json([expected])


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ([7, 8, None, 9], ["7", "8"]),
        ([7, "y", None, 9], ["7", "y"]),
        ([7.0, b"y", None, 9], ["7", "y"]),
        (["7.0", "8.0", "", "9.0"], ["7", "8"]),
        (["7", "8.0", "", "9"], ["7", "8"]),
        (["7.0", "7.5", "", "9.0"], ["7.0", "7.5"]),
        ([2**62 + 1, 8, 1, 9], [str(2**62 + 1), "8"]),
        ([2**70, 8, 1, 9], [str(2**70), "8"]),
        ([uuid.UUID(int=i) for i in range(4)], [str(uuid.UUID(int=i)) for i in range(2)]),
    ],
)
def test_keys_read_as_their_owner_writes_them(keys, expected):
    assert first_action(small(key=keys, value=[1, 0, 0, 1])).keys == expected


def test_ties_go_by_rank_or_else_by_key_and_with_no_scores_by_row():
    keys, tied = ["y", "x", "x", "x"], [1] * 4
    assert first_action(small(key=keys, rank_score=tied)).keys == ["x", "y"]
    assert first_action(small(key=keys, rank_score=tied, rank=[1, 2, 1, 1])).keys == ["y", "x"]
    assert first_action(small(key=keys, rank_score=None)).keys == ["y", "x"]
    ranked = first_action(small(rank_score=None, rank=[10, 9, 1, 1]))
    assert (ranked.keys, ranked.rank_scores) == (["y", "x"], None)


def test_distances_are_negated_and_give_way_to_scores():
    distances = [0.9, 0.1, 0.9, 0.9]
    assert first_action(small(distance=distances)).keys == ["x", "y"]
    for action in (
        first_action(small(distance=distances, rank_score=None)),
        first_action(small(l2=distances), distance="l2"),
    ):
        assert (action.keys, list(action.rank_scores)) == (["y", "x"], [-0.1, -0.9])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_narrow_values_keep_their_precision(dtype):
    assert first_action(small().astype({"value": dtype})).values.dtype == dtype


def test_no_group_of_a_long_table_is_cut_in_two():
    sizes = [1, 70_000, 3, 61_067, 2, 5]
    rows = np.random.default_rng(0).permutation(sum(sizes))
    frame = {"group": np.repeat(range(6), sizes)[rows], "action": rows % 2, "key": rows}
    groups = groups_from_table(frame, rollout=None)
    assert [sum(len(each.keys) for each in g.rollouts[0].actions) for g in groups] == sizes


def test_half_of_an_emoji_does_not_stop_the_table():
    frame = small().to_dict("list") | {"text": ["a \ud83d", "b", "c", "d"]}
    assert first_action(frame).texts == ["a \\ud83d", "b"]


def test_a_rollouts_advantage_may_be_on_one_of_its_rows():
    groups = groups_from_table(small(advantage=[None, 0.5, None, None]))
    assert [group.rollouts[0].advantage for group in groups] == [0.5, None]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"value": [1, np.nan, 1, 1]}, "row 1, .*value is missing from column 'value'; write 0"),
        ({"value": [1, "high", 1, 1]}, "row 1, .*'high' in column 'value' is not a number"),
        ({"rank_score": [2, None, 2, 2]}, "row 1, .*rank_score is missing"),
        ({"rank": [1, None, 1, 1]}, "row 1, .*rank is missing"),
        ({"key": ["x", None, "x", "x"]}, "row 1, .*key is missing"),
        ({"key": ["x", "y", None, "x"]}, "row 2, .*key is missing"),
        ({"action": ["a", "a", None, "a"]}, "row 2, .*action is missing"),
        ({"rollout": [0, 0, None, 0]}, "row 2, .*rollout is missing"),
        ({"turn": [0, 0, None, 0]}, "row 2, .*turn is missing"),
        ({"turn": [0, 0, 1.5, 0]}, "row 2, .*whole number from 0, not 1.5"),
        ({"turn": [0, 0, np.inf, 0]}, "row 2, .*whole number from 0"),
        (
            {"advantage": [1, 1, 2, 1]},
            "row 2, .*one advantage, but it is 2.0 here and 1.0 in row 0",
        ),
        (
            {"query": ["p", "p", "q", "r"]},
            "row 2, .*one query, but it is 'q' here and 'p' in row 0",
        ),
        ({"key": ["x"] * 4, "rank_score": [2] * 4}, "row 0, .*action 'a' is there twice"),
    ],
)
def test_a_bad_row_is_named_and_spoils_only_its_group(changed, message):
    with pytest.raises(casi.InvalidInputError, match=message) as raised:
        groups_from_table(small(**changed))
    error, group = groups_from_table(small(**changed), return_exceptions=True)
    assert (str(error), group.id) == (str(raised.value), "h")
    assert "group 'g'" in str(error)


@pytest.mark.parametrize(
    ("frame", "columns", "message"),
    [
        (small(rollout=None), {}, "no column 'rollout' among .*'action'.*rollout=None"),
        (small(), {"value": "label"}, "no column 'label'"),
        (small(), {"score": "rank_score"}, "'score' is none of the fields"),
        (small(), {"key": None}, "key needs a column"),
        (small(), {"value": ["value", "rank_score"]}, "takes one column"),
        (small(rank_score=None, score=[1] * 4), {}, "no column 'rank_score', but there is 'score'"),
        (small(_distance=[1] * 4), {"rank_score": "_distance"}, "as the distance instead"),
        (small(turn_id=[1] * 4), {}, "no column 'turn', but there is 'turn_id'"),
        (small(group=["g", None, "g", "h"]), {}, "row 1 has no group"),
        (small(rollout=["7", "7.0", "7.5", "7"]), {}, "7.0 both with and without"),
        (small(rank=[2, 1, 1, 1]), {}, "as distances do"),
        (small(key=[["x"]] * 4), {}, "one row for each candidate"),
        (small(value=[[1]] * 4), {}, "one row for each candidate"),
        (small(key=[2**62, 1, None, 1]), {}, "may have been rounded"),
        (small().to_dict("list") | {"key": ["x"]}, {}, "do not make a table"),
        (small().to_dict("list") | {"rollout": 0}, {}, "do not make a table"),
        (small(value=[b"\xff"] * 4), {}, "column 'value' holds binary"),
        (pl.LazyFrame(), {}, "not LazyFrame"),
    ],
)
def test_a_table_that_cannot_be_understood_is_refused(frame, columns, message):
    with pytest.raises(casi.InvalidInputError, match=message):
        groups_from_table(frame, return_exceptions=True, **columns)


def test_a_table_with_no_rows_has_no_groups():
    assert groups_from_table(small()[:0]) == []


def test_a_group_may_be_longer_than_a_batch_of_rows():
    count = 70_000
    rows = np.random.default_rng(0).permutation(count)
    frame = {"action": rows // 7000, "key": rows, "rank_score": -rows}
    [group] = groups_from_table(frame, group=None, rollout=None)
    keys = [action.keys for action in group.rollouts[0].actions]
    assert keys == np.arange(count).astype(str).reshape(10, -1).tolist()
