"""Finds where a policy wrote the tool calls that are known to have run.

Every call format, JSON, XML or Python, writes an argument's name, some punctuation or tags, and
then its value. So no format has to be parsed, or even known.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from casi.tokens.reasoning import reasoning_in
from casi.tools import Call

Range = tuple[int, int]

_CALL_BLOCK = re.compile(r"<((?:\w+:)?tool_call)>([^<]*(?:<(?!/?\1>)[^<]*)*)</\1>")
# From a name to its value, or from one value to the next: `": "`, `" type="x">`, `</key><value>`.
_GAP = re.compile(r"""(?:["'] [^<>]*>)?(?:<!\[CDATA\[|<[^<>]*>|\\[nt]|[^\w<]){0,100}""")
_TAG_LENGTH = 64
_OPENING_TAG = re.compile(r"[<\[](?!arg_key)[\w|]+[>\]]\s*\Z")  # GLM's holds an argument's name
_CLOSING_TAG = re.compile(r"\s*(?:[<\[][/|]|\Z)")  # a loop may stop generating before it
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')
_WORD_CHARACTER = re.compile(r"\w", re.ASCII)


def locate(text: str, calls: Sequence[Call]) -> list[Range | None]:
    """For each of a turn's calls, the characters from its first argument's value to its last's.

    Calls are placed from the last one back, since drafts come before the call that they draft.
    """
    blocks = [match.span(2) for match in _CALL_BLOCK.finditer(text) if _well_formed(match[2])]
    places: list[Range | None] = []
    limit = len(text)
    for call in reversed(calls):
        place = _first(_places(text, call, blocks, limit))
        places.append(place)
        limit = place[0] if place else limit
    return places[::-1]


def locate_queries(text: str, queries: Sequence[str], within: Range) -> list[Range | None]:
    """Where each of the queries of one call lies, in the order written."""
    places: list[Range | None] = []
    start, limit = within
    for query in reversed(queries):
        place = _last_value(text, query, start, limit)
        places.append(place)
        limit = place[0] if place else limit
    return places[::-1]


def _places(text: str, call: Call, blocks: list[Range], limit: int) -> Iterator[Range | None]:
    """Tries the arguments by name, and then a value alone, as in `<search>tents</search>`."""
    arguments = [(name, list(_leaves(value))) for name, value in call.arguments.items()]
    values = [leaf for _, leaves in arguments for leaf in leaves if isinstance(leaf, str)]
    for regions in _regions(text, call.name, blocks):
        regions = [(start, min(end, limit)) for start, end in reversed(regions) if start < limit]
        for start, end in regions:
            named = _named_arguments(text, arguments, start, end)
            # In `My query: tents. <search>tents</search>`, what looks named is a draft.
            later = (
                _occurrences(text, values[0], named[1] if named else start, end) if values else ()
            )
            yield next((place for place in later if _is_in_tags(text, *place)), named)
        for value in values or [call.name]:
            yield from (_last_value(text, value, *region) for region in regions)


def _regions(text: str, name: str, blocks: list[Range]) -> Iterator[list[Range]]:
    """Where a call may be, likeliest first: a block with its name, outside reasoning, anywhere."""
    yield [block for block in blocks if text.find(name, *block) >= 0]
    edges = [0, *itertools.chain.from_iterable(reasoning_in(text)[0]), len(text)]
    yield list(zip(edges[::2], edges[1::2], strict=True))
    yield [(0, len(text))]


def _well_formed(block: str) -> bool:
    try:
        return not block.lstrip().startswith("{") or bool(json.loads(block, strict=False))
    except (ValueError, RecursionError):
        return False


def _named_arguments(
    text: str, arguments: list[tuple[str, list[Any]]], start: int, end: int
) -> Range | None:
    for index, (name, leaves) in enumerate(arguments, 1):
        if place := _last_argument(text, name, leaves, start, end):
            others = (_next_argument(text, *each, place[1], end) for each in arguments[index:])
            return place[0], max(last for _, last in [place, *filter(None, others)])
    return None


def _last_argument(text: str, name: str, leaves: list[Any], start: int, end: int) -> Range | None:
    at = end
    while name and (at := text.rfind(name, start, at)) >= 0:
        if place := _values_at(text, leaves, at + len(name), end):
            return place
    return None


def _next_argument(text: str, name: str, leaves: list[Any], at: int, end: int) -> Range | None:
    while name and (at := text.find(name, at, end)) >= 0:
        at += len(name)
        if place := _values_at(text, leaves, at, end):
            return place
    return None


def _values_at(text: str, leaves: list[Any], at: int, end: int) -> Range | None:
    """The range of these values, if they follow `at` with only gaps before them."""
    places = []
    for leaf in leaves:
        gap = _GAP.match(text, at, end)
        place = _value_in_gap(text, leaf, at, gap.end() if gap else at, end)
        if place is None:
            break
        places.append(place)
        at = place[1]
    return (places[0][0], places[-1][1]) if places else None


def _value_in_gap(text: str, leaf: Any, start: int, gap_end: int, end: int) -> Range | None:
    """A value can begin with punctuation, so it may start anywhere in the gap."""
    for spelling in _spellings(leaf):
        at = text.rfind(spelling, start, min(gap_end + len(spelling), end))
        place = at, at + len(spelling)
        if at >= 0 and _GAP.fullmatch(text, start, at) and _stands_alone(text, *place):
            return place
    # JSON may escape any character, so a string can have spellings besides the usual ones.
    for at in range(gap_end - 1, start - 1, -1):
        quoted = _QUOTED.match(text, at, end)
        if quoted and _GAP.fullmatch(text, start, at) and _reads_as(quoted[0], leaf):
            return at + 1, quoted.end() - 1
    return None


def _last_value(text: str, leaf: str, start: int, end: int) -> Range | None:
    return next(_occurrences(text, leaf, start, end), None)


def _occurrences(text: str, leaf: str, start: int, end: int) -> Iterator[Range]:
    """For each spelling in turn, from the last one back."""
    for spelling in _spellings(leaf):
        at = end
        while (at := text.rfind(spelling, start, at)) >= 0:
            in_a_tag = text.endswith(("<", "</"), 0, at) and text.startswith(
                ">", at + len(spelling)
            )
            if not in_a_tag and _stands_alone(text, at, at + len(spelling)):
                yield at, at + len(spelling)


def _is_in_tags(text: str, start: int, end: int) -> bool:
    opened = _OPENING_TAG.search(text, max(start - _TAG_LENGTH, 0), start)
    return bool(opened and _CLOSING_TAG.match(text, end))


def _leaves(value: Any) -> Iterator[Any]:
    """The scalars of an argument in the order written, whatever space or brackets lie between."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    elif not isinstance(value, str) or value.strip():
        yield value


def _spellings(leaf: Any) -> Iterator[str]:
    text = str(leaf).strip()
    if not text:
        return
    yield text
    if leaf is None or isinstance(leaf, bool):
        yield json.dumps(leaf)
    elif isinstance(leaf, str):
        for escaped in json.dumps(text, ensure_ascii=False)[1:-1], json.dumps(text)[1:-1]:
            yield escaped
            yield json.dumps(escaped, ensure_ascii=False)[1:-1]  # arguments encoded as a string
        yield repr(text)[1:-1]


def _stands_alone(text: str, start: int, end: int) -> bool:
    """False for "red" in "reddit" or in "bred"."""
    word = _WORD_CHARACTER.match
    joined_before = start > 0 and word(text, start - 1) and word(text, start)
    return not (joined_before or (word(text, end - 1) and word(text, end)))


def _reads_as(quoted: str, leaf: Any) -> bool:
    try:
        return bool(json.loads(quoted, strict=False) == leaf)
    except ValueError:
        return False


def _first(places: Iterator[Range | None]) -> Range | None:
    return next(filter(None, places), None)
