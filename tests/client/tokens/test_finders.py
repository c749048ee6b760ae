import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from casi.tokens import json_field, json_list, list_items, numbered_lines, tagged

SEARCH, QUERY = tagged("search"), json_field("query")


@pytest.mark.parametrize(
    ("find", "text", "actions"),
    [
        (SEARCH, "Hm. <search> a b </search>, <search>跑👟</search>", ["a b", "跑👟"]),
        (SEARCH, "<search>a</search><search>a</search>", ["a", "a"]),
        (SEARCH, "<search>two\nlines</search>", ["two\nlines"]),
        (SEARCH, "<search>a</search><search>cut o", ["a"]),
        (SEARCH, "I will use <search> tags. <search>a</search></search>", ["a"]),
        (SEARCH, "<search> </search><search></search>", []),
        (tagged("[Q]", "[/Q]"), "[Q]a[/Q] Q b /Q", ["a"]),
        (tagged("|", "|"), "|a| and |b|", ["a", "b"]),
        (json_list, 'Here are [two] "rewrites" [1]:\n```json\n["a", "b"]\n```', ["a", "b"]),
        (json_list, 'Perhaps ["draft"]. No: {"queries": [\n "a",\n "a"\n]} [2]', ["a", "a"]),
        (json_list, r'["a \"b\" ]", "\u8dd1\ud83d\udc5f"]', ['a "b" ]', "跑👟"]),
        (json_list, '["a", "b", "cut o', ["a", "b"]),
        (json_list, r'["a", "", "bad \x", "b",]', ["a", "b"]),
        (json_list, r'["half \ud83d"]', ["half ?"]),
        (json_list, "[] [1, 2] row['a']", []),
        (
            json_list,
            repr(["men's tent", "tarp", 'a "b"\xa0c']),
            ["men's tent", "tarp", 'a "b"\xa0c'],
        ),
        (json_list, "['men's tent', 'tarp']", ["men's tent", "tarp"]),
        (json_list, '["the "best" tent", "tarp"]', ['the "best" tent', "tarp"]),
        (QUERY, '{"query": "("light tent" OR tarp)"}', ['("light tent" OR tarp)']),
        (QUERY, '{"query": "best "tent", cheap", "page": 2}', ['best "tent", cheap']),
        (QUERY, '{"query": "("light te', []),
        (QUERY, 'First "query": "a". Then {"query": "b"}', ["a", "b"]),
        (QUERY, '{"query": ["tent", "tarp"]} {"query": ["stove"]}', ["tent", "tarp", "stove"]),
        (QUERY, "{'query': 'tent', 'other': ['tarp']}", ["tent"]),
        (
            QUERY,
            json.dumps({"arguments": json.dumps({"query": ["跑👟", 'a "b"']})}),
            ["跑👟", 'a "b"'],
        ),
        (
            QUERY,
            json.dumps({"arguments": json.dumps({"query": "a"}, indent=1), "query": "b"}),
            ["a", "b"],
        ),
        (numbered_lines, "<answer>1. tent\n2. tarp</answer> Done.", ["tent", "tarp"]),
        (numbered_lines, "1. a <b>big</b> tent<|im_end|>", ["a <b>big</b> tent"]),
        (
            list_items,
            'Rewrites:\n- tent\n\u2022 "tarp"\n**3.** **stove**\n',
            ["tent", "tarp", "stove"],
        ),
        (list_items, "Four on **x**:\n\n* a  \n+ \u201cb\u201d  \n\nGood luck", ["a", "b"]),
        (
            list_items,
            '**1. a**\nQuery 2: `b`\n3. **"c d"** - broad\n(4) e</answer>',
            ["a", "b", "c d", "e"],
        ),
        (
            list_items,
            '1. **Price:** "cheap tent" (short)\n2. **Weight:**\n  - light',
            ["cheap tent", "light"],
        ),
        (
            list_items,
            '- "light tent" OR "tarp"\n- men\'s (UK)',
            ['"light tent" OR "tarp"', "men's (UK)"],
        ),
        (list_items, '**Queries:**\n"a"\n**b**\nOr so I think\n---', ["a", "b"]),
        (
            list_items,
            "Sure!\nHere they are:\n\nlight tent  \nWhich tarp?",
            ["light tent", "Which tarp?"],
        ),
        (list_items, "I cannot help with that", []),
        (json_field("q"), '{"name": "s", "arguments": {"q": "a"}} {"q":"b"} {"q": "c', ["a", "b"]),
        (numbered_lines, "In 2 ways:\r\n1. a\r\n 2) b c \n\n10: a\nDone.", ["a", "b c", "a"]),
        (numbered_lines, "1、跑步鞋\n2\uff0e越野\n", ["跑步鞋", "越野"]),
        (numbered_lines, "3.5 stars\n1. \n2.\nx", []),
    ],
)
def test_finds(find, text, actions):
    assert [span.text for span in find(text)] == actions


def test_spans_leave_out_the_formatting():
    text = '1.  a \n<search> b </search> ["c\\n"]'
    spans = [*numbered_lines(text), *SEARCH(text), *json_list(text)]
    assert [text[span.start : span.end] for span in spans] == ["a", "b", "c\\n"]


def test_a_last_line_with_no_line_break_is_not_closed():
    assert [span.closed for span in numbered_lines("1. a\n2. b ")] == [True, False]


@given(st.lists(st.text(min_size=1).map(str.strip).filter(bool)), st.booleans(), st.data())
def test_a_json_list_cut_anywhere_gives_its_whole_strings(actions, escape, data):
    text = json.dumps(actions, ensure_ascii=escape)
    cut = data.draw(st.integers(0, len(text)))
    ends = [len(json.dumps(actions[: n + 1], ensure_ascii=escape)) - 1 for n in range(len(actions))]
    assert [span.text for span in json_list(text[:cut])] == actions[: sum(e <= cut for e in ends)]


def test_a_span_in_encoded_arguments_covers_its_escapes():
    text = json.dumps(
        {"note": "👟", "arguments": json.dumps({"👟": 1, "query": "é"}, ensure_ascii=False)}
    )
    assert [text[span.start : span.end] for span in QUERY(text)] == ["\\u00e9"]


@given(st.lists(st.text(min_size=1).map(str.strip).filter(bool), min_size=1), st.booleans())
def test_valid_json_is_read_exactly_even_inside_a_string(actions, escape):
    arguments = json.dumps({"page": "2", "query": actions, "k": "3"}, ensure_ascii=escape)
    for text in arguments, json.dumps({"arguments": arguments}, ensure_ascii=escape):
        assert [span.text for span in QUERY(text)] == actions


PIECES = ["<search>", "</search>", "[", "]", '"', '"q":', ",", "\\", "\n", " ", "1. ", "a", "👟"]
PIECES += ["'", "{", '\\"q\\":', '\\"', "**", "- ", ":"]


@pytest.mark.parametrize("find", [SEARCH, json_list, json_field("q"), numbered_lines, list_items])
@given(text=st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_any_text_gives_spans_in_order(find, text):
    end = 0
    for span in find(text):
        assert end <= span.start < span.end <= len(text)
        assert span.text == span.text.strip() != ""
        end = span.end
