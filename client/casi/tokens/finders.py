"""Finds the actions in a completion's text.

A finder is any function from text to spans. Ours never raise: what is malformed, empty or cut off
is no action, and stays shared text. So do tags, quotes and numbers.
"""

from __future__ import annotations

import itertools
import numbers
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from casi.errors import InvalidInputError


@dataclass(frozen=True, slots=True)
class Span:
    """Characters `start` to `end`, as in a slice, hold an action. The retriever is given `text`."""

    start: int
    end: int
    text: str
    closed: bool = True
    """False if only the end of the text ends it. It then counts unless the text was cut off."""

    def overlaps(self, start: int, end: int) -> bool:
        return self.start < end and start < self.end


Finder = Callable[[str], Iterable[Span | tuple[int, int]]]


def tagged(tag: str, closing: str | None = None) -> Callable[[str], list[Span]]:
    """A finder for `<tag>...</tag>`, or with `closing`, for what lies between two markers."""
    markers = (f"<{tag}>", f"</{tag}>") if closing is None else (tag, closing)
    start, end = map(re.escape, markers)
    pattern = re.compile(f"{start}((?:(?!{start}).)*?){end}", re.DOTALL)
    return lambda text: [
        span for match in pattern.finditer(text) if (span := trimmed(text, *match.span(1)))
    ]


def trimmed(text: str, start: int, end: int, closed: bool = True) -> Span | None:
    """The span of `text[start:end]` without the space around it, or None if that is all it has."""
    action = text[start:end].strip()
    start = text.index(action, start)
    return Span(start, start + len(action), action, closed) if action else None


def checked_spans(find: Finder, text: str) -> list[Span]:
    """What a finder, perhaps the user's, finds in `text`, in order."""
    spans = sorted((_checked_span(each, text) for each in find(text)), key=lambda span: span.start)
    for earlier, later in itertools.pairwise(spans):
        if later.start < earlier.end:
            raise InvalidInputError(
                f"spans {earlier.start}:{earlier.end} and {later.start}:{later.end} overlap; "
                "a character belongs to one action at most"
            )
    return spans


def merged(spans: list[Span], others: list[Span]) -> list[Span]:
    """`spans`, and those of `others` that lie clear of them, in order."""
    kept: list[Span] = []
    own = set(spans)
    for span in sorted([*own, *others], key=lambda span: (span.start, span not in own)):
        if not kept or kept[-1].end <= span.start:
            kept.append(span)
        elif span in own:
            kept[-1] = span
    return kept


def _checked_span(found: Span | tuple[int, int], text: str) -> Span:
    match found:
        case Span(int() | numbers.Integral(), int() | numbers.Integral(), str()):
            span = found
        case (numbers.Integral(), numbers.Integral()):
            span = Span(found[0], found[1], text[found[0] : found[1]])
        case _:
            raise InvalidInputError(f"a finder returns Spans or (start, end), not {found!r:.80}")
    if not 0 <= span.start < span.end <= len(text):
        raise InvalidInputError(
            f"span {span.start}:{span.end} is empty or out of range, in {len(text)} characters"
        )
    return span
