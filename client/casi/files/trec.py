"""Groups from TREC runs and qrels: a group for each topic, an action for each run."""

from __future__ import annotations

import heapq
import math
import os
import sys
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import ir_measures

from casi import limits
from casi.errors import InvalidInputError
from casi.files.opening import FilePath, file_name, open_text, require_utf8
from casi.files.reading import Entry
from casi.groups import Action, Group, Rollout
from casi.options import Options

_BEIR_COLUMNS = ["query-id", "corpus-id", "score"]
_Row = TypeVar("_Row")
_Run = dict[str, tuple[list[str], "array[float]"]]  # documents and scores, by topic


@dataclass(frozen=True)
class Collection:
    """Runs, by label, and the grades of documents, by topic."""

    runs: list[tuple[str, _Run]]
    grades: dict[str, dict[str, int]]
    topics: list[str]
    """Those that some run has."""

    @classmethod
    def read(cls, runs: Sequence[FilePath], qrels: FilePath) -> Collection:
        grades = _read_qrels(qrels)
        read = [_read_run(path) for path in runs]
        for path, run in zip(runs, read, strict=True):
            if run.keys().isdisjoint(grades):
                raise InvalidInputError(
                    f"{file_name(path)} has no topic in common with {file_name(qrels)}: "
                    f"their topics begin with {min(run)!r:.80} and {min(grades)!r:.80}"
                )
        labels = [os.path.basename(path).removesuffix(".gz") for path in runs]
        if len(set(labels)) < len(labels):
            labels = [file_name(path) for path in runs]
        return cls(list(zip(labels, read, strict=True)), grades, sorted(set().union(*read)))

    def entries(self, options: Options) -> Iterator[Entry]:
        """One rollout for each topic. The query is the topic's id, which is all that we know."""
        for count, topic in enumerate(self.topics, 1):
            grades, actions = self.grades.get(topic, {}), []
            for label, run in self.runs:
                keys, scores = run.get(topic, ([], ()))
                actions.append(Action(label, keys, scores, [grades.get(key, 0) for key in keys]))
            group = Group([Rollout(actions)], id=topic, query=topic, options=options)
            yield Entry(group, topic, f"topic {topic!r:.80}", count)

    def ideal(self, topic: Group) -> Group:
        """A judged topic with one action, which ranks its documents by grade."""
        grades = self.grades[topic.id]
        keys = heapq.nlargest(limits.MAX_CANDIDATES, grades, key=grades.__getitem__)
        best = [grades[key] for key in keys]
        return Group([Rollout([Action("ideal", keys, best, best)])], options=topic.options)

    def gaps(self) -> Iterator[str]:
        """Where the files' topics differ, in words."""
        for label, run in self.runs:
            if missing := len(self.topics) - len(run):
                yield f"Topics missing from {label}, whose action is empty there: {missing:,}."
        if unjudged := len(set(self.topics) - self.grades.keys()):
            yield f"Topics missing from the qrels, kept with a value of 0: {unjudged:,}."
        if unanswered := len(self.grades.keys() - self.topics):
            yield f"Topics of the qrels that are in no run, left out: {unanswered:,}."


def _read_run(path: FilePath) -> _Run:
    run: _Run = defaultdict(lambda: ([], array("d")))
    for _, row in _rows(path, _run_row, "topic, Q0, document, rank, score and tag"):
        keys, scores = run[row.query_id]
        keys.append(sys.intern(row.doc_id))
        scores.append(row.score)
    return run


def _read_qrels(path: FilePath) -> dict[str, dict[str, int]]:
    grades: dict[str, dict[str, int]] = defaultdict(dict)
    layout = "topic, iteration (not in BEIR), document and a whole-number grade"
    for number, row in _rows(path, _qrel_row, layout):
        grade = max(row.relevance, 0)  # as in trec_eval, a grade below 0 means not relevant
        if (earlier := grades[row.query_id].setdefault(row.doc_id, grade)) != grade:
            raise InvalidInputError(
                f"{file_name(path)}, line {number}: document {row.doc_id!r:.80} of topic "
                f"{row.query_id!r:.80} has grade {row.relevance}, but {earlier} on an earlier line"
            )
    return grades


def _run_row(line: str) -> ir_measures.ScoredDoc:
    row = next(ir_measures.read_trec_run(line))
    if not math.isfinite(row.score):
        raise ValueError("the score is not finite")
    return row


def _qrel_row(line: str) -> ir_measures.Qrel:
    fields = line.split()
    if len(fields) == len(_BEIR_COLUMNS):
        fields.insert(1, "0")
    grade_as_integer = " ".join(fields).removesuffix(".0")  # as a data frame writes it
    return next(ir_measures.read_trec_qrels(grade_as_integer + "\n"))


def _is_header(fields: list[str]) -> bool:
    if set(fields) >= set(_BEIR_COLUMNS) and fields != _BEIR_COLUMNS:
        raise ValueError(f"BEIR's columns are {', '.join(_BEIR_COLUMNS)}, in that order")
    return not any(char.isdigit() for field in fields if field.upper() != "Q0" for char in field)


def _rows(path: FilePath, parse: Callable[[str], _Row], layout: str) -> Iterator[tuple[int, _Row]]:
    """Each line's number and row. ir_measures gets a line at a time, as its errors name none."""
    width = 0
    with open_text(path) as (text, _):
        for number, line in enumerate(text, 1):
            fields = line.lstrip("\ufeff").split()
            try:
                if not fields or fields[0].startswith("#") or (not width and _is_header(fields)):
                    continue
                require_utf8(line)
                if len(fields) != (width := width or len(fields)):
                    raise ValueError(f"{len(fields)} columns, where earlier lines have {width}")
                row = parse(" ".join(fields) + "\n")
            except ValueError as error:
                raise InvalidInputError(
                    f"{file_name(path)}, line {number}: expected {layout}, "
                    f"not {line.strip()!r:.120}: {error}"
                ) from None
            yield number, row
    if not width:
        raise InvalidInputError(f"{file_name(path)}: found no line with {layout}")
