"""Reads runs and qrels, as trec_eval, MS MARCO, BEIR and ranx lay them out.

ir_measures' readers drop the rank column, which is what shows a run of distances, and take only
whole grades.
"""

from __future__ import annotations

import contextlib
import csv
import math
import re
import sys
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import msgspec
import numpy as np
from numpy.typing import NDArray

from casi.errors import InvalidInputError
from casi.files.opening import FilePath, file_name, open_text, require_utf8

Floats = NDArray[np.float64]
Run = dict[str, tuple[list[str], Floats]]
"""Each topic's documents and their scores. Higher is better."""
Qrels = dict[str, dict[str, float]]
"""Each topic's grades, by document."""

# What a header may call each column, in lower case and without punctuation.
_NAMES = {
    "topic": "topic topicid qid query queryid questionid",
    "document": "document documentid doc docid docno corpusid pid passage passageid did",
    "rank": "rank position",
    "score": "score sim similarity grade rel relevance label judgment judgement",
    "distance": "distance dist",
}
_MEANINGS = {name: meaning for meaning, names in _NAMES.items() for name in names.split()}


@dataclass(frozen=True)
class _Format:
    expected: str
    layouts: Mapping[int, list[str]]
    """The meaning of each column where there is no header, by the number of columns."""


_TREC_WIDTH = 6
_RUN = _Format(
    "topic, Q0, document, rank, score and tag, or topic, document and rank",
    {6: ["topic", "", "document", "rank", "score", ""], 3: ["topic", "document", "score"]},
)
_QRELS = _Format(
    "topic, iteration (not in BEIR), document and grade",
    {4: ["topic", "", "document", "score"], 3: ["topic", "document", "score"]},
)


@dataclass
class _Topic:
    """A topic's rows, in the order of the file."""

    documents: list[str] = field(default_factory=list)
    scores: array[float] = field(default_factory=lambda: array("d"))
    ranks: array[float] = field(default_factory=lambda: array("d"))
    lines: array[int] = field(default_factory=lambda: array("I"))


def read_run(path: FilePath) -> Run:
    topics, is_named = _read(path, _RUN)
    scores = [np.asarray(topic.scores) for topic in topics.values()]
    ranks = [np.asarray(topic.ranks) for topic in topics.values()]
    try:
        if len(ranks[0]):
            if not is_named:
                _refuse_swapped_columns(scores, ranks)
            _refuse_distances(scores, ranks)
        elif not is_named and _are_ranks(scores):
            scores = [-each for each in scores]
    except InvalidInputError as error:
        raise InvalidInputError(f"{file_name(path)}: {error}") from None
    return {name: (topics[name].documents, each) for name, each in zip(topics, scores, strict=True)}


def read_qrels(path: FilePath) -> Qrels:
    qrels: Qrels = {}
    for name, topic in _read(path, _QRELS)[0].items():
        grades = qrels[name] = {}
        for row, (document, given) in enumerate(zip(topic.documents, topic.scores, strict=True)):
            grade = max(given, 0.0)  # as in trec_eval, a grade below 0 means not relevant
            if (earlier := grades.setdefault(document, grade)) != grade:
                raise InvalidInputError(
                    f"{file_name(path)}, line {topic.lines[row]}: document {document!r:.80} of "
                    f"topic {name!r:.80} has grade {given:g}, but {earlier:g} on an earlier line"
                )
    return qrels


def looks_like_a_run(line: str) -> bool:
    """Whether this could be a run's first line."""
    fields = line.split()[:_TREC_WIDTH]
    if _is_header(fields):
        return {"topic", "document"} <= set(map(_meaning, fields))
    return len(fields) in _RUN.layouts and "," not in line and any(map(_is_number, fields[2:]))


def scores_oppose_ranks(score_steps: Floats, rank_steps: Floats) -> bool:
    """Whether lower scores are plainly the better, given the steps between neighbours in a list.

    A reranker may leave the old ranks beside its scores, so some disagreement proves nothing.
    """
    direction = np.sign(score_steps) * np.sign(rank_steps)
    return bool((direction > 0).sum() > 9 * (direction < 0).sum())


def _refuse_distances(scores: list[Floats], ranks: list[Floats]) -> None:
    by_rank = [each[rank.argsort()] for each, rank in zip(scores, ranks, strict=True)]
    if scores_oppose_ranks(_steps(by_rank), _steps(map(np.sort, ranks))):
        raise InvalidInputError(
            "its scores rise with its ranks, as distances do, but a higher score must be better. "
            "Negate them, or put the header `qid Q0 docno rank distance tag` on the first line"
        )


def _refuse_swapped_columns(scores: list[Floats], ranks: list[Floats]) -> None:
    counts_lines = all(each[0] in (0, 1) for each in scores) and set(_steps(scores)) == {1}
    ranks_fall = (_steps(ranks) < 0).any()
    if (counts_lines and ranks_fall) or (_are_whole(scores) and not _are_whole(ranks)):
        raise InvalidInputError(
            "its fifth column looks like ranks, and its fourth like scores. Name the columns on "
            "the first line, as in `qid Q0 docno score rank tag`"
        )


def _are_ranks(numbers: list[Floats]) -> bool:
    """MS MARCO's third column is a rank, but some tools write a score there."""
    steps = _steps(numbers)
    rises, falls = (steps > 0).any(), (steps < 0).any()
    if not _are_whole(numbers):
        if falls or not rises:
            return False
    elif min(each.min() for each in numbers) in (0, 1):
        are_shuffled = rises and (_steps(map(np.sort, numbers)) == 1).all()
        if (steps > 0).all() or are_shuffled:
            return True
    raise InvalidInputError(
        "its third column could be ranks, scores or distances. Name it on the first line, as in "
        "`qid docno rank`, `qid docno score` or `qid docno distance`"
    )


def _steps(lists: Iterable[Floats]) -> Floats:
    return np.concatenate([np.diff(each) for each in lists])


def _are_whole(lists: list[Floats]) -> bool:
    return not any((each % 1 > 0).any() for each in lists)


def _read(path: FilePath, format: _Format) -> tuple[dict[str, _Topic], bool]:
    """The topics, and whether the file itself says what its numbers are."""
    topics: dict[str, _Topic] = defaultdict(_Topic)
    layout = None
    with open_text(path) as text:
        for number, whole_line in enumerate(text, 1):
            line = whole_line.lstrip("\ufeff").strip()
            if not line or line.startswith("#"):
                continue
            if layout is None and line.startswith(("{", "[")):
                return _read_json(whole_line + text.read(), file_name(path)), True
            try:
                require_utf8(line)
                layout = layout or _Layout(line, format)
                layout.add(line, number, topics)
            except ValueError as error:
                raise InvalidInputError(
                    f"{file_name(path)}, line {number}: expected {format.expected}, not "
                    f"{line!r:.120}: {error}"
                ) from None
    if not (layout and topics):
        raise InvalidInputError(f"{file_name(path)}: found no line with {format.expected}")
    return topics, layout.is_named


def _read_json(text: str, name: str) -> dict[str, _Topic]:
    try:
        require_utf8(text)
        topics = msgspec.json.decode(text, type=dict[str, dict[str, float]], strict=False)
        if not topics or not all(math.isfinite(sum(each.values())) for each in topics.values()):
            raise InvalidInputError("a number is not finite" if topics else "this one is empty")
    except (msgspec.DecodeError, InvalidInputError) as error:
        hint = ". Group files are read without --qrels" if '"actions"' in text else ""
        raise InvalidInputError(
            f'{name}: expected one JSON object, {{"TOPIC": {{"DOCUMENT": NUMBER}}}}: {error}{hint}'
        ) from None
    return {topic: _Topic(list(each), array("d", each.values())) for topic, each in topics.items()}


class _Layout:
    """Which column is which, by the header or else by the number of columns."""

    def __init__(self, line: str, format: _Format) -> None:
        self._split = _splitter(line)
        first = self._split(line)
        self._header = first if _is_header(first) else None
        names = self._header or [""] * len(first[:_TREC_WIDTH] if format is _RUN else first)
        meanings = _meanings(names, format)
        self.is_named = meanings == list(map(_meaning, names))
        self._width = len(meanings)
        self._topic, self._document = meanings.index("topic"), meanings.index("document")
        if format is _QRELS and "score" not in meanings:
            raise ValueError("no column holds the grades")
        measure = next(each for each in ("score", "distance", "rank") if each in meanings)
        self._score, self._sign = meanings.index(measure), 1 if measure == "score" else -1
        self._rank = meanings.index("rank") if "rank" in meanings else None

    def add(self, line: str, number: int, topics: dict[str, _Topic]) -> None:
        fields = self._split(line)
        if fields == self._header:  # files that were joined repeat it
            return
        # trec_eval ignores what follows the tag. A space in an id would push a word into the rank.
        has_extras = len(fields) > self._width == _TREC_WIDTH and _is_number(fields[3])
        if len(fields) != self._width and not has_extras:
            raise ValueError(f"{len(fields)} columns, not {self._width}")
        score = float(fields[self._score])
        if not math.isfinite(score):
            raise ValueError("the number is not finite")
        topic = topics[fields[self._topic]]
        topic.documents.append(sys.intern(fields[self._document]))
        topic.scores.append(self._sign * score)
        topic.lines.append(number)
        if self._rank is not None:  # trec_eval takes anything there
            rank = fields[self._rank]
            topic.ranks.append(float(rank) if _is_number(rank) else math.nan)


def _splitter(first_line: str) -> Callable[[str], list[str]]:
    """trec_eval's files know no quoting, but BEIR's and a saved frame's are quoted as CSV is."""
    words, delimiter = first_line.split(), max(",;\t ", key=first_line.count)
    if first_line.count("\t") == 2 and len(words) == 3:
        delimiter = "\t"
    elif named := [mark for mark in ",;\t" if "topic" in map(_meaning, first_line.split(mark))]:
        delimiter = named[0]
    elif len(words) > 2 and not first_line.startswith('"'):
        return str.split

    def split(line: str) -> list[str]:
        if delimiter not in line:
            return line.split()
        if '"' in line:
            with contextlib.suppress(csv.Error):  # the marks are an id's own
                rows = csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True)
                return next(rows)
        return [each.strip() for each in line.split(delimiter)]

    return split


def _meanings(header: list[str], format: _Format) -> list[str]:
    """A header's names decide. If too few are known, those few must be in their usual places."""
    named = list(map(_meaning, header))
    known = [meaning for meaning in named if meaning]
    usual = format.layouts.get(len(header), ())
    # A rank alone will do only where no other column could hold the scores.
    measures = {"score", "distance", "rank"} if len(header) == 3 else {"score", "distance"}
    is_complete = {"topic", "document"} <= set(known) and not measures.isdisjoint(known)
    if is_complete and len(set(known)) == len(known):
        return named
    if not usual:
        raise ValueError(f"{len(header)} columns")
    if any(meaning not in ("", place) for meaning, place in zip(named, usual, strict=True)):
        raise ValueError(
            "the header is not understood; call the columns qid, docno, rank and score"
        )
    return list(usual)


def _meaning(name: str) -> str:
    return _MEANINGS.get(re.sub(r"[\W_]", "", name.lower()), "")


def _is_header(fields: list[str]) -> bool:
    if any(map(_meaning, fields[:3])):
        return not any(map(_is_number, fields[2:]))
    return not any(char.isdigit() for field in fields if field.upper() != "Q0" for char in field)


def _is_number(field: str) -> bool:
    try:
        return math.isfinite(float(field))
    except ValueError:
        return False
