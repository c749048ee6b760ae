import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import casi
from casi.tokens import CompletionReader
from casi.tokens.calls import locate
from casi.tools import Call
from harness.small_tokenizers import bytewise, transcript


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
    calls = [Call(name, {"query": query}, 1) for name, query in written]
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
    [(start, end)] = locate(text, [Call("next_page", arguments, 1)])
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
    assert locate(plain, [Call("search", {"query": "tents"}, 1)]) == [place]


def test_a_later_quotation_or_malformed_copy_does_not_take_the_calls_place():
    call = hermes("search", {"query": "tents"})
    text = call + 'I sent {"query": "tents"}' + call.replace("}}", "")
    assert locate(text, [Call("search", {"query": "tents"}, 1)]) == [
        (call.index("tents"), call.index("tents") + 5)
    ]


@casi.search_tool
def search(query):
    if isinstance(query, list):
        return [casi.Action(each, [f"{each}1"]) for each in query]
    return casi.Action(keys=[f"{query}1"])


def roll_out(*turns, last_output="out"):
    """Each turn is its text, and the queries that a loop then searches for."""
    tokenizer, calls, parts = bytewise(), casi.ToolCalls(), []
    for text, queries in turns:
        parts.append(text)
        with calls.after(transcript(tokenizer, *parts)[0]):
            for query in queries:
                search(query)
        parts.append("out")
    parts[-1] = last_output
    completion = CompletionReader(tokenizer).read(*transcript(tokenizer, *parts), calls=calls)
    owners = "".join(str(owner) if owner >= 0 else "." for owner in completion.owners)
    return completion, owners


def test_turns_come_from_where_the_output_falls_and_skip_those_with_no_search():
    completion, owners = roll_out(("oops", []), ("[a] [b]", "ab"), ("a? [c] [a]", "ca"))
    assert owners == "........0...1........2...3...."
    assert [(action.key, action.turn, action.keys) for action in completion.snapshot] == [
        ("search(query='a')", 0, ("a1",)),
        ("search(query='b')", 0, ("b1",)),
        ("search(query='c')", 1, ("c1",)),
        ("search(query='a')", 1, ("a1",)),
    ]


def test_a_call_of_several_queries_is_an_action_for_each():
    completion, owners = roll_out(('{"query": ["ab", "a"]} a', [["ab", "a"]]))
    assert (completion.actions, owners) == (["ab", "a"], "............00....1........")


def test_output_that_the_policy_never_saw_is_nothing_found():
    completion, _ = roll_out(("a", "a"), ("b", "b"), last_output="")
    assert [action.keys for action in completion.snapshot] == [("a1",), ()]
    assert completion.truncated_calls == 1


def test_half_an_emoji_in_a_query_keeps_its_tokens_and_can_be_sent():
    completion, owners = roll_out((r'{"query": ["\ud83d", "a"]}', [["\ud83d", "a"]]))
    assert (completion.actions, owners) == (["?", "a"], "............000000....1......")
