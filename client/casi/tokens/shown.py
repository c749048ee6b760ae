"""Keeps only what the policy was shown of what a search found.

A loop may cut a tool's output, a template may drop it, and a time-out may replace it. None of them
has to say so, because the masked tokens hold exactly what the policy read.
"""

from __future__ import annotations

import dataclasses
import functools
import html
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from casi.groups import Action
from casi.retrieval import COLUMNS, frozen, texts_of
from casi.tokens.decoding import Range
from casi.tokens.outputs import outputs_in, unescaped
from casi.tools import ToolCall

# From Thai to Chinese, scripts may have no spaces, so each character stands for a word.
_WORD = re.compile(r"[^\W\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]+|\w")
_TITLE_END = re.compile(r"\n|[.:|] ")
_PHRASE = 3  # words in a row that mark part of a passage as shown
_SURE = 8  # words in a row that no other passage is likely to share


def as_shown(calls: list[ToolCall], shown: str) -> list[ToolCall]:
    """A turn's calls, less the passages and parts of passages that `shown` lacks."""
    texts = [text for call in calls for action in call.found for text in texts_of(action)]
    if all(texts) and all(map(shown.__contains__, texts)):
        return calls
    searchable = _ShownText(shown, list(filter(None, texts)))
    return [_as_shown(call, searchable) for call in calls]


def shows_a_stray(calls: list[ToolCall], shown: str) -> bool:
    """Whether `shown` has a passage that only a search on another thread can have found."""
    strays = [stray for call in calls for stray in call.strays]
    if not strays:
        return False
    own, others = (
        {text or str(key) for call in each for a in call.found for key, text in _candidates(a)}
        for each in (calls, strays)
    )
    return any(map(_ShownText(shown, [*own, *others]).part_of, others - own))


def retrieved_as_shown(actions: Sequence[Action], shown: str) -> list[Action]:
    """The same for results that were retrieved apart from the loop, which may not show them at all.

    They are left as they are unless some of them can be recognised.
    """
    texts = [text for a in actions for text in texts_of(a) if isinstance(text, str) and text]
    if not shown or not any(map(_ShownText(shown, texts).part_of, texts)):
        return list(actions)
    [call] = as_shown([ToolCall("", {}, 0, list(map(frozen, actions)), wording=[shown])], shown)
    return list(call.found)


def _as_shown(call: ToolCall, shown: _ShownText) -> ToolCall:
    # A tool that words its own output may name no key, show only titles, or rewrite every passage.
    arrived = any(call.wording) and all(map(shown.has, call.wording))
    parts = [[text and shown.part_of(text, arrived) for text in texts_of(a)] for a in call.found]
    rewritten = arrived and not any(map(any, parts))
    found = []
    for action, seen in zip(call.found, parts, strict=True):
        kept: dict[int, str | None] = {}
        for index, (key, text) in enumerate(_candidates(action)):
            if text and (seen[index] or rewritten):
                kept[index] = seen[index] or "\n".join(call.wording)
            elif not text and (arrived or shown.has_words(str(key))):
                kept[index] = text
        # A summary may quote part of a passage, and give the answer in its own words.
        partial = [n for n in kept if seen[n] and seen[n] != texts_of(action)[n]]
        if partial and arrived and (own_words := _less(call.wording, itertools.chain(*parts))):
            kept[partial[0]] = f"{kept[partial[0]]} … {own_words}"
        found.append(_only(action, kept))
    is_cut = not arrived and any(
        list(texts_of(before)) != list(texts_of(after))
        for before, after in zip(call.found, found, strict=True)
    )
    return dataclasses.replace(call, found=found, truncated=is_cut)


def _less(wording: Sequence[str], parts: Iterable[str | None]) -> str:
    """What a tool wrote besides these parts of its passages."""
    text = unescaped("\n".join(wording))
    for part in filter(None, parts):
        for piece in part.replace(" … ", "\n").splitlines():
            text = text.replace(piece, "", 1)
    return text.strip() if _words(text) else ""


class _ShownText:
    """The text that followed a turn, in which passages are known by their words alone."""

    def __init__(self, shown: str, passages: Sequence[str]) -> None:
        self._shown, self._passages = shown, passages
        self._plain = html.unescape("\n".join(map(unescaped, outputs_in(shown))))
        self._whole = {text for text in passages if all(map(self.has, text.splitlines()))}

    def has(self, text: str) -> bool:
        """Whether all of its words are there in a row, however they are escaped or punctuated."""
        return text in self._shown or text in self._plain or self.has_words(unescaped(text))

    def has_words(self, text: str) -> bool:
        return _spaced(text) in self._all_words

    def part_of(self, passage: str, or_title: bool = False) -> str | None:
        """The passage, the parts of it that are there, or None if it cannot be recognised."""
        if passage in self._whole:
            return passage
        title = _TITLE_END.split(_normal(passage), maxsplit=1)[0]
        has_title = or_title and _words(title) and _spaced(title) in self._rest
        return self._parts.get(passage, title if has_title else None)

    @functools.cached_property
    def _parts(self) -> dict[str, str]:
        """A phrase that was shown once belongs to one passage: that with the most phrases there."""
        rest = self._rest.split()
        unclaimed, singles = Counter(_phrases(rest)), set(rest)
        words = {each: _words(_normal(each)) for each in self._passages if each not in self._whole}
        matches = {each: (Counter(_phrases(words[each])) & unclaimed).total() for each in words}
        parts = {}
        for passage in sorted(words, key=lambda each: -matches[each]):
            own, text = words[passage], _normal(passage)
            runs = _runs(own, unclaimed, singles)
            sure = [(a, b) for a, b in runs if _is_sure(a, b, len(own))]
            if sure:
                unclaimed.subtract(each for a, b in sure for each in _phrases(own[a:b]))
                spans = [word.span() for word in _WORD.finditer(text)]
                part = " … ".join(text[spans[a][0] : spans[b - 1][1]] for a, b in runs)
                parts[passage] = passage if runs == [(0, len(own))] else part
        return parts

    @functools.cached_property
    def _all_words(self) -> str:
        return _spaced(self._plain)

    @functools.cached_property
    def _rest(self) -> str:
        """The words that no whole passage accounts for."""
        rest = self._all_words
        for passage in sorted(self._whole, key=lambda text: (-len(text), text)):
            for line in sorted(passage.splitlines(), key=len, reverse=True):
                rest = rest.replace(_spaced(line), " ", 1)
        return rest


def _runs(words: list[str], phrases: Counter[tuple[str, ...]], singles: set[str]) -> list[Range]:
    """The ranges of words that are there as phrases, or lie between them, as a title may."""
    seen = [False] * len(words)
    for start, phrase in enumerate(_phrases(words)):
        if phrases[phrase] > 0:
            seen[start : start + _PHRASE] = [True] * _PHRASE
    for start, end in _ranges(seen, False):
        if singles.issuperset(words[start:end]) and end - start < _SURE:
            seen[start:end] = [True] * (end - start)
    return _ranges(seen, True)


def _is_sure(start: int, end: int, words: int) -> bool:
    """Whether a run marks its passage as shown. The start of a passage needs fewer words."""
    return end - start >= min(_SURE if start else _PHRASE + 1, words / 2)


def _spaced(text: str) -> str:
    return " ".join(["", *_words(_normal(text)), ""])


def _normal(text: str) -> str:
    """Many tokenizers compose accents, or replace characters by their plain forms."""
    return unicodedata.normalize("NFKC", text)


def _words(text: str) -> list[str]:
    return list(map(str.lower, _WORD.findall(text)))


def _phrases(words: list[str]) -> list[tuple[str, ...]]:
    return list(zip(*(words[start:] for start in range(_PHRASE)), strict=False))


def _ranges(flags: list[bool], wanted: bool) -> list[Range]:
    ranges, start = [], 0
    for flag, run in itertools.groupby(flags):
        end = start + len(list(run))
        ranges += [(start, end)] if flag == wanted else []
        start = end
    return ranges


def _candidates(action: Action) -> Iterator[tuple[Any, Any]]:
    return zip(action.keys, texts_of(action), strict=True)


def _only(action: Action, texts: dict[int, str | None]) -> Action:
    """The candidates at these places, with these texts."""
    columns = {name: getattr(action, name) for name in COLUMNS}
    kept: dict[str, Any] = {
        name: column[list(texts)] if hasattr(column, "dtype") else tuple(column[n] for n in texts)
        for name, column in columns.items()
        if column is not None
    }
    if action.texts is not None:
        kept["texts"] = tuple(texts.values())
    return dataclasses.replace(action, **kept)
