import pytest

import casi
from casi.tokens import CompletionReader, find_actions, json_field, tagged
from casi.trainers import Shaper
from harness.small_tokenizers import bytewise, transcript

SEARCH = tagged("search")
TOKENIZER = bytewise("<search>", "</search>")
TENTS = "<search>tents</search>"


def step(shaper, *parts, labels=frozenset("d"), texts=None, **settings):
    calls = None if shaper.find else casi.ToolCalls()
    completion = CompletionReader(TOKENIZER, shaper.find).read(
        *transcript(TOKENIZER, *parts), calls
    )
    retriever = casi.Retriever(lambda _: casi.Action(keys=["d"], rank_scores=[1]))
    [snapshot] = retriever.capture([completion.actions if texts is None else texts], [labels])
    return shaper.shape([casi.Group([casi.Rollout(snapshot, 0.0)])], [completion], **settings)


@pytest.mark.parametrize(("find", "advice"), [(json_field("q"), "finder"), (None, "search_tool")])
def test_tools_that_ran_with_no_action_found_raise_at_once(client, find, advice):
    with pytest.raises(casi.InvalidInputError, match=f"tools ran.*{advice}.*<parameter=q>"):
        step(Shaper(client, find), "<parameter=q>tents</parameter>", "results", "Done.")


def test_actions_in_the_ids_and_none_in_the_snapshot_raise_at_once(client):
    decoded = TOKENIZER.decode(TOKENIZER.encode(TENTS).ids, skip_special_tokens=True)
    with pytest.raises(casi.InvalidInputError, match=r"such as 'tents'.*special tokens"):
        step(Shaper(client, SEARCH), TENTS, texts=find_actions(decoded, SEARCH))


def test_a_snapshot_that_matches_no_tokens_raises_until_one_has_matched(client):
    shaper = Shaper(client, SEARCH)
    with pytest.raises(casi.InvalidInputError, match="no action of any snapshot was found"):
        step(shaper, TENTS, texts=["socks"])
    step(shaper, TENTS)
    assert step(shaper, TENTS, texts=["socks"]).metrics["casi/actions_without_tokens"] == 1


@pytest.mark.parametrize(
    ("text", "labels", "message"),
    [
        ("[search]tents", {"d"}, "no rollout had an action.*A sample completion: '.search.tents'"),
        (TENTS, {"doc-d"}, r"no candidate matched a label.*'tents' found \['d'\]"),
    ],
)
def test_ten_useless_steps_in_a_row_warn_and_then_raise(client, caplog, text, labels, message):
    shaper = Shaper(client, SEARCH)
    for _ in range(9):
        step(shaper, text, labels=labels)
    step(shaper, TENTS)
    for _ in range(9):
        step(shaper, text, labels=labels)
        step(shaper, text, labels=labels, training=False)
    assert caplog.text.count("In this step") == 9 + 5  # after a good step, only from half way
    assert "tents" in caplog.messages[0]
    with pytest.raises(casi.InvalidInputError, match=f"for 10 steps {message}"):
        step(shaper, text, labels=labels)


def test_a_finder_for_the_wrong_tag_raises_within_ten_steps(client):
    shaper = Shaper(client, tagged("<search>"))
    for _ in range(9):
        step(shaper, TENTS)
    with pytest.raises(casi.InvalidInputError, match="no rollout had an action"):
        step(shaper, TENTS)


def test_steps_in_which_nothing_moves_are_reported_once(client, caplog):
    shaper = Shaper(client, SEARCH, patience=2)
    for _ in range(3):
        step(shaper, TENTS)  # a lone action has nothing to be compared with
    [warning] = caplog.messages
    assert warning.startswith("For 2 steps no advantage has moved")


def test_patience_is_the_jobs_to_set(client):
    with pytest.raises(casi.InvalidInputError, match="for 1 steps"):
        step(Shaper(client, SEARCH, patience=1), "Hm.")
    with pytest.raises(casi.InvalidInputError, match="at least 1"):
        Shaper(client, SEARCH, patience=0)
