import numpy as np
import pytest

from casi.tokens import CompletionReader, find_actions, json_field, json_list, tagged
from harness.small_tokenizers import END, bytewise, transcript

SEARCH, QUERY = tagged("search"), json_field("query")
TOKENIZER = bytewise(END)


def read(*parts, find=SEARCH, prompt=""):
    reader = CompletionReader(TOKENIZER, find, stop_ids=[TOKENIZER.token_to_id(END)])
    return reader.read(*transcript(TOKENIZER, *parts), prompt_ids=TOKENIZER.encode(prompt).ids)


def searched(text):
    """Writes "[a]" as a search for "a"."""
    return text.replace("[", "<search>").replace("]", "</search>")


@pytest.mark.parametrize(
    ("find", "text", "actions"),
    [
        (SEARCH, searched("<think>[tents]</think>[socks]"), ["socks"]),
        (
            SEARCH,
            searched("<thinking>[a]</thinking>[b]<think>[c]</think>[d]<think>[e]"),
            ["b", "d"],
        ),
        (SEARCH, searched("<think>Queries go between [ and ].</think>[tents]"), ["tents"]),
        (SEARCH, searched("<think>I use [ tags</think>a] [b]"), ["b"]),
        (SEARCH, searched("<think>x</think>[a]</think>"), ["a"]),
        (SEARCH, searched("[a]<|end|>"), ["a"]),
        (QUERY, 'Say {"query": "tents"}?</think><answer>{"query": "socks"}</answer>', ["socks"]),
        (QUERY, '[THINK]{"query": "a"}[/THINK]{"query": "b"}', ["b"]),
        (
            QUERY,
            '<|channel|>analysis<|message|>Try {"query":"tents"}<|end|><|start|>assistant'
            '<|channel|>commentary to=functions.search<|message|>{"query":"socks"}<|call|>',
            ["socks"],
        ),
        (QUERY, '<|channel|>analysis to=browser.search<|message|>{"query":"a"}<|call|>', ["a"]),
        (json_list, '["a", "b"]<think>or ["c"]</think>', ["a", "b"]),
    ],
)
def test_drafts_are_not_actions(find, text, actions):
    assert find_actions(text, find) == actions
    assert read(text, find=find).actions == actions


def test_the_real_call_owns_the_tokens_and_not_its_draft():
    text = searched("<think>[tents]</think>[tents]")
    owned = np.flatnonzero(read(text).owners == 0)
    assert owned.tolist() == list(range(text.rindex("tents"), text.rindex("tents") + 5))


def test_reasoning_that_the_prompt_or_a_tool_opened_hides_drafts_even_if_it_is_cut_off():
    assert read(searched("So [a] and"), prompt="Go.\n<think>\n").actions == []
    assert read(searched("So [a] and"), prompt="Reason in <think> tags.").actions == ["a"]
    assert read(searched(f"[a]{END}"), "result <think>\n", searched("or [b] and")).actions == ["a"]


@pytest.mark.parametrize(
    ("parts", "actions", "turns"),
    [
        (["<think>Not [x] but [a]", "out", "Not [y] but [b]", "out", "[z]?</think>"], "ab", [0, 1]),
        (["<think>Not [x]. Both: [a]\n[b]", "out", "</think>[c]"], "abc", [0, 0, 1]),
        (["<think>Well, [a] then.</think>", "out", "done"], "a", [0]),
        (["<think>[x]</think>[a]", "out"], "a", [0]),
        (["[a]<think>Perhaps [x] later</think>", "out"], "a", [0]),
        ([f"<think>[a]{END}", "out", "[b] and [c]", "out"], "abc", [0, 1, 1]),
    ],
)
def test_a_call_that_tool_output_follows_counts_even_inside_reasoning(parts, actions, turns):
    completion = read(*map(searched, parts))
    assert (completion.actions, completion.turns) == (list(actions), turns)


def test_padding_is_not_tool_output():
    completion = read(searched("<think>[a]"), END * 3)
    assert (completion.actions, completion.turns) == ([], None)


def test_text_with_no_mask_counts_a_call_that_a_tag_of_tool_output_follows():
    text = searched("<think>[x] no, [a]\n\n<information>...</information> so</think>")
    assert find_actions(text, SEARCH) == ["a"]


def test_a_closing_tag_may_be_a_stop_token():
    tokenizer = bytewise("<search>", "</search>")
    reader = CompletionReader(tokenizer, SEARCH, stop_ids=[tokenizer.token_to_id("</search>")])
    assert reader.read(tokenizer.encode("<search>ab</search>").ids).owners.tolist() == [
        -1,
        0,
        0,
        -1,
    ]
    parts = map(searched, ["<think>[a]", "out", "Not [x] but [b]", "out"])
    assert reader.read(*transcript(tokenizer, *parts)).actions == ["a", "b"]
