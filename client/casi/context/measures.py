"""How good a question's rounds were. A measure that is undefined is NaN."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Sequence

from casi.context.rounds import Round

# Scripts that put no spaces between words are matched character by character.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")
_ARTICLES = {"a", "an", "the"}


def portfolio_recall(rounds: Sequence[Round], units: Sequence[str | list[str]] | None) -> float:
    """PR@T: the share of gold answer units that some answer asserts, by holding an alias."""
    if not units:
        return math.nan
    answers = [_words(each.answer) for each in rounds]
    aliases = ([unit] if isinstance(unit, str) else unit for unit in units)
    return sum(any(_asserted(alias, answers) for alias in unit) for unit in aliases) / len(units)


def effective_context_ratio(rounds: Sequence[Round]) -> float:
    """ECR: the share of the distinct passages offered that reached 0.1 of a round's top score."""
    effective = {
        id
        for each in rounds
        for id, share in zip(each.offered, each.shares, strict=True)
        if share > 0 and share >= 0.1 * max(each.shares)
    }
    offered = distinct_passages(rounds)
    return len(effective) / offered if offered else math.nan


def distinct_passages(rounds: Sequence[Round]) -> int:
    return len({id for each in rounds for id in each.offered})


def _asserted(alias: str, answers: Sequence[list[str]]) -> bool:
    """Whole words only: "19" is not in "1997". A leading article may be left out."""
    words = _words(alias)
    if len(words) > 1 and words[0] in _ARTICLES:
        del words[0]
    return bool(words) and any(_phrase(words) in _phrase(answer) for answer in answers)


def _phrase(words: list[str]) -> str:
    return f" {' '.join(words)} "


def _words(text: str) -> list[str]:
    folded = unicodedata.normalize("NFKC", text).casefold()
    return _WORD.findall("".join(" " if unicodedata.category(c)[0] in "PS" else c for c in folded))
