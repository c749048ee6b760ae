"""The output file: a line for each round, from which an interrupted run carries on."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import msgspec

from casi.context.questions import Question
from casi.context.rounds import Plan, Round
from casi.errors import CasiError, InvalidInputError

if TYPE_CHECKING:
    from casi.context.loop import Portfolio

_OPENING = b'{"scheduler":'


class _Heading(msgspec.Struct):
    """The fields of a line that say which round it is."""

    scheduler: str
    k: int
    round: int
    fingerprint: str
    settings: dict[str, Any]


class Journal:
    """`settings` name all that the answers depend on. A file with other settings is refused."""

    def __init__(self, path: str | os.PathLike[str], settings: Mapping[str, Any]) -> None:
        self._path = Path(path)
        self._settings = dict(settings)
        self._rounds: defaultdict[tuple[str, str, int], list[Round]] = defaultdict(list)
        self._load()

    def rounds(self, portfolio: Portfolio, question: Question, plan: Plan) -> Iterator[Round]:
        """The plan's rounds: first those on file, then new ones, each saved as it is written.

        A shorter plan is the start of a longer one, so a grid of rounds costs only its longest.
        """
        fingerprint = question.fingerprint()
        done = self._rounds[fingerprint, plan.scheduler, plan.k]
        yield from done[: plan.rounds]
        if len(done) >= plan.rounds:
            return
        for new in portfolio.stream(question, plan, tuple(done)):
            self._append(
                {"scheduler": plan.scheduler, "k": plan.k, "id": question.id}
                | {"question": question.question, "round": len(done) + 1, **asdict(new)}
                | {"fingerprint": fingerprint, "settings": self._settings}
            )
            done.append(new)
            yield new

    def _append(self, record: dict[str, Any]) -> None:
        with self._open() as file:
            file.write(msgspec.json.encode(record) + b"\n")

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        try:
            with self._path.open("ab+") as file:
                yield file
        except OSError as error:
            raise CasiError(f"{self._path}: cannot be written: {error.strerror or error}") from None

    def _load(self) -> None:
        with self._open() as file:
            file.seek(0)
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)]):
                    file.truncate(file.tell() - len(line))  # the run was stopped in mid-write
                    return
                if not line.isspace():
                    self._take(line, f"{self._path}, line {number}")

    def _take(self, line: bytes, place: str) -> None:
        try:
            heading = msgspec.json.decode(line, type=_Heading)
            written = msgspec.json.decode(line, type=Round)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InvalidInputError(
                f"{place}: not a round of casi portfolio ({error}); name another output file"
            ) from None
        for name, now in self._settings.items():
            if (then := heading.settings.get(name)) != now:
                raise InvalidInputError(
                    f"{place}: written with {name} {then!r:.80}, not {now!r:.80}; "
                    "name another output file"
                )
        done = self._rounds[heading.fingerprint, heading.scheduler, heading.k]
        if heading.round == len(done) + 1:
            done.append(written)
