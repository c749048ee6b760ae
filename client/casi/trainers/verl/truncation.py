"""Credits only the part of a tool's output that the policy was shown."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Iterator

from casi.groups import Action
from casi.tools import Call

_COLUMNS = ("keys", "rank_scores", "values", "texts", "payloads")


def as_shown(call: Call, whole: str, shown: str) -> Call:
    """The call with only what `shown` has: the start of `whole`, its end, or both."""
    if shown == whole:
        return call
    head, tail = _common_length(whole, shown), _common_length(whole[::-1], shown[::-1])
    cut = head, max(head, len(whole) - tail)
    found = [_outside(cut, action, whole) for action in call.found]
    return dataclasses.replace(call, found=found, truncated=True)


def _common_length(one: str, other: str) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, one, other)))


def _outside(cut: tuple[int, int], action: Action, whole: str) -> Action:
    texts = list(_shown_texts(cut, action, whole))
    kept = [index for index, text in enumerate(texts) if text is not None]
    if action.texts is not None:
        action = dataclasses.replace(action, texts=texts)
    columns = ((name, getattr(action, name)) for name in _COLUMNS)
    given = {name: [column[n] for n in kept] for name, column in columns if column is not None}
    return dataclasses.replace(action, **given)  # type: ignore[arg-type]


def _shown_texts(cut: tuple[int, int], action: Action, whole: str) -> Iterator[str | None]:
    """What is left of each candidate's text, or None if it is gone.

    A candidate is looked for by its text, or else its key. One that cannot be found is kept.
    """
    texts = [None] * len(action.keys) if action.texts is None else action.texts
    for key, text in zip(action.keys, texts, strict=True):
        text = text or ""
        spellings = [text, json.dumps(text, ensure_ascii=False)[1:-1], json.dumps(text)[1:-1]]
        spelling = next((each for each in [*spellings, str(key)] if each and each in whole), "")
        start = whole.find(spelling)
        end = start + len(spelling)
        parts = whole[start : min(end, cut[0])], whole[max(start, cut[1]) : end]
        if not spelling or spelling in parts:
            yield text
        else:
            yield "\n".join(filter(None, parts)) or None
