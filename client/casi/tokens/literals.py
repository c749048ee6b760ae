"""Finders for strings in JSON, as models really write it.

That includes Python's quotes, quotes that were not escaped, and JSON inside a JSON string. A JSON
parser would refuse these, and cannot say where a string lies.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator

from casi.retrieval import well_formed
from casi.tokens.finders import Span

# A string ends at the first quote that comes before one of these, or failing that at its first.
# Bounding the quotes in between keeps the search linear.
_AFTER_STRING = r"""(?=\s*(?:[}\]<]|$|,\s*(?:["'\d\[\]{}]|\w+\s*:|null|true|false|$)))"""
_STRAY_QUOTES = 16


def _quoted_by(quote: str) -> str:
    run = rf"(?:[^{quote}\\\n]|\\.)*"
    strays = rf"(?:{quote}(?!\s*:){run}){{0,{_STRAY_QUOTES}}}?"  # one before a colon ends a name
    return rf"{quote}{run}(?:{strays}{quote}{_AFTER_STRING}|{quote}(?!\w))"


_STRING = "(?:{}|{})".format(_quoted_by('"'), _quoted_by("'"))
_STRINGS = rf"\[\s*{_STRING}(?:\s*,\s*{_STRING})*"
_ONE_STRING = re.compile(_STRING, re.MULTILINE)
_LIST = re.compile(rf"(?<!\w){_STRINGS}", re.MULTILINE)  # row["key"] is no list
_ENCODED_OBJECT = re.compile(r'(?<!\\)"\s*\{(?:\s|\\[nt])*\\"(?:[^"\\\n]|\\.)*"')
_NOT_JSON = re.compile(r"""\\x(?=[0-9a-f]{2})|\\.|\"""")
_AS_JSON = {r"\x": r"\u00", r"\'": "'", '"': r"\""}
_CHARACTER = re.compile(r"\\ud[89ab]..\\ud[c-f]..|\\u....|\\.|.", re.IGNORECASE)


def json_list(text: str) -> list[Span]:
    """Finds the strings of the last list of strings: earlier lists are taken for drafts."""
    lists = list(_LIST.finditer(text))
    return list(_strings(text, *lists[-1].span())) if lists else []


def json_field(name: str) -> Callable[[str], list[Span]]:
    """A finder for the string, or each of the strings, of every JSON field called `name`."""
    field = re.compile(rf"""(["']){re.escape(name)}\1\s*:\s*({_STRING}|{_STRINGS})""", re.MULTILINE)

    def find(text: str) -> list[Span]:
        spans: list[Span] = []
        end = 0
        for match in field.finditer(text):
            spans += _inside_strings(find, text, end, match.start())
            spans += _strings(text, *match.span(2))
            end = match.end()
        return [*spans, *_inside_strings(find, text, end, len(text))]

    return find


def _strings(text: str, start: int, end: int) -> Iterator[Span]:
    for match in _ONE_STRING.finditer(text, start, end):
        if action := well_formed(_decoded(match[0]).strip()):
            yield Span(match.start() + 1, match.end() - 1, action)


def _inside_strings(
    find: Callable[[str], list[Span]], text: str, start: int, end: int
) -> Iterator[Span]:
    """What `find` finds in objects that are encoded as strings, as OpenAI's `arguments` are."""
    for match in _ENCODED_OBJECT.finditer(text, start, end):
        places = [
            each.start() for each in _CHARACTER.finditer(text, match.start() + 1, match.end())
        ]
        for span in find(_decoded(match[0])):
            yield Span(places[span.start], places[span.end], span.text)


def _decoded(literal: str) -> str:
    """A string's value, or nothing if it has an unknown escape."""
    body = _NOT_JSON.sub(lambda match: _AS_JSON.get(match[0], match[0]), literal[1:-1])
    try:
        return str(json.loads(f'"{body}"', strict=False))
    except ValueError:
        return ""
