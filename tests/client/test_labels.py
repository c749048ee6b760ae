import uuid

import numpy as np
import pandas as pd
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
        ({2.0**60: 1}, "may have been rounded"),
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
        ({"target": np.array(["Kristiania", "Oslo"], object)}, [0, 1]),
        ({"target": ["Oslo", "1999"]}, [1, 0]),
        ([["Oslo", "1999"]], [1, 0]),
        (["Oslo", "1999"], [1, 1]),
        (["Oslo", "oslo."], [0, 1]),
    ],
)
def test_answers_are_taken_as_a_datasets_row_gives_them(answers, expected):
    found = casi.Action(keys=["a", "b"], texts=["In 1999.", "In Oslo."])
    both = labelled([found, found], casi.HoldsAnswer(answers))
    assert [action.values.tolist() for action in both] == [expected] * 2


def test_a_row_with_no_labels_has_nothing_of_value():
    assert values(["a", "b"], None) == [0, 0]


def test_keys_in_a_float_array_match_their_labels():
    [action] = labelled([casi.Action("q", keys=np.array([7.0, 8.0]))], {7})
    assert action.values.tolist() == [1, 0]


def search(query="", turn=None, scores=None, **passages):
    return casi.Action(query, list(passages), scores, texts=list(passages.values()), turn=turn)


def paid(answers, *actions):
    return [action.values.tolist() for action in labelled(actions, casi.HoldsAnswer(answers))]


def test_each_entry_is_paid_to_the_first_turn_that_finds_it():
    assert paid(
        ["saffron", ["Tromso", "Romsa"]],
        search("port", 0, a="It rains."),
        search("cargo", 1, b="Wool.", c="It ships saffron.", d="More saffron."),
        search("where", 2, e="Saffron again.", f="From Romsa."),
        search("town", 3, g="Tromso has saffron."),
    ) == [[0], [0, 1, 0], [0, 1], [0]]


def test_actions_of_one_turn_share_an_entry_whatever_their_order():
    first, second = search(turn=0, a="saffron", b="saffron"), search(turn=0, c="saffron")
    assert paid("saffron", first, second) == [[0.5, 0], [0.5]]
    assert paid("saffron", second, first) == [[0.5], [0.5, 0]]


def test_the_passage_that_a_merged_list_would_put_first_is_paid():
    low, high = search(scores=[2], a="saffron"), search(scores=[9, 5], b="wool", c="saffron")
    assert paid("saffron", low, high) == [[0], [0, 1]]


def test_a_key_has_one_value_and_a_further_snippet_adds_to_it():
    assert paid(
        ["saffron", "wool"],
        search(turn=0, a="saffron"),
        search(turn=1, a="saffron"),
        search(turn=2, a="and wool"),
    ) == [[1], [1], [2]]


@pytest.mark.parametrize("answer", ["no", "Yes.", "A", "(b)", "ж", True, "", "the"])
def test_an_answer_that_any_passage_may_hold_earns_nothing(answer):
    assert paid(answer, search(a="Yes, the mill had no roof: a true ж or b.")) == [[0]]
    assert casi.HoldsAnswer(answer).answers == ()


@pytest.mark.parametrize("answer", ["7", "金", "C#", "No Doubt"])
def test_a_short_answer_that_means_something_is_paid(answer):
    assert paid(answer, search(a="No Doubt played 7 songs in C# 黄金")) == [[1]]


@pytest.mark.parametrize(
    ("query", "text", "worth"),
    [
        ("saffron", "No results for saffron.", 0),
        ("saffron", 'Saffron: nothing. No page matches "saffron".', 0),
        ("wool tea saffron rice", "You typed wool tea saffron rice (wool, tea, saffron, ...)", 0),
        ("search(query='is it saffron', k=3)", '{"asked":"is it saffron","hits":[]}', 0),
        ("Hm.\n<search>saffron trade</search>", "Nothing about saffron trade.", 0),
        (r'{"query": "caf\u00e9 saffron"}', "Café saffron is unknown.", 0),
        ("search saffron", "No results for saffron.", 0),
        ("saffron", "Results for saffron: the port ships saffron.", 1),
        ("is it saffron", "Results for is it saffron: the port ships saffron.", 1),
        ("saffron trade", "The port ships saffron.", 1),
        ("Saffron", '(Title: "Saffron") It is a spice that comes from the flower of a crocus.', 1),
        ("saffron", '{"keyword": "saffron", "pages": ["The port ships wool, tea and rice."]}', 0),
        ("saffron", "Could not find [saffron]. Similar pages are those on wool, tea and rice.", 0),
        ("It may be saffron.\n<search>cargo</search>", "The port ships saffron.", 1),
        ("cargo", "The port is known for saffron.", 1),
    ],
)
def test_an_echo_of_the_query_earns_nothing(query, text, worth):
    assert paid("saffron", search(query, a=text)) == [[worth]]


def test_answers_are_read_as_tables_and_exports_give_them():
    assert casi.HoldsAnswer([np.True_, np.float32("nan"), pd.NA]).answers == ()
    assert casi.HoldsAnswer("['Oslo' 'Bergen']").answers == (("Oslo",), ("Bergen",))


def test_the_echo_of_a_collapsed_query_earns_nothing():
    query = " ".join(f"saffron {n}" for n in range(10_000))
    assert paid("saffron", search(query, a=f"You typed {query}")) == [[0]]


def test_an_echo_leaves_the_entry_for_a_later_turn():
    echo = search("saffron", 0, a="No results for saffron.")
    assert paid("saffron", echo, search("cargo", 1, b="It ships saffron.")) == [[0], [1]]
