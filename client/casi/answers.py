"""Gold answers: whether a text holds one, and whether a prediction is one.

Texts are compared as `casi.spelling` reads them, and without articles. Only whole words and numbers
are found, apart from the particles that some languages join to a word. An empty answer matches
nothing.
"""

from __future__ import annotations

import functools
import itertools
import operator
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

from casi.errors import InvalidInputError
from casi.spelling import between_letters, fold, letters, readings

Answers = str | Iterable[Any] | Mapping[str, Any]

_ARTICLES = frozenset(["a", "an", "the"])
_IN_ANY_TEXT = _ARTICLES | {"yes", "no", "true", "false", "是", "否"}

# What may be joined to the front of a word in Arabic, Hebrew and Amharic.
_PREFIX = re.compile("[وف]?[بكل]?(?:ال|لل)?|ו?(?:[כמ]?ש)?[בכלמ]?ה?|[የበለከ]")  # noqa: RUF001
_DEFINITE = re.compile(r"^(?:ال|ה)(?=\w{3})")  # these articles change or go after a prefix
# A word's end, a space, and what may be joined there.
_SUFFIX = re.compile(
    r".*[\u0621-\u064a] (?:ا|ه|ها|هم|ي|ية)"  # Arabic  # noqa: RUF001
    # Korean, by how its particles and endings start
    r"|.* [이가은는을를의에엔와과도만로으부까께한하했해할함였인일임입라란랑나며든처보밖마뿐들].*"
    r"|.*[가-힣]{3} .+"
    # Armenian, the scripts of India and Sri Lanka, Georgian, Amharic and Mongolian
    r"|.*(?:[\u0561-\u0587\u0900-\u0dff\u10d0-\u10ff\u1820-\u18af]{4}|[\u1200-\u137f]{3}) .+"
)

_NEIGHBOURS = 80  # enough bytes or characters for the two words beside an answer
_JOINED = 24  # enough to tell whether it is part of a longer word or number
_PARTS_OF_A_CALL = re.compile(r"""["<>\[\](){}:=\n]|(?<!\w)'|'(?!\w)""")
_BEFORE_AN_ECHO = frozenset(["for", "match", "matched", "matches", "matching", "q", "query"])
_BESIDE_AN_ECHO = _BEFORE_AN_ECHO | {
    *("asked", "error", "find", "found", "hits", "input", "keyword", "keywords", "not", "nothing"),
    *("queries", "question", "result", "results", "search", "searched", "searching", "sorry"),
    *("term", "terms", "typed"),
}
_SHORT = 40  # letters besides the answer, in a text that is a notice and no passage


def normalize(text: str) -> str:
    """The words of `text`, in lower case and with no punctuation or articles."""
    _, words = readings(fold(text).decode())
    return unicodedata.normalize("NFKC", " ".join(_without_articles(words)))


def exact_match(prediction: str, answers: Answers) -> bool:
    """Whether `prediction` is one of `answers`, once both are normalised."""
    normalized = normalize(prediction)
    return normalized in map(normalize, list_answers(answers)) and bool(normalized)


def holds_answer(text: str, answers: Answers) -> bool:
    """Whether one of `answers` is in `text`: "4,210" is in "4210 people", "5" is not in "2.5"."""
    return Text(text).holds(list_answers(answers))


def list_answers(answers: object) -> list[str]:
    """Data sets give one answer or several, and a year or a count as a number."""
    if isinstance(answers, Mapping) and "target" in answers:  # as Search-R1's data has them
        answers = answers["target"]
    several = isinstance(answers, Iterable) and not isinstance(answers, str | bytes | Mapping)
    given: Any = answers if several else [answers]
    return [_spelled(answer) for answer in given]


@functools.lru_cache(maxsize=4096)
def is_evidence(answer: str) -> bool:
    """Whether it means anything that a passage holds this answer. Any passage may hold a "no"."""
    words = normalize(answer)
    if len(words) == 1 and words.isalpha() and unicodedata.east_asian_width(words) != "W":
        return False  # a letter, where a Chinese or Korean character is a word
    return bool(words) and words not in _IN_ANY_TEXT


class Text:
    """A text to look for answers in. It is split into words only where its letters spell one."""

    def __init__(self, text: str) -> None:
        self._folded = fold(text)
        self._letters = letters(self._folded)

    def holds(self, aliases: Iterable[str], asked: Iterable[object] = ()) -> bool:
        """Whether an alias is here, other than in an echo of what was `asked` to get the text."""
        for alias in aliases:
            if self._mentions(alias, _JOINED):
                queries = [each for each in map(str, asked) if Text(each)._mentions(alias, _JOINED)]
                if not (queries and self._only_echoes(alias, queries)):
                    return True
        return False

    def _only_echoes(self, answer: str, queries: list[str]) -> bool:
        """Whether an answer's mentions all repeat a query, which may be a whole call or turn.

        A mention is an echo if it has two of the words that surround the answer in the query, or
        all of them if there are fewer, or if it follows a word such as "for". Where the query is
        the bare answer, so is a first mention beside a word such as "found", or in a short text.
        """
        mentions = self._mentions(answer)
        parts = {*queries, *(part for each in queries for part in _PARTS_OF_A_CALL.split(each))}
        written = {mention for part in parts for mention in Text(part)._mentions(answer)}
        if _BARE in written:
            written.remove(_BARE)
            is_short = len(self._letters) < len(answer) + _SHORT
            beside = [word for first in mentions[:1] for word in first.before + first.after]
            if is_short or not _BESIDE_AN_ECHO.isdisjoint(beside):
                mentions = mentions[1:]
        return all(mention in written or mention.echoes(written) for mention in mentions)

    def _mentions(self, answer: str, margin: int = _NEIGHBOURS) -> list[_Mention]:
        """With the neighbours that lie within `margin` bytes of letters."""
        needed, spellings = _spellings(answer)
        first = self._letters.find(needed[0])
        if first < 0 or not (spellings and all(map(self._letters.__contains__, needed[1:]))):
            return []
        reach = sum(map(len, needed)) + margin
        start, end = first - reach, self._letters.rfind(needed[0]) + reach
        for words in readings(between_letters(self._folded, start, end)):
            for spelling in spellings:
                # An article at the end is none: "Vitamin A".
                keeps_articles = spelling.rpartition(" ")[2] in _ARTICLES
                kept = words if keeps_articles else [w for w in words if w not in _ARTICLES]
                if mentions := list(_find(spelling, f" {' '.join(kept)} ")):
                    return mentions
        return []


class _Mention(NamedTuple):
    """Up to two words on each side of an answer, nearest first."""

    before: tuple[str, ...]
    after: tuple[str, ...]

    def echoes(self, asked: Iterable[_Mention]) -> bool:
        return not _BEFORE_AN_ECHO.isdisjoint(self.before[:1]) or any(
            sum(map(_words_in_common, self, each)) >= min(2, len(each.before + each.after))
            for each in asked
        )


_BARE = _Mention((), ())


def _words_in_common(one: Iterable[str], other: Iterable[str]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


def _find(spelling: str, text: str) -> Iterator[_Mention]:
    """`text` has one space on each side of each word."""
    start = 0
    while (start := text.find(spelling, start + 1)) > 0:
        end = start + len(spelling)
        *before, prefix = text[max(start - _NEIGHBOURS, 0) : start].rsplit(" ", 3)
        suffix, *after = text[end : end + _NEIGHBOURS].split(" ", 3)
        if _PREFIX.fullmatch(prefix) and (not suffix or _SUFFIX.fullmatch(f"{spelling} {suffix}")):
            yield _Mention(tuple(filter(None, before[:-3:-1])), tuple(filter(None, after[:2])))


@functools.lru_cache(maxsize=4096)
def _spellings(answer: str) -> tuple[list[bytes], list[str]]:
    """The letters that a text needs if it is to hold an answer, and the ways to spell that."""
    folded = _DEFINITE.sub("", fold(answer).decode())
    needed = [w for w in map(letters, folded.encode().split()) if w.decode() not in _ARTICLES]
    spellings = [
        " ".join(words if words[-1] in _ARTICLES else _without_articles(words))
        for words in readings(folded)
        if words
    ]
    return sorted(needed, key=len, reverse=True) or [b""], list(dict.fromkeys(spellings))


def _without_articles(words: list[str]) -> list[str]:
    return [word for word in words[:-1] if word not in _ARTICLES] + words[-1:]


def _spelled(answer: object) -> str:
    if isinstance(answer, str):
        return answer
    if isinstance(answer, Real) and answer == answer:  # NaN is a table's missing value
        return str(answer).removesuffix(".0")
    raise InvalidInputError(f"an answer is a string or a number, not {answer!r:.80}")
