"""Questions with their passages, from files in our layout or ALCE's, FlashRAG's or DPR's."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from casi.answers import list_answers
from casi.errors import InvalidInputError
from casi.files.json_files import json_values
from casi.files.opening import FilePath, file_name, open_text, require_utf8

MAX_PASSAGES = 16_384  # for one question

_Answer = str | int | float
_Unit = _Answer | list[_Answer]


class Passage(msgspec.Struct, frozen=True):
    """A retrieved passage. Without an `id`, it goes by its place in the list, from 1."""

    text: str
    id: str | int | None = None
    title: str | None = None

    def titled(self) -> str:
        """The text, after the title unless it already opens with it."""
        title = self.title or ""
        return self.text if self.text.startswith(title) else f"{title}: {self.text}"


class Question(msgspec.Struct, frozen=True):
    """A question and its passages, best first.

    `answers` are the gold answer units, each a string or a list of aliases.
    """

    question: str
    docs: Sequence[Passage]
    answers: Sequence[str | list[str]] | None = None
    id: str | int | None = None

    def __post_init__(self) -> None:
        if not self.question.strip():
            raise InvalidInputError("the question is empty")
        if len(self.docs) > MAX_PASSAGES:
            raise InvalidInputError(f"a question may have at most {MAX_PASSAGES:,} passages")
        for id, count in Counter(self.passage_ids()).items():
            if count > 1:
                raise InvalidInputError(f"{count} passages have the id {id!r:.80}")

    def passage_ids(self) -> list[str]:
        return [str(n if doc.id is None else doc.id) for n, doc in enumerate(self.docs, 1)]

    def fingerprint(self) -> str:
        """A digest of everything but the gold answers, which no round depends on."""
        content = msgspec.json.encode([self.id, self.question, list(self.docs)])
        return hashlib.sha256(content).hexdigest()[:16]


def read_questions(path: FilePath) -> Iterator[tuple[str, Question | InvalidInputError]]:
    """Each question's place, for messages, with the question or what is wrong with it."""
    name = file_name(path)
    with open_text(path) as text:
        for place, value in json_values(text):
            results = _inside(value, "data")  # as ALCE writes them
            if isinstance(results, list) and "question" not in value:
                for number, each in enumerate(results, 1):
                    yield f"{name}, {place}, item {number}", _question(each)
            else:
                yield f"{name}, {place}", _question(value)


def _question(data: Any) -> Question | InvalidInputError:
    if isinstance(data, InvalidInputError):
        return data
    try:
        require_utf8(json.dumps(data, ensure_ascii=False))
        record = msgspec.convert(data, _GivenQuestion)
        return Question(record.question, record.passages(), record.units(), record.id)
    except (InvalidInputError, msgspec.ValidationError, RecursionError) as error:
        return InvalidInputError(str(error))


class _GivenPassage(msgspec.Struct):
    text: str | None = None
    contents: str | None = None  # FlashRAG's: the title in quotes, then the text on a new line
    title: str | None = None
    id: str | int | None = None

    def __post_init__(self) -> None:
        if self.text is None and self.contents is None:
            raise ValueError("a passage needs `text` or `contents`")

    def passage(self) -> Passage:
        return Passage(self.text or self.contents or "", self.id, self.title)


class _Context(msgspec.Struct):
    """The paragraphs, as sentences, that come with FlashRAG's HotpotQA and 2WikiMultihopQA."""

    title: list[str]
    sentences: list[list[str]] = []
    content: list[list[str]] = []

    def __post_init__(self) -> None:
        if len(self.title) != len(self.sentences or self.content):
            raise ValueError("there must be as many paragraphs as titles")

    def passages(self) -> list[Passage]:
        paragraphs = (" ".join(map(str.strip, each)) for each in self.sentences or self.content)
        return [Passage(text, title=t) for t, text in zip(self.title, paragraphs, strict=True)]


class _Pair(msgspec.Struct):
    short_answers: list[_Answer]


class _GivenQuestion(msgspec.Struct):
    """A question as a file has it. Of the names for one thing, the first that is given counts."""

    question: str
    id: str | int | None = None

    docs: list[str | _GivenPassage] | None = None
    documents: list[str | _GivenPassage] | None = None
    ctxs: list[str | _GivenPassage] | None = None
    output: Any = None
    metadata: Any = None

    answers: _Answer | list[_Unit] | None = None
    qa_pairs: list[_Pair] | None = None
    gold_answers: _Answer | list[_Unit] | None = None
    golden_answers: _Answer | list[_Unit] | None = None
    choices: Any = None

    def passages(self) -> list[Passage]:
        retrieved = _inside(self.output, "retrieval_result")
        for given in self.docs, self.documents, self.ctxs, retrieved:
            if given is not None:
                docs = msgspec.convert(given, list[str | _GivenPassage])
                return [Passage(doc) if isinstance(doc, str) else doc.passage() for doc in docs]
        context = _inside(self.metadata, "context")
        if isinstance(context, dict):
            return msgspec.convert(context, _Context).passages()
        if self.golden_answers is not None:  # most of FlashRAG's sets come with no passages
            return []
        raise InvalidInputError("the passages are missing: give `docs`, `documents` or `ctxs`")

    def units(self) -> list[str | list[str]] | None:
        """A flat list is several answers in some layouts, and aliases of one answer in others."""
        if self.answers:
            return _units(self.answers, aliases=self.docs is None and self.ctxs is not None)
        if self.qa_pairs:
            return _units([pair.short_answers for pair in self.qa_pairs], aliases=False)
        if self.gold_answers:
            return _units(self.gold_answers, aliases=False)
        if self.golden_answers:
            return _units(self._chosen(self.golden_answers), aliases=True)
        return None

    def _chosen(self, answers: _Answer | list[_Unit]) -> _Answer | list[_Unit]:
        """A multiple-choice question gives its answers as places in `choices`."""
        if not (isinstance(self.choices, list) and isinstance(answers, list)):
            return answers
        choices = dict(enumerate(map(str, self.choices)))
        return [choices.get(each, each) if isinstance(each, int) else each for each in answers]


def _inside(section: Any, name: str) -> Any:
    return section.get(name) if isinstance(section, dict) else None


def _units(given: _Answer | list[_Unit], *, aliases: bool) -> list[str | list[str]]:
    listed = given if isinstance(given, list) else [given]
    if aliases and not any(isinstance(unit, list) for unit in listed):
        return [list_answers(listed)]
    return [list_answers(u) if isinstance(u, list) else list_answers(u)[0] for u in listed]
