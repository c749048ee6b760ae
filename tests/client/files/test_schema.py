import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import casi
from casi.files import group_to_json, read_groups
from casi.files.schema import group_from_json

# Files like this are on users' disks. It must always read as it does now.
STORED = (
    '{"id":"g","query":"shoes","context":{"user":"7"},"options":{"fusion":"max","beta":0.0},'
    '"rollouts":[{"advantage":0.0,"reward":2.0,"context":{"turn":"2"},"actions":['
    '{"key":"a","candidates":[{"key":"d1","rank_score":9.0,"value":2.0,"text":"é","payload":"AP8="},'
    '{"key":4,"rank_score":7.0,"value":0.0}]},{"candidates":[]}]}]}'
)
ACTION = casi.Action("a", ["d1", 4], [9.0, 7.0], [2.0, 0.0], ["é", None], [b"\0\xff", None])
GROUP = casi.Group(
    [casi.Rollout([ACTION, casi.Action("", [])], 0.0, context={"turn": "2"}, reward=2.0)],
    id="g",
    query="shoes",
    context={"user": "7"},
    options=casi.Options(fusion="max", beta=0),
)


def one(action):
    return casi.Group([casi.Rollout([action], 1.0)])


def test_the_stored_format():
    assert group_from_json(STORED) == GROUP
    assert group_to_json(GROUP).decode() == STORED


@given(
    st.lists(
        st.tuples(st.text() | st.integers(), st.floats(allow_nan=False), st.text(), st.binary()),
        min_size=1,
    )
)
def test_any_candidates_read_back_from_one_line(tmp_path_factory, candidates):
    keys, numbers, texts, payloads = map(list, zip(*candidates, strict=True))
    group = one(casi.Action("a", keys, numbers, numbers, texts, payloads))
    path = tmp_path_factory.getbasetemp() / "written.jsonl"
    path.write_bytes(2 * (group_to_json(group) + b"\n"))
    assert list(read_groups(path)) == [group, group]


def test_arrays_and_their_scalars_are_written_as_plain_numbers():
    keys, scores = np.array([3, 2**60]), np.array([0.1, 2], np.float32)
    group = one(casi.Action("a", keys, scores, list(scores), list(np.array(["x", "y"]))))
    group.rollouts[0].advantage = np.float32(1)
    plain = one(casi.Action("a", [3, 2**60], scores.tolist(), scores.tolist(), ["x", "y"]))
    assert group_from_json(group_to_json(group)) == plain


def test_boolean_values_read_back():
    group = group_from_json(
        group_to_json(one(casi.Action("a", ["x", "y"], values=np.arange(2) > 0)))
    )
    assert group.rollouts[0].actions[0].values == [0, 1]


def test_nan_reads_back_as_nan_and_not_as_missing(tmp_path):
    (tmp_path / "f").write_bytes(group_to_json(one(casi.Action("a", ["d"], [1], [math.nan]))))
    (group,) = read_groups(tmp_path / "f")
    assert math.isnan(group.rollouts[0].actions[0].values[0])


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (casi.Action("a", ["d"], [1, 2]), "differ in length"),
        (casi.Action("a", [object()]), "object"),
    ],
)
def test_what_cannot_be_written_is_refused(action, cause):
    with pytest.raises(casi.InvalidInputError, match=cause):
        group_to_json(one(action))
