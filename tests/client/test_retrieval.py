import asyncio
import threading
from collections import Counter

import numpy as np
import pytest

import casi


def captured(found, **settings):
    [[action]] = casi.Retriever(lambda _: found, **settings).capture([["q"]])
    return action


def test_each_distinct_action_is_retrieved_once_and_all_at_the_same_time():
    calls, all_three = Counter(), threading.Barrier(3, timeout=30)

    def retrieve(text):
        calls[text] += 1
        all_three.wait()
        return casi.Action(keys=[f"{text}1"], rank_scores=[1.0])

    snapshots = casi.Retriever(retrieve).capture([["a", "b", "a"], [], ["c", "b"]])
    assert calls == {"a": 1, "b": 1, "c": 1}
    assert [[(action.key, *action.keys) for action in each] for each in snapshots] == [
        [("a", "a1"), ("b", "b1"), ("a", "a1")],
        [],
        [("c", "c1"), ("b", "b1")],
    ]


async def test_an_async_retriever_runs_concurrently_and_always_on_one_loop():
    loops, begun = set(), set()

    async def retrieve(text):
        loops.add(asyncio.get_running_loop())
        begun.add(text)
        while len(begun) < 2:
            await asyncio.sleep(0.001)
        return casi.Action(keys=[text])

    for texts in ["a", "b"], ["c"]:
        [snapshot] = casi.Retriever(retrieve).capture([texts])
        assert [action.keys[0] for action in snapshot] == texts
    assert len(loops) == 1


def test_a_snapshot_is_a_frozen_copy_even_of_a_reused_buffer():
    keys, scores = np.zeros(2, np.int64), np.zeros(2)

    def retrieve(text):
        keys[:], scores[:] = [len(text), 9], [len(text), 0]
        return casi.Action(keys=keys, rank_scores=scores)

    [[first, second]] = casi.Retriever(retrieve, concurrency=1).capture([["a", "bb"]])
    assert (first.keys, first.rank_scores.tolist()) == ((1, 9), [1, 0])
    assert second.keys == (2, 9)
    with pytest.raises(ValueError, match="read-only"):
        first.rank_scores[0] = 5


def test_faiss_padding_is_dropped_from_every_column():
    worst = np.finfo(np.float32).max
    found = casi.Action(
        "", np.array([7, 0, -1]), np.float32([0, 2, worst]), [1, 2, 3], ["x", "y", None]
    )
    action = captured(found, distances=True)
    assert (action.keys, action.texts) == ((7, 0), ("x", "y"))
    assert (action.rank_scores.tolist(), action.values.tolist()) == ([0, -2], [1, 2])
    assert captured(casi.Action(keys=[-1, -1], rank_scores=[-worst, -worst])).keys == ()
    assert captured(casi.Action(keys=["-1"])).keys == ("-1",)


@pytest.mark.parametrize("scores", [[], [1], [2, 2], [3, 2, 2], [1, 3, 2]])
def test_scores_that_do_not_ascend_are_kept(scores):
    action = captured(casi.Action(keys=range(len(scores)), rank_scores=scores))
    assert action.rank_scores.tolist() == scores


@pytest.mark.parametrize(
    ("found", "distances", "message"),
    [
        (casi.Action("", [1, 2, 3], [1, 1, 2]), False, "scores ascend.*distances=True"),
        (casi.Action("", [1, 2, -1], [1, 2, -9]), False, "scores ascend"),
        (casi.Action("", [1, 2], [2, 1]), True, "distances descend"),
        (casi.Action("", [1, 2], [2]), False, "1 rank_scores for 2 keys"),
        (casi.Action("", np.ones((1, 2), int)), False, r"one dimension, not shape \(1, 2\)"),
        (casi.Action("", "d1"), False, "one dimension"),
        (([1], [1.0]), False, "expected casi.Action"),
    ],
)
def test_a_bad_result_is_refused(found, distances, message):
    with pytest.raises(casi.InvalidInputError, match=f"result for 'q': .*{message}"):
        captured(found, distances=distances)


def test_labels_give_each_rollout_its_own_values_whatever_the_type_of_key():
    retriever = casi.Retriever(lambda _: casi.Action(keys=[1, "2", 3]))
    snapshots = retriever.capture([["q"], ["q"]], [{"1": 2.0, 2: -1, "3": None}, {}])
    assert [each[0].values.tolist() for each in snapshots] == [[2, -1, 0], [0, 0, 0]]


def test_a_failed_retrieval_is_raised_with_its_cause():
    def retrieve(text):
        raise TimeoutError("index is down")

    with pytest.raises(casi.CasiError, match=r"failed on 'q'.*index is down") as raised:
        casi.Retriever(retrieve).capture([["q"]])
    assert isinstance(raised.value.__cause__, TimeoutError)


def test_misuse_is_refused():
    retriever = casi.Retriever(lambda _: casi.Action())
    with pytest.raises(casi.InvalidInputError, match="a list of texts for each rollout"):
        retriever.capture(["one text"])
    with pytest.raises(casi.InvalidInputError, match="2 sets of labels, for 1 rollouts"):
        retriever.capture([["q"]], [{}, {}])
    with pytest.raises(casi.InvalidInputError, match="concurrency"):
        casi.Retriever(print, concurrency=0)
