"""Finds where a policy wrote the tool calls that are known to have run.

Every call format, JSON, XML or Python, writes an argument's name, some punctuation or tags, and
then its value. So no format has to be parsed, or even known.
"""

from __future__ import annotations

import functools
import itertools
import json
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from casi.tokens.decoding import Range
from casi.tokens.reasoning import reasoning_in
from casi.tools import ToolCall

_Values = list[tuple[Any, Range]]

_CALL_BLOCK = re.compile(r"<((?:\w+:)?tool_call)>([^<]*(?:<(?!/?\1>)[^<]*)*)</\1>")
# From a name to its value, or from one value to the next: `": "`, `" type="x">`, `</key><value>`.
_GAP = re.compile(r"""(?:["'] [^<>]*>)?(?:<!\[CDATA\[|<[^<>]*>|\\[nt]|[^\w<]){0,100}""")
_TAG_LENGTH = 64
_TRIES = 64
_CALL_END = re.compile(
    r"""\}(?!\s*,\s*["'])|\)(?:\]|[,\s]*\w+\()|</(?:function|invoke|(?:\w+:)?tool_call)>"""
)
_NEEDS_ESCAPE = re.compile(r"""[^ -~]|["'\\]""")
_NUMBER = re.compile(r"\d+(?:\.\d*)?(?:[eE][-+]?\d+)?", re.ASCII)
_OPENING_TAG = re.compile(r"[<\[](?!arg_key)[\w|]+[>\]]\s*\Z")  # GLM's holds an argument's name
_CLOSING_TAG = re.compile(r"\s*(?:[<\[][/|]|\Z)")  # a loop may stop generating before it
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')
_WORD_CHARACTER = re.compile(r"\w", re.ASCII)


class Place(NamedTuple):
    """Where a call was written."""

    values: list[tuple[Any, Range]]
    """Its arguments' values, each with its characters, in the order written."""

    @property
    def whole(self) -> Range:
        """From its first value to its last."""
        return self.values[0][1][0], self.values[-1][1][1]


def locate(text: str, calls: Sequence[ToolCall]) -> list[Place | None]:
    """Where each of a turn's calls lies.

    Calls are placed from the last one back, since drafts come before the call that they draft.
    """
    if len(calls) == 1 and (place := _only_mention(text, calls[0])):
        return [place]
    turn = _TurnText(text, len(calls))
    places: list[Place | None] = []
    limit, misses = len(text), 0
    for call in reversed(calls):
        # A miss searches the whole turn, so too many would take quadratic time.
        place = next(filter(None, _places(turn, call, limit)), None) if misses < _TRIES else None
        places.append(place)
        limit, misses = (place.whole[0], misses) if place else (limit, misses + 1)
    return places[::-1]


def locate_queries(text: str, queries: Sequence[str], call: Place | None) -> list[Range | None]:
    """Where each of the queries of one call lies: as a value of its own, or else inside one."""
    values = defaultdict(list)
    for value, place in reversed(call.values if call else []):
        values[str(value).strip()].append(place)
    start, end = call.whole if call and len(call.values) > 1 else (0, len(text))
    places: list[Range | None] = []
    for query in queries:
        own = values[query.strip()]
        places.append(own.pop() if own else next(_occurrences(text, query, start, end), None))
    return places


def _only_mention(text: str, call: ToolCall) -> Place | None:
    """The usual call has one argument, whose value is written once and cannot be escaped."""
    match list(call.arguments.values()):
        case [str(value)] if "\\" not in text and text.count(spelling := value.strip()) == 1:
            start = text.find(spelling)
            place = start, start + len(spelling)
            return Place([(value, place)]) if spelling and _is_whole(text, *place) else None
    return None


class _TurnText:
    """A turn's text, with what each of its calls needs to know about it worked out once."""

    def __init__(self, text: str, calls: int) -> None:
        self.text = text
        blocks = list(_CALL_BLOCK.finditer(text))
        self._blocks = [
            b.span(2) for b in blocks if len(blocks) == calls == 1 or _well_formed(b[2])
        ]
        self._mentions: dict[str, bool] = {}

    def mentions(self, name: str) -> bool:
        if name not in self._mentions:
            self._mentions[name] = bool(name) and name in self.text
        return self._mentions[name]

    def regions(self, name: str, limit: int) -> Iterator[Iterable[Range]]:
        """Where a call may be, likeliest first: its tool's block, outside reasoning, anywhere."""
        blocks = _back_from(self._blocks, limit)
        yield (block for block in blocks if self.text.find(name, *block) >= 0)
        yield _back_from(self._outside_reasoning, limit)
        yield [(0, limit)]

    @functools.cached_property
    def _outside_reasoning(self) -> list[Range]:
        edges = [0, *itertools.chain.from_iterable(reasoning_in(self.text)[0]), len(self.text)]
        return list(zip(edges[::2], edges[1::2], strict=True))


def _back_from(regions: list[Range], limit: int) -> Iterator[Range]:
    for index in reversed(range(bisect_left(regions, (limit, 0)))):
        yield regions[index][0], min(regions[index][1], limit)


def _places(turn: _TurnText, call: ToolCall, limit: int) -> Iterator[Place | None]:
    """Tries the arguments by name, and then a value alone, as in `<search>tents</search>`."""
    text = turn.text
    arguments = [(name, list(_leaves(value))) for name, value in call.arguments.items()]
    values = [leaf for _, leaves in arguments for leaf in leaves if isinstance(leaf, str)]
    arguments = [(name, leaves) for name, leaves in arguments if turn.mentions(name)]
    for regions in turn.regions(call.name, limit):
        tried = []
        for start, end in itertools.islice(regions, _TRIES):
            tried.append((start, end))
            named = _named_arguments(text, arguments, start, end)
            # In `My query: tents. <search>tents</search>`, what looks named is a draft.
            for value in values[:1]:
                later = _occurrences(text, value, named.whole[1] if named else start, end)
                for place in itertools.islice(later, _TRIES):
                    yield Place([(value, place)]) if _is_in_tags(text, *place) else None
            yield named
        for value, region in itertools.product(values or [call.name], tried):
            yield from (Place([(value, place)]) for place in _occurrences(text, value, *region))


def _well_formed(block: str) -> bool:
    try:
        return not block.lstrip().startswith("{") or bool(json.loads(block, strict=False))
    except (ValueError, RecursionError):
        return False


def _named_arguments(
    text: str, arguments: list[tuple[str, list[Any]]], start: int, end: int
) -> Place | None:
    """The last mention of the first argument, and the others on either side of it."""
    for index, (name, leaves) in enumerate(arguments, 1):
        if values := _last_argument(text, name, leaves, start, end):
            first, last = Place(values).whole
            for other in arguments[index:]:
                after = _next_argument(text, *other, last, end)
                values += after or _argument_before(text, *other, start, first)
            return Place(sorted(values, key=lambda value: value[1]))
    return None


def _last_argument(text: str, name: str, leaves: list[Any], start: int, end: int) -> _Values:
    at = end
    while (at := text.rfind(name, start, at)) >= 0:
        if values := _values_at(text, leaves, at + len(name), end):
            return values
    return []


def _next_argument(text: str, name: str, leaves: list[Any], at: int, end: int) -> _Values:
    while (at := text.find(name, at, end)) >= 0:
        at += len(name)
        if values := _values_at(text, leaves, at, end):
            return values
    return []


def _argument_before(text: str, name: str, leaves: list[Any], start: int, end: int) -> _Values:
    """Only in the same call, whose brackets or tags have not closed since."""
    values = _last_argument(text, name, leaves, start, end)
    return values if values and not _CALL_END.search(text, values[-1][1][1], end) else []


def _values_at(text: str, leaves: list[Any], at: int, end: int) -> _Values:
    """These values, as far as they follow `at` with only gaps before them."""
    values = []
    for leaf in leaves:
        gap = _GAP.match(text, at, end)
        place = _value_in_gap(text, leaf, at, gap.end() if gap else at, end)
        if place is None:
            break
        values.append((leaf, place))
        at = place[1]
    return values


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
    # A parser may have made a number of `0451` or `1.50`.
    number = _NUMBER.match(text, gap_end, end) if isinstance(leaf, int | float) else None
    return number.span() if number and float(number[0]) == abs(leaf) else None


def _occurrences(text: str, leaf: str, start: int, end: int) -> Iterator[Range]:
    """For each spelling in turn, from the last one back."""
    for spelling in _spellings(leaf):
        at = end
        while (at := text.rfind(spelling, start, at)) >= 0:
            if _is_whole(text, at, at + len(spelling)):
                yield at, at + len(spelling)


def _is_whole(text: str, start: int, end: int) -> bool:
    """Neither part of a word nor the name of a tag."""
    is_tag = text.startswith(">", end) and text.endswith(("<", "</"), 0, start)
    return not is_tag and _stands_alone(text, start, end)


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
    elif isinstance(leaf, str) and _NEEDS_ESCAPE.search(text):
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
