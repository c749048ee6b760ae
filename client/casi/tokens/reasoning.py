"""Tells the actions that a policy took from the drafts in its reasoning."""

from __future__ import annotations

import itertools
import re

from casi.tokens.finders import Finder, Span, checked_spans, merged

_NAME = "(?:seed:)?think(?:ing)?|reasoning"
# The marks' first character stands apart, which makes them quick to search for.
_OPENER = rf"(?:{_NAME})>|\|channel>thought|\|channel\|>analysis<\|message\|>"
_CLOSER = rf"/(?:{_NAME})>|channel\|>"
_HARMONY_CLOSER = r"\|end\|>|\|start\|>"  # these end any message, so alone they say nothing
_MARK = re.compile(rf"<(?:(?P<opener>{_OPENER})|(?P<closer>{_CLOSER})|{_HARMONY_CLOSER})")
_LEFT_OPEN = re.compile(rf"<(?:{_OPENER})\s*\Z")

_SYNTAX = re.compile(r"""<[^<>]*>|\[[/A-Z_]+\]|"[^"\n]*"|'[^'\n]*'|true|false|null""")
_WORD = re.compile(r"[^\W\d]")
_TOOL_OUTPUT = re.compile(
    r"\W*?(?:</[^<>]*>\s*)*<(?:information|result|observation|tool_response)>"
)


def opens_reasoning(context: str) -> bool:
    """Whether a prompt, or a tool's output, ends by opening the policy's reasoning."""
    return bool(_LEFT_OPEN.search(_with_tags(context)))


def reasoning_in(text: str, opened: bool = False) -> tuple[list[tuple[int, int]], bool]:
    """The ranges that are reasoning, and whether the last is left open.

    `opened` says that the text starts inside reasoning. A first mark that closes says so too.
    """
    ranges: list[tuple[int, int]] = []
    start = 0 if opened else None
    for mark in _MARK.finditer(_with_tags(text)):
        if mark["opener"]:
            start = mark.start() if start is None else start
        elif start is not None or (mark["closer"] and not ranges):
            ranges.append((start or 0, mark.end()))
            start = None
    return (ranges, False) if start is None else ([*ranges, (start, len(text))], True)


def without_reasoning(text: str) -> str:
    """Reasoning that is left open stays, since it ends with whatever the turn asked."""
    ranges, is_open = reasoning_in(text)
    return _blanked(text, ranges[:-1] if is_open else ranges) if ranges else text


def actions_in(
    text: str, find: Finder, reasoning: list[tuple[int, int]], answered: bool
) -> list[Span]:
    """The actions outside reasoning. If tool output `answered` the text, so are its last calls."""
    taken = checked_spans(find, _blanked(text, reasoning))
    if not (answered and reasoning):
        return taken
    last_calls = _last_calls(text, checked_spans(find, text))
    if taken and last_calls and _is_prose(text[last_calls[-1].end :]):
        return taken
    return merged(taken, last_calls)


def shown_to_run(text: str, find: Finder) -> list[Span]:
    """For text with no mask: the calls that one of the usual tags of tool output follows."""
    return [span for span in checked_spans(find, text) if _TOOL_OUTPUT.match(text, span.end)]


def _with_tags(text: str) -> str:
    """With the usual tags for Mistral's marks, which are as long."""
    if "[" not in text:
        return text
    return text.replace("[THINK]", "<think>").replace("[/THINK]", "</think>")


def _blanked(text: str, ranges: list[tuple[int, int]]) -> str:
    """`text` with line breaks over these ranges, so that everything else keeps its place."""
    parts: list[str] = []
    kept_from = 0
    for start, end in ranges:
        parts += text[kept_from:start], "\n" * (end - start)
        kept_from = end
    return "".join(parts) + text[kept_from:]


def _last_calls(text: str, spans: list[Span]) -> list[Span]:
    """The last span, and those written together with it: with only syntax between them."""
    count = 1
    for later, earlier in itertools.pairwise(reversed(spans)):
        between = text[earlier.end : later.start]
        if _is_prose(between) or _MARK.search(_with_tags(between)):
            break
        count += 1
    return spans[-count:]


def _is_prose(between: str) -> bool:
    return bool(_WORD.search(_SYNTAX.sub("", between.strip("\"'"))))
