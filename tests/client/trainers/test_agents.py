import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import casi
from casi.labels import labelled
from casi.tokens import CompletionReader, tagged
from casi.trainers import Shaper, verl
from casi.trainers.verl.rewards import carried_group
from harness.servers import CasiServer, free_port
from harness.small_tokenizers import bytewise, transcript

TOKENIZER, BRACKETS = bytewise(), tagged("[", "]")
INDEX = {
    "many": {**{f"d{n}": "nothing" for n in range(30)}, "last": "the answer"},
    "good": {"a": "an answer", "b": "nothing"},
    "cut": {"b": "cut to show the answer", "a": "this answer again"},
    "junk": {"c": "nothing"},
}


@casi.search_tool
def search(query):
    return casi.Action(keys=list(INDEX[query]), texts=list(INDEX[query].values()))


def shape(shaper, *rollouts, labels=("a", "last"), reward=1.0):
    """A rollout is its turns, and a turn its queries."""
    completions = []
    for turns in rollouts:
        calls, parts = casi.ToolCalls(), []
        for queries in turns:
            parts.append(" ".join(f"[{query}]" for query in queries.split()))
            with calls.after(transcript(TOKENIZER, *parts)[0]):
                parts.append("".join(map(search, queries.split())))
        reader = CompletionReader(TOKENIZER)
        completions.append(reader.read(*transcript(TOKENIZER, *parts), calls=calls))
    snapshots = [labelled(each.snapshot, labels) for each in completions]
    group = casi.Group([casi.Rollout(each, 0.0, reward=reward) for each in snapshots])
    return shaper.shape([group], completions)


def credits(shaped):
    return [rollout.credits.tolist() for rollout in shaped.rollouts]


@pytest.mark.parametrize("backend", ["pr_filter", "pr_rerun"])
def test_all_that_was_read_counts_once_with_no_scores_and_no_cut_off(client, backend):
    shaper = Shaper(client, options=casi.Options(backend=backend), trust=1.0)
    shaped = shape(shaper, ["good", "good", "many"], ["junk", "good many"], ["many"])
    assert credits(shaped) == [[1, 0, 1], [0, 1, 1], [1]]
    assert np.sign(shaped.rollouts[0].advantages).tolist() == [1, -1, 0]
    assert shaped.rollouts[2].advantages[0] > 0
    assert shaped.metrics["casi/reward_mismatches"] == 0


def test_the_jobs_own_fusion_and_cut_off_are_kept(client):
    shaper = Shaper(client, options=casi.Options(fusion="rrf", top_k=10))
    assert credits(shape(shaper, ["many", "good"])) == [[0, 1]]


def test_another_snippet_of_a_document_is_worth_only_what_it_adds(client):
    answers = casi.HoldsAnswer(["an answer", "show"])
    assert credits(shape(Shaper(client), ["good", "cut", "cut"], labels=answers)) == [[1, 1, 0]]
    assert credits(shape(Shaper(client), ["good", "cut"], labels={"a", "b"})) == [[2, 0]]


def test_an_evaluator_sees_passages_in_the_order_read_and_a_repeat_costs_no_call(tmp_path):
    (tmp_path / "last.py").write_text(
        "class Last:\n"
        "    version = '1'\n"
        "    def evaluate(self, pools):\n"
        "        return [float(ord(pool.keys[-1])) for pool in pools]\n"
    )
    with CasiServer("--evaluator", f"{tmp_path / 'last.py'}:Last") as server:
        shaper = Shaper(casi.Client(server.address), options=casi.Options(backend="pr_rerun"))
        shaped = shape(shaper, ["junk", "good", "junk"])
    assert credits(shaped) == [[ord("c"), ord("b") - ord("c"), 0]]
    assert shaped.metrics["casi/evaluator_calls"] == 2


def test_an_outage_before_the_first_step_falls_back_if_chosen():
    with casi.Client(f"127.0.0.1:{free_port()}", timeout=0.1) as client:
        shaped = shape(Shaper(client, fall_back_on=casi.UnavailableError), ["good"])
    assert (shaped.rollouts, shaped.actions[0][0].credit) == ([0.0], None)


def with_finder(client, parts, snapshot):
    completion = CompletionReader(TOKENIZER, BRACKETS).read(*transcript(TOKENIZER, *parts))
    group = casi.Group([casi.Rollout(snapshot, 0.0)])
    shaped = Shaper(client, BRACKETS).shape([group], [completion])
    return [(each.text, each.turn) for each in shaped.actions[0]], shaped.owners[0]


def found(text, count=1, turn=None):
    return casi.Action(
        text, [f"{text}{n}" for n in range(count)], [1] * count, [1] * count, turn=turn
    )


def test_with_a_finder_turns_follow_tool_output_and_never_the_order_of_a_list(client):
    snapshot = [found("c"), found("a"), found("b")]
    assert with_finder(client, ["[a][b][c]"], snapshot)[0] == [(text, None) for text in "cab"]
    actions, owners = with_finder(client, ["[a][b]", "out", "[c]"], snapshot)
    assert actions == [("a", 0), ("b", 0), ("c", 1)]
    assert owners[owners >= 0].tolist() == [0, 1, 2]
    own = [found("a", turn=0), found("c", turn=0)]
    assert with_finder(client, ["[a]", "out", "[c]"], own)[0] == [("a", 0), ("c", 0)]


def test_with_a_finder_all_that_an_agent_read_counts_and_a_rewriter_keeps_its_cut_off(client):
    def credit(*parts):
        completion = CompletionReader(TOKENIZER, BRACKETS).read(*transcript(TOKENIZER, *parts))
        group = casi.Group([casi.Rollout([found("a", 11)], 0.0)])
        return Shaper(client, BRACKETS).shape([group], [completion]).actions[0][0].credit

    assert (credit("[a]", "out"), credit("[a]")) == (11, 10)


def test_with_a_finder_a_passage_that_the_loop_left_out_earns_nothing(client):
    def credit(shown):
        ids, mask = transcript(TOKENIZER, "[a]", shown, "So.")
        found = casi.Action("a", ["d1", "d2"], values=[1, 2], texts=["It rains.", "It ships salt."])
        group = casi.Group([casi.Rollout([found], 0.0)])
        completion = CompletionReader(TOKENIZER, BRACKETS).read(ids, mask)
        return Shaper(client, BRACKETS).shape([group], [completion]).actions[0][0].credit

    assert list(map(credit, ["1. It rains.", "It rains. It ships salt.", "Noted."])) == [1, 3, 3]


def test_an_episode_of_300_calls_is_credited_whole(client):
    turns = ["junk junk"] * 149 + ["junk good"]
    assert credits(shape(Shaper(client), turns)) == [[0] * 299 + [1]]


def test_output_with_no_recorded_call_is_reported_once_and_counted(client, caplog):
    calls, shaper = casi.ToolCalls(), Shaper(client)
    with calls.after(range(6)):
        first = search("good")
    with calls.after(range(99)), ThreadPoolExecutor() as pool:
        second = pool.submit(search, "junk").result()
    ids, mask = transcript(TOKENIZER, "[good]", first, "[junk]", second, "So.")
    completion = CompletionReader(TOKENIZER).read(ids, mask, calls)
    group = casi.Group([casi.Rollout(labelled(completion.snapshot, {"a"}), 0.0)])
    for _ in range(2):
        assert shaper.shape([group], [completion]).metrics["casi/unexplained_outputs"] == 1
    [message] = caplog.messages
    assert "no search was recorded" in message


def carried_by_verl(snapshot):
    return carried_group({"reward_extra_info": verl.reward(0, snapshot)}, "row").rollouts[0].actions


def doubled(snapshot):
    return [dataclasses.replace(action, values=2 * action.values) for action in snapshot]


@pytest.mark.parametrize(
    ("cut", "passed_on", "expected"),
    [(99, list, [1, 0]), (99, carried_by_verl, [1, 0]), (34, list, [0, 1]), (99, doubled, [0, 2])],
)
def test_an_answer_that_was_captured_is_paid_to_the_first_turn_that_was_shown_it(
    client, cut, passed_on, expected
):
    pages = {"a": ["It rains.", "The port is old and ships saffron."], "b": ["Saffron, mostly."]}
    retriever = casi.Retriever(lambda query: casi.Action(keys=pages[query], texts=pages[query]))
    parts = "[a]", " ".join(pages["a"])[:cut], "[b]", pages["b"][0], "So."
    completion = CompletionReader(TOKENIZER, BRACKETS).read(*transcript(TOKENIZER, *parts))
    [snapshot] = retriever.capture([completion.actions], [casi.HoldsAnswer("saffron")])
    group = casi.Group([casi.Rollout(passed_on(snapshot), 0.0)])
    assert credits(Shaper(client, BRACKETS).shape([group], [completion])) == [expected]
