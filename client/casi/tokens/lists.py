"""Finders for lists with an action on each line."""

from __future__ import annotations

import re
from collections.abc import Iterator

from casi.tokens.finders import Span, trimmed

_LINE_START = r"^(?:[ \t]*<[^<>\n]+>)*[ \t]*"  # a list may begin right after a tag
_NUMBER = r"\d+(?:[.):][ \t]|[\u3001\uff0e\uff09])"
_BULLET = r"[-*+\u2013\u2014][ \t]|[\u2022\u2023\u25aa\u25cf\u25e6\u00b7\u30fb]"
_LABEL = r"(?:(?:search )?query |rewrite |q|\()?\d+"
_BOLD_NUMBER = rf"\*\*{_LABEL}(?:[.):]\*\*|\*\*[.):])"

_LINE = re.compile(rf"{_LINE_START}(.*)", re.MULTILINE)
_NUMBERED_LINE = re.compile(rf"{_LINE_START}{_NUMBER}(.*)", re.MULTILINE)
_MARKED_LINE = re.compile(
    rf"{_LINE_START}(?:{_BULLET}|{_NUMBER}|{_LABEL}[.):][ \t]|{_BOLD_NUMBER}"
    rf"|\*\*{_LABEL}[.):][ \t](?P<bold>))(?P<item>.*)",
    re.MULTILINE | re.IGNORECASE,
)
_CLOSING_TAG = re.compile(r"</([^<>\s]+)>|<\|[^<>\s]+\|>")
_HEADING = re.compile(r"\*\*[^*]+(?::\*\*|\*\*:)\s*")
_REMARK = r"(?:,?|\s+[-\u2013\u2014]\s.*|\s+\([^()]*\))"
_WRAPPED = re.compile(
    r'(?:\*\*((?:[^*]|\*(?!\*))+)\*\*|\*([^*]+)\*|"([^"]+)"|\u201c([^\u201c\u201d]+)\u201d'
    rf"|`([^`]+)`|'((?:[^']|\b'\b)+)'){_REMARK}"
)
_PROSE = re.compile(r"^(?:#|```)|[:.!\uff1a\u3002][*\"]*$|^\W+$")


def numbered_lines(text: str) -> list[Span]:
    """Finds the lines that start as `1. `, `2) ` or `3: ` do, or with their CJK equivalents."""
    return list(_lines(text, _NUMBERED_LINE))


def list_items(text: str) -> list[Span]:
    """Finds the items of a numbered or bulleted list, without their bold marks or quotes.

    With no numbers or bullets, the lines in bold or quotes are the list. With none of those, it is
    the lines that do not end as a sentence does, if there are several.
    """
    items = list(_lines(text, _MARKED_LINE))
    if not items:
        lines = [line for line in _lines(text, _LINE) if not _PROSE.search(line.text)]
        items = [line for line in lines if _WRAPPED.fullmatch(line.text)]
        items = items or (lines if len(lines) > 1 else [])
    return [span for item in items if (span := _unwrapped(text, item))]


def _lines(text: str, pattern: re.Pattern[str]) -> Iterator[Span]:
    """The pattern's last group on each line, up to any tag that ends the list."""
    for match in pattern.finditer(text):
        start, end = match.span(pattern.groups)
        for tag in _CLOSING_TAG.finditer(text, start, end):
            if not tag[1] or text.find(f"<{tag[1]}", start, tag.start()) < 0:
                end = tag.start()
                break
        closed = end < len(text)
        if match.groupdict().get("bold") is not None:  # the mark opened before the number
            end = start + len(text[start:end].partition("**")[0])
        if span := trimmed(text, start, end, closed):
            yield span


def _unwrapped(text: str, item: Span) -> Span | None:
    """`**Angle:** "query" (a remark)` holds the action `query`, and a heading holds none."""
    heading = _HEADING.match(item.text)
    start, end = item.start + (heading.end() if heading else 0), item.end
    while wrapped := _WRAPPED.fullmatch(text, start, end):
        start, end = wrapped.span(wrapped.lastindex or 0)
    span = trimmed(text, start, end, item.closed)
    return None if span is None or span.text.endswith(":") else span
