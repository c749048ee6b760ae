"""Gold answers: whether a text holds one, and whether a prediction is one.

Both follow the normalisation of SQuAD, which ALCE and FlashRAG share: case, punctuation, articles
and spacing do not count. Where that gives a plainly wrong result, we depart from it. A decimal
point counts, punctuation outside ASCII does not, only whole words and numbers are found, and an
empty answer matches nothing.
"""

from __future__ import annotations

import functools
import itertools
import re
import string
import unicodedata
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from casi.errors import InvalidInputError

Answers = str | Iterable[str]

_ARTICLES = ("a", "an", "the")
_MARKS = re.escape(string.punctuation)
_DECIMAL_POINT = r"(?<=\d)\.(?=\d)"
_PUNCTUATION = re.compile(rf"(?!{_DECIMAL_POINT})[{_MARKS}]")
_NOT_ASCII_OR_WORD = re.compile(r"[^\x00-\x7f\w]")

# Thai, Lao, Japanese and Chinese put no spaces between words, so any character may start one.
_LETTER = rf"[^\s{_MARKS}\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]"
_INSIDE_A_WORD = re.compile(rf"(?<={_LETTER}){_LETTER}|(?<=\d)[.,]\d|(?<=\d[.,])\d")


def normalize(text: str) -> str:
    """The words of `text` in lower case, with no punctuation and, if others remain, no articles."""
    words = _PUNCTUATION.sub("", _fold(text)).split()
    return " ".join([word for word in words if word not in _ARTICLES] or words)


def exact_match(prediction: str, answers: Answers) -> bool:
    """Whether `prediction` is one of `answers`, once both are normalised."""
    normalized = normalize(prediction)
    return normalized in map(normalize, list_answers(answers)) and bool(normalized)


def holds_answer(text: str, answers: Answers) -> bool:
    """Whether one of `answers` is in `text`: "4,210" is in "4210 people", "5" is not in "2.5"."""
    return answer_labels([text], answers)[0]


def answer_labels(texts: Iterable[str], answers: Answers) -> list[bool]:
    """`holds_answer` for each of `texts`."""
    patterns = [pattern for pattern in map(_pattern, set(list_answers(answers))) if pattern]
    return [any(_found(pattern, text) for pattern in patterns) for text in map(_fold, texts)]


def list_answers(answers: object) -> list[str]:
    """Data sets give one answer or several, and a year or a count as a number."""
    # A mapping, such as SQuAD's {"text": [...]}, is refused: its keys are not the answers.
    several = isinstance(answers, Iterable) and not isinstance(answers, str | Mapping)
    given: Any = answers if several else [answers]
    return [_spelled(answer) for answer in given]


def _spelled(answer: object) -> str:
    if isinstance(answer, str):
        return answer
    if isinstance(answer, Real) and answer == answer:  # NaN is a table's missing value
        return str(answer).removesuffix(".0")
    raise InvalidInputError(f"an answer is a string or a number, not {answer!r:.80}")


def _fold(text: str) -> str:
    """In lower case, with only ASCII for punctuation."""
    if text.isascii():
        return text.lower()
    return _NOT_ASCII_OR_WORD.sub(_as_ascii, unicodedata.normalize("NFKC", text).casefold())


def _as_ascii(found: re.Match[str]) -> str:
    return "-" if unicodedata.category(found[0])[0] in "PS" else found[0]


@functools.lru_cache(maxsize=4096)
def _pattern(answer: str) -> re.Pattern[str] | None:
    """Finds the answer however it is punctuated, which is faster than normalising every text."""
    spelled = [(word, _PUNCTUATION.sub("", word)) for word in _fold(answer).split()]
    words = [(word, bare) for word, bare in spelled if bare]
    if not words:
        return None
    # An article at the end is none: "Vitamin A".
    kept = [word for word, bare in words[:-1] if bare not in _ARTICLES] + [words[-1][0]]
    space = rf"[\s{_MARKS}]+"
    return re.compile(rf"{space}(?:(?:a|an|the){space})*".join(map(_word_pattern, kept)))


def _word_pattern(word: str) -> str:
    """Punctuation may come or go inside a word, and the answer's own may be a space instead."""
    parts = [part for part in _PUNCTUATION.split(word) if part]
    return rf"[\s{_MARKS}]*".join(map(_part_pattern, parts))


def _part_pattern(part: str) -> str:
    pattern = re.escape(part[0])
    for before, after in itertools.pairwise(part):
        if before.isdigit() and after.isdigit():
            pattern += ",?"
        elif "." not in (before, after):
            pattern += "[-.'&/_]?"
        pattern += re.escape(after)
    return pattern


def _found(pattern: re.Pattern[str], text: str) -> bool:
    start = 0
    while found := pattern.search(text, start):
        if not any(_INSIDE_A_WORD.match(text, edge) for edge in found.span()):
            return True
        start = found.start() + 1
    return False
