import array
import uuid

import numpy as np
import pandas as pd
import pytest

import casi

KEYS = [101, 102]
MASKED = np.ma.masked_invalid([5.0, np.nan])


class Tensor:
    """What torch's tensors have in common with this; torch is not installed for these tests."""

    ndim = 1

    def __init__(self, numbers, dtype):
        self.numbers, self.dtype = numbers, dtype

    def __len__(self):
        return len(self.numbers)

    def tolist(self):
        return self.numbers


def bfloat16(numbers):
    return Tensor([round(x * 2**9) / 2**9 if x > 0.25 else x for x in numbers], "torch.bfloat16")


@pytest.fixture(scope="module")
def client(server):
    with casi.Client(server.address) as client:
        yield client


def value(client, **columns):
    action = casi.Action(**{"keys": KEYS, "rank_scores": [2, 1], "values": [5, 7]} | columns)
    return client.values(casi.Group([casi.Rollout([action])]))[0]


@pytest.mark.parametrize("name", ["keys", "rank_scores", "values", "texts", "payloads"])
@pytest.mark.parametrize(
    ("column", "words"),
    [
        ({101: 5.0, 102: 7.0}, "not a dict"),
        ({5, 7}, "not a set, which has no order"),
        (frozenset({5, 7}), "no order"),
        (iter([5, 7]), "not a list_iterator"),
        (bytearray(b"ab"), "not one string"),
        (5.0, "not a float"),
        (MASKED, r"entry 1 is missing \(masked\)"),
    ],
)
def test_a_column_with_no_order_or_a_hole_is_refused(client, name, column, words):
    with pytest.raises(casi.InvalidInputError, match=f"rollout 0, action 0, {name}: .*{words}"):
        value(client, **{name: column})


@pytest.mark.parametrize("name", ["rank_scores", "values"])
@pytest.mark.parametrize(
    "column",
    [
        [5, None],
        [5, np.nan],
        np.array([5, None]),
        np.array([5, np.nan], "f4"),
        pd.Series([5, None], dtype="Int64"),
        pd.Series([5, None]),
    ],
)
def test_a_missing_number_is_called_missing(client, name, column):
    with pytest.raises(casi.InvalidInputError, match=r"(entry 1|'102': the \w+) is missing"):
        value(client, **{name: column})


def test_ordered_collections_of_any_kind_are_read(client):
    labels = {101: 5.0, 102: 7.0}
    assert value(client, keys=labels.keys(), values=labels.values()) == 12
    assert value(client, keys=range(2), values=np.ma.masked_invalid([5.0, 7.0])) == 12
    assert value(client, keys=pd.Index(["a", "b"]), values=pd.Series([5, 7], index=[9, 8])) == 12


def test_a_uuid_is_its_string(client):
    key = uuid.UUID(int=7)
    assert value(client, keys=[key, str(key)], rank_scores=[1, 1], values=[5, 5]) == 5


def test_actions_from_a_generator_can_be_sent_twice(client):
    group = casi.Group([casi.Rollout(casi.Action("", [key], [1], [1]) for key in KEYS)])
    assert [client.values(group)[0] for _ in range(2)] == [2, 2]


@pytest.mark.parametrize("backend", ["pr_filter", "pr_rerun"])
@pytest.mark.parametrize(
    "narrow",
    [
        np.float32,
        np.float16,
        bfloat16,
        lambda numbers: pd.Series(numbers, dtype="Float32"),
        lambda numbers: array.array("f", numbers),
        lambda numbers: [0, *np.float32(numbers[1:])],
        lambda numbers: tuple(np.float16(numbers)),
    ],
)
def test_rounding_in_narrow_values_is_not_scaled_up_but_a_real_gap_is(client, narrow, backend):
    def advantages(single):
        actions = [
            casi.Action("", ["w", "x", "y"], [4, 3, 2], narrow([0, 0.1, 0.2])),
            casi.Action("", ["v", "z"], [0, 1], narrow([0, single])),
        ]
        group = casi.Group([casi.Rollout(actions, 0.5)], options=casi.Options(backend))
        return client.assign(group).rollouts[0].advantages

    assert advantages(0.3).tolist() == [0.5, 0.5]
    assert advantages(0.32) == pytest.approx([0.3, 0.7])


def test_grades_are_exact_however_narrow_their_type(client):
    actions = [
        casi.Action("", range(start, end), values=Tensor([1] * (end - start), "torch.bfloat16"))
        for start, end in [(0, 50), (50, 101)]
    ]
    group = casi.Group([casi.Rollout(actions, 0)], options=casi.Options(fusion="rrf", top_k=200))
    assert client.assign(group).group_std == 0.5
