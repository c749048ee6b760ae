"""Questions with their retrieved passages, and the JSON Lines files that hold them."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec

from casi.errors import InvalidInputError
from casi.files.opening import FilePath, file_name, open_text, require_utf8

MAX_PASSAGES = 16_384  # for one question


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
    """Each line's place, for messages, with its question or what is wrong with it."""
    with open_text(path) as (lines, _):
        for number, line in enumerate(lines, 1):
            if not line.isspace():
                yield f"{file_name(path)}, line {number}", _parse(line)


def _parse(line: str) -> Question | InvalidInputError:
    try:
        require_utf8(line)
        return msgspec.json.decode(line.lstrip("\ufeff"), type=Question)
    except (InvalidInputError, msgspec.ValidationError) as error:
        return InvalidInputError(str(error))
    except (msgspec.DecodeError, RecursionError) as error:
        return InvalidInputError(f"{error}; the file must have one question on each line")
