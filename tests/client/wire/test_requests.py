import numpy as np
import pytest

import casi
from casi.v1 import credit_pb2 as pb
from casi.wire.requests import encode_request


def encode(*actions, **fields):
    return encode_request(casi.Group([casi.Rollout(actions, 0)], **fields), token="t", run="r")


def test_columns_arrive_as_the_proto_declares_them():
    actions = [
        casi.Action("x", ["é", 10], [2, 1], [3, 4], ["t", None]),
        casi.Action("y", [9], None, [5]),
    ]
    group = pb.AssignRequest.FromString(encode(*actions)).group
    assert group.texts == ["t"]
    assert group.rollouts[0] == pb.Rollout(
        advantage=0,
        candidate_counts=[2, 1],
        action_keys=["x", "y"],
        packed_keys="é\00010\0009\0".encode(),
        rank_scores=[2, 1, 0],
        values=[3, 4, 5],
        text_indexes=[0, -1, -1],
        unscored_actions=[1],
    )


@pytest.mark.parametrize(
    "keys",
    [
        [7, -10],
        (7, "-10"),
        [np.int64(7), np.int32(-10)],
        np.array([7, -10]),
        np.array(["7", "-10"]),
        np.array(["7", -10], object),
    ],
)
@pytest.mark.parametrize(
    "numbers",
    [(1, 2), np.array([2, 0, 1], "f4")[::-2], np.array([1, 2], ">i2"), np.array([1, 2], object)],
)
def test_lists_and_arrays_encode_alike(keys, numbers):
    expected = encode(casi.Action("", ["7", "-10"], [1.0, 2.0], [1.0, 2.0]))
    assert encode(casi.Action("", keys, numbers, [1, 2])) == expected


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (casi.Action("", ["a", "b"], [1], [1, 2]), "action 1, rank_scores: 1 entries for 2 keys"),
        (casi.Action("", [1.5], [1], [1]), "action 1, keys: .* not 1.5"),
        (casi.Action("", [True], [1], [1]), "action 1, keys: .* not True"),
        (casi.Action("", "ab", [1, 2], [1, 2]), "action 1, keys: .* not one string"),
        (casi.Action("", ["\ud800"], [1], [1]), "action 1, keys: .*surrogates"),
        (casi.Action("", np.array([[1, 2]]), [1], [1]), "action 1, keys"),
        (casi.Action("", ["a"], [1], [None]), "action 1, values"),
        (casi.Action("", ["a"], [1], ["1"]), "action 1, values"),
        (casi.Action("", ["a"], [1], np.array(["1"])), "action 1, values"),
        (casi.Action("", ["a"], np.ones((1, 2)), [1]), "action 1, rank_scores: .* shape"),
        (casi.Action("", ["a"], [1]), "action 1: no values"),
        (casi.Action("", ["a"], [1], [1], [b"t"]), "action 1, texts: expected str"),
    ],
)
def test_what_cannot_be_sent_is_named(action, words):
    with pytest.raises(casi.InvalidInputError, match=f"rollout 0, {words}"):
        encode(casi.Action("", ["z"], [1], [1]), action)


def test_a_group_past_the_size_limit_is_not_sent():
    with pytest.raises(casi.InvalidInputError, match="limit is 134,217,728"):
        encode(casi.Action("", ["a"], [1], [1], payloads=[bytes(2**27)]))


@pytest.mark.parametrize(
    "options",
    [{"top_k": 2.0}, {"top_k": True}, {"beta": float("nan")}, {"kappa": "1"}, {"topk": 2}],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(casi.InvalidInputError, match=next(iter(options))):
        casi.Options.from_mapping(options)
