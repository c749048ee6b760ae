import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import casi
from casi.tokens import CompletionReader
from casi.tokens import calls as placing
from casi.tools import ToolCall
from harness.small_tokenizers import bytewise, transcript


def locate(text, calls):
    return [place and place.whole for place in placing.locate(text, calls)]


def hermes(name, arguments, **style):
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, **style)}\n</tool_call>"
    )


def tags(opening, each, closing):
    def write(name, arguments):
        inside = "".join(each.format(*argument) for argument in arguments.items())
        return opening.format(name) + inside + closing

    return write


FORMATS = {
    "hermes": hermes,
    "unescaped": lambda name, arguments: hermes(name, arguments, ensure_ascii=False, indent=1),
    "encoded": lambda name, arguments: hermes(name, json.dumps(arguments)),
    "llama": lambda name, arguments: json.dumps({"parameters": arguments, "name": name}),
    "harmony": lambda name, arguments: (
        f"<|channel|>commentary to=functions.{name}<|message|>{json.dumps(arguments)}<|call|>"
    ),
    "python": tags("[{}(", "{}={!r}, ", ")]"),
    "qwen": tags(
        "<tool_call>\n<function={}>\n",
        "<parameter={}>\n{}\n</parameter>\n",
        "</function></tool_call>",
    ),
    "glm": tags(
        "<tool_call>{}", "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>", "</tool_call>"
    ),
    "deepseek": tags(
        '<invoke name="{}">', '<parameter name="{}" string="true">{}</parameter>', "</invoke>"
    ),
    "cdata": tags('<function name="{}">', '<param name="{}"><![CDATA[{}]]></param>', "</function>"),
    "gemma": tags("<|tool_call>call:{}{{", '{}:<|"|>{}<|"|>,', "}<tool_call|>"),
}
QUERIES = st.sampled_from(["search", "query", "e", "tents", 'a "b" c', "跑 👟", "(a) b?", "2"])


@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
@given(st.lists(st.tuples(st.sampled_from(["search", "sql"]), QUERIES), min_size=1, max_size=4))
def test_each_call_is_placed_in_its_own_text_whatever_the_format(write, written):
    calls = [ToolCall(name, {"query": query}, 1) for name, query in written]
    text = f"<think>Perhaps {write('search', calls[0].arguments)}</think>"
    expected = []
    for call in calls:
        before, after = write(call.name, {"query": "MARK"}).split("MARK")
        start, text = len(text) + len(before), text + write(call.name, call.arguments)
        expected.append((start, len(text) - len(after)))
    assert locate(text, calls) == expected


@pytest.mark.parametrize(
    ("text", "arguments", "owned"),
    [
        (hermes("s", {"q": "a", "page": 2}), {"q": "a", "page": 2}, 'a", "page": 2'),
        (
            hermes("s", {"q": ["a", "b"], "new": True}),
            {"q": ["a", "b"], "new": True},
            'a", "b"], "new": true',
        ),
        (hermes("s", {"in": {"year": 1}}), {"in": {"year": 1}}, 'year": 1'),
        (r'{"q": "a\/b \u00E9"}', {"q": "a/b é"}, r"a\/b \u00E9"),
        (hermes("next_page", {}), {}, "next_page"),
        ("<think>tents?</think><search>tents</search>", {"q": "tents", "k": 3}, "tents"),
    ],
)
def test_a_call_owns_all_of_its_arguments(text, arguments, owned):
    [(start, end)] = locate(text, [ToolCall("next_page", arguments, 1)])
    assert (start, text[start:end]) == (text.rindex(owned), owned)


@pytest.mark.parametrize(
    "text",
    [
        'I will use the query "tents". <search>«tents»</search>',
        "Query: tents\nquery: tents\n[Q] «tents» [/Q]",
        "<search>«tents»</search> That should find tents.",
        "My query: tents. <|begin_search|>«tents»<|end_search|>",
        "My query: tents. <search>«tents»",
        '<search>tents</search> No, as JSON: {"query": "«tents»"}',
        "<think><search>tents</search></think>Search: «tents»",
    ],
)
def test_prose_around_a_call_in_tags_does_not_take_its_place(text):
    place = text.index("«"), text.index("»") - 1
    plain = text.replace("«", "").replace("»", "")
    assert locate(plain, [ToolCall("search", {"query": "tents"}, 1)]) == [place]


def test_a_later_quotation_or_malformed_copy_does_not_take_the_calls_place():
    call = hermes("search", {"query": "tents"})
    text = call + 'I sent {"query": "tents"}' + call.replace("}}", "")
    assert locate(text, [ToolCall("search", {"query": "tents"}, 1)]) == [
        (call.index("tents"), call.index("tents") + 5)
    ]


@casi.search_tool
def search(query):
    if isinstance(query, list):
        return [casi.Action(each, [f"{each}1"]) for each in query]
    return casi.Action(keys=[f"{query}1"])


def roll_out(*turns, last_shown=True):
    """Each turn is its text, and the queries that a loop then searches for."""
    tokenizer, calls, parts = bytewise(), casi.ToolCalls(), []
    for text, queries in turns:
        parts.append(text)
        with calls.after(transcript(tokenizer, *parts)[0]):
            parts.append("".join(map(search, queries)) or "Eh?")
    ids, mask = transcript(tokenizer, *parts if last_shown else parts[:-1])
    completion = CompletionReader(tokenizer).read(ids, mask, calls)
    written = completion.owners[np.array(mask, bool)]
    return completion, "".join(str(owner) if owner >= 0 else "." for owner in written)


def test_turns_come_from_where_the_output_falls_and_skip_those_with_no_search():
    completion, owners = roll_out(("oops", []), ("[a] [b]", "ab"), ("a? [c] [a]", "ca"))
    assert owners == ".....0...1.....2...3."
    assert [(action.key, action.turn, action.keys) for action in completion.snapshot] == [
        ("search(query='a')", 0, ("a1",)),
        ("search(query='b')", 0, ("b1",)),
        ("search(query='c')", 1, ("c1",)),
        ("search(query='a')", 1, ("a1",)),
    ]


def test_a_call_of_several_queries_is_an_action_for_each():
    completion, owners = roll_out(('{"query": ["ab", "a"]} a', [["ab", "a"]]))
    assert (completion.actions, owners) == (["ab", "a"], "............00....1.....")


def test_output_that_the_policy_never_saw_is_nothing_found():
    completion, _ = roll_out(("a", "a"), ("b", "b"), last_shown=False)
    assert [action.keys for action in completion.snapshot] == [("a1",), ()]
    assert completion.truncated_calls == 1


def test_half_an_emoji_in_a_query_keeps_its_tokens_and_can_be_sent():
    completion, owners = roll_out((r'{"query": ["\ud83d", "a"]}', [["\ud83d", "a"]]))
    assert (completion.actions, owners) == (["?", "a"], "............000000....1...")


def owned_text(text, run):
    """For each action of the searches that `run` makes after `text`, the text that it owns."""
    tokenizer, calls = bytewise(), casi.ToolCalls()
    with calls.after(tokenizer.encode(text).ids):
        output = run()
    owners = CompletionReader(tokenizer).read(*transcript(tokenizer, text, output), calls).owners
    places = [np.flatnonzero(owners == action) for action in range(owners.max() + 1)]
    return [(int(each[0]), text[each[0] : each[-1] + 1]) for each in places]


@casi.search_tool
def search_all(query, **_):
    """Answers in an order of its own."""
    return [casi.Action(str(each), [f"on {each}"]) for each in sorted(query, reverse=True)]


@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("names", [("query", "goal"), ("goal", "query")])
def test_listed_queries_own_their_tokens_and_not_an_echo_in_another_argument(write, names):
    given = {"query": ["clay", "kiln", "glaze"], "goal": "how a kiln sets a glaze on clay"}
    text = write("search_all", {name: given[name] for name in names})
    listed = text.index("clay", text.index("query"))
    assert owned_text(text, lambda: search_all(**given)) == [
        (text.index(query, listed), query) for query in ("kiln", "glaze", "clay")
    ]


def test_every_json_escape_is_read_in_a_list_of_queries():
    text = r'{"query": ["cr\u00E8me", "km\/h"]}'
    owned = owned_text(text, lambda: search_all(query=["crème", "km/h"]))
    assert [each for _, each in owned] == [r"km\/h", r"cr\u00E8me"]


@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
def test_arguments_may_be_passed_in_another_order_and_with_ones_that_were_not_written(write):
    first, second = write("s", {"query": "kiln", "limit": 3}), write("s", {"query": "clay"})
    calls = [ToolCall("s", {"limit": 3, "query": "kiln"}, 1)]
    calls.append(ToolCall("s", {"query": "clay", "limit": 3}, 1))
    clay = len(first) + second.index("clay")
    assert locate(first + second, calls) == [
        (first.index("kiln"), first.index("3") + 1),
        (clay, clay + 4),
    ]


@pytest.mark.parametrize(("written", "parsed"), [("0451", 451), ("1.50", 1.5), ("1e3", 1000.0)])
def test_a_value_that_the_parser_made_a_number_keeps_its_tokens(written, parsed):
    text = FORMATS["qwen"]("search", {"query": written})
    assert owned_text(text, lambda: search(query=parsed)) == [(text.index(written), written)]
