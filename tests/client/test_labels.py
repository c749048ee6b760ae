import uuid

import numpy as np
import pytest

import casi
from casi.labels import labelled

ID = uuid.UUID(int=7)


def values(keys, labels):
    [[action]] = casi.Retriever(lambda _: casi.Action(keys=keys)).capture([["q"]], [labels])
    return action.values.tolist()


@pytest.mark.parametrize(
    ("keys", "labels"),
    [
        ([7, 8], {7.0: 1}),
        (["7", "8"], {np.float32(7): np.int8(1), 8: None}),
        (np.array([7.0, 8.0]), {"7": 1}),
        (["a", "b"], {b"a": 1}),
        ([b"a", b"b"], {"a": True}),
        ([ID, uuid.UUID(int=8)], {str(ID): 1}),
        ([str(ID), "b"], {ID}),
        (["a", "b"], {"a"}),
        (["a", "b"], ["a", "c"]),
        ([7, 8], np.array([7])),
        ([7, 8], [np.array(7)]),
        ([7, 8], [7, None, float("nan")]),
    ],
)
def test_keys_match_whatever_their_type(keys, labels):
    assert values(keys, labels) == [1, 0]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"q1": {"a": 1}}, "the label of 'q1' is {'a': 1}, not a number"),
        ({("q1", "a"): 1}, "a key is a string"),
        ({7.5: 1}, "a key is a string"),
        ({2.0**60: 1}, "a key is a string"),
        ([{"id": "a"}], "a key is a string"),
        ("a", "labels are values by key"),
        (casi.HoldsAnswer("a"), "has no texts"),
    ],
)
def test_labels_that_could_never_match_are_refused(labels, message):
    with pytest.raises(casi.InvalidInputError, match=message):
        values(["a", "b"], labels)


def test_a_passage_that_holds_one_of_the_answers_is_worth_one():
    texts = ["It had 4210 people.", "the U.S. did", "Thus 14210", None]
    found, failed = labelled(
        [casi.Action("q", list("abcd"), texts=texts), casi.Action()],
        casi.HoldsAnswer(["4,210", "US"]),
    )
    assert (found.values.tolist(), failed.values.tolist()) == ([1, 1, 0, 0], [])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_copy_keeps_the_precision_that_sets_the_services_tolerance(dtype):
    found = casi.Action(keys=["a"], values=np.array([0.1], dtype))
    [[action]] = casi.Retriever(lambda _: found).capture([["q"]])
    assert action.values.dtype == labelled([found], {"a": dtype(0.1)})[0].values.dtype == dtype


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (1999, [1, 0]),
        (["Oslo", None], [0, 1]),
        ([["Kristiania", "Oslo"], [1999.0, float("nan")]], [1, 1]),
        (np.array(["Oslo"]), [0, 1]),
        (iter(["Oslo"]), [0, 1]),
        (None, [0, 0]),
    ],
)
def test_answers_are_taken_as_a_datasets_row_gives_them(answers, expected):
    found = casi.Action(keys=["a", "b"], texts=["In 1999.", "In Oslo."])
    both = labelled([found, found], casi.HoldsAnswer(answers))
    assert [action.values.tolist() for action in both] == [expected] * 2


def test_a_row_with_no_labels_has_nothing_of_value():
    assert values(["a", "b"], None) == [0, 0]
