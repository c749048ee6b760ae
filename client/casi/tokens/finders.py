"""Finds the actions in a completion's text.

A finder is any function from text to spans. Those here never raise: what is malformed, empty or
cut off is no action, and stays shared text. So do tags, quotes and numbers.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Span:
    """Characters `start` to `end`, as in a slice, hold an action. The retriever is given `text`."""

    start: int
    end: int
    text: str
    closed: bool = True
    """False if only the end of the text ends it. It then counts unless the text was cut off."""


Finder = Callable[[str], Iterable[Span | tuple[int, int]]]

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_LIST = re.compile(rf"\[\s*{_STRING}(?:\s*,\s*{_STRING})*")
_NUMBERED_LINE = re.compile(r"^[ \t]*\d+(?:[.):][ \t]|[\u3001\uff0e\uff09])(.*)", re.MULTILINE)


def tagged(tag: str, closing: str | None = None) -> Callable[[str], list[Span]]:
    """A finder for `<tag>...</tag>`, or with `closing`, for what lies between two markers."""
    markers = (f"<{tag}>", f"</{tag}>") if closing is None else (tag, closing)
    start, end = map(re.escape, markers)
    pattern = re.compile(f"{start}((?:(?!{start}).)*?){end}", re.DOTALL)
    return lambda text: [span for match in pattern.finditer(text) if (span := _trimmed(match))]


def numbered_lines(text: str) -> list[Span]:
    """Finds the lines that start as `1. `, `2) ` or `3: ` do, or with their CJK equivalents."""
    matches = _NUMBERED_LINE.finditer(text)
    return [span for match in matches if (span := _trimmed(match, match.end() < len(text)))]


def json_list(text: str) -> list[Span]:
    """Finds the strings of the last JSON list of strings: earlier ones are taken for drafts."""
    lists = list(_LIST.finditer(text))
    strings = re.compile(f"({_STRING})").finditer(text, *lists[-1].span()) if lists else ()
    return [span for match in strings if (span := _unquoted(match))]


def json_field(name: str) -> Callable[[str], list[Span]]:
    """A finder for the string of every JSON field called `name`, as in tool calls."""
    pattern = re.compile(rf'"{re.escape(name)}"\s*:\s*({_STRING})')
    return lambda text: [span for match in pattern.finditer(text) if (span := _unquoted(match))]


def _trimmed(match: re.Match[str], closed: bool = True) -> Span | None:
    text = match[1].strip()
    start = match.end(1) - len(match[1].lstrip())
    return Span(start, start + len(text), text, closed) if text else None


def _unquoted(match: re.Match[str]) -> Span | None:
    try:
        text = json.loads(match[1], strict=False).strip()
    except ValueError:
        return None
    # An escape can name half of a surrogate pair, which UTF-8 cannot carry.
    text = text.encode(errors="replace").decode()
    return Span(match.start(1) + 1, match.end(1) - 1, text) if text else None
