"""A job's groups, in a file that `casi audit` reads, with their credit in a file beside it."""

from __future__ import annotations

import mmap
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec

from casi.errors import InvalidInputError
from casi.files import group_to_json
from casi.files.schema import group_from_json
from casi.groups import Group

Split = Literal["train", "eval"]

_SPLITS = ("eval", "train")  # an evaluation after N steps comes before the step numbered N
_ID = re.compile(r"(train|eval)-(\d+)/")
_LINE_START = re.compile(rb'\{"id": ?"%b' % _ID.pattern.encode())


@dataclass(frozen=True, slots=True)
class CreditedAction:
    """What one action got. `advantage` is what its tokens were trained with."""

    text: str
    turn: int | None
    credit: float | None
    """None if its group fell back to plain advantages."""
    advantage: float


@dataclass(frozen=True, slots=True)
class RecordedGroup:
    """A group as it was sent, and for each of its rollouts, what the actions got."""

    group: Group
    actions: list[list[CreditedAction]]
    split: Split | None
    """With `step`, from the id that an adapter gave the group. None for an id of your own."""
    step: int | None


class _Credit(msgspec.Struct):
    id: str
    offset: int  # of the group's line in the record, because ids may repeat
    rollouts: list[list[CreditedAction]]


def group_id(split: Split, step: int, name: object) -> str:
    return f"{split}-{step}/{name}"


def actions_to_json(actions: Sequence[CreditedAction]) -> str:
    """For a cell of a trainer's table."""
    return msgspec.json.encode(actions).decode()


class Record:
    """Writes `groups.jsonl`, and beside it `groups.credit.jsonl`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._groups = Path(path)
        self._credit = _beside(self._groups, "credit")

    def add_groups(self, groups: Sequence[Group]) -> list[int]:
        """Returns where each group's line starts."""
        self._groups.parent.mkdir(parents=True, exist_ok=True)
        offsets = []
        with _appending(self._groups) as file:
            if not file.tell():  # any credit is that of a record which has been deleted
                self._credit.unlink(missing_ok=True)
            for group in groups:
                offsets.append(file.tell())
                file.write(group_to_json(group) + b"\n")
        return offsets

    def add_credit(
        self, groups: Sequence[Group], offsets: list[int], actions: Sequence[list[CreditedAction]]
    ) -> None:
        """`actions` has an entry for each rollout of all the groups."""
        rollouts = iter(actions)
        with _appending(self._credit) as file:
            for group, offset in zip(groups, offsets, strict=True):
                credit = _Credit(str(group.id), offset, [next(rollouts) for _ in group.rollouts])
                file.write(msgspec.json.encode(credit) + b"\n")

    def rewind(self, split: Split, step: int) -> None:
        """Takes out the groups from this point on, which a resumed job is about to make again.

        They move to `groups.abandoned.jsonl`, so that resuming into the wrong record loses nothing.
        """
        _cut_off(self._groups, (step, _SPLITS.index(split)), _beside(self._groups, "abandoned"))
        _cut_off(self._credit, (step, _SPLITS.index(split)), Path(os.devnull))


def read_record(path: str | os.PathLike[str]) -> Iterator[RecordedGroup]:
    """The groups of a `Shaper`'s record that were credited, with what each action got."""
    beside = _beside(Path(path), "credit")
    if not (os.path.exists(path) and beside.exists()):
        raise InvalidInputError(
            f"a record is the two files {path} and {beside}, and one is missing"
        )
    with open(path, "rb") as groups, open(beside, "rb") as credits:
        for number, line in enumerate(credits, 1):
            try:
                credit = msgspec.json.decode(line, type=_Credit)
            except msgspec.DecodeError as error:
                if _is_unfinished(line):
                    continue
                raise InvalidInputError(f"{beside}, line {number}: {error}") from None
            groups.seek(credit.offset)
            group = group_from_json(groups.readline().decode(errors="replace"))
            if not isinstance(group, Group) or group.id != credit.id:
                raise InvalidInputError(
                    f"{beside}, line {number}: group {credit.id!r:.80} is not where it was written "
                    f"in {path}, which has been changed since"
                )
            if place := _ID.match(group.id):
                split: Split = "train" if place[1] == "train" else "eval"
                yield RecordedGroup(group, credit.rollouts, split, int(place[2]))
            else:
                yield RecordedGroup(group, credit.rollouts, None, None)


def _is_unfinished(credit: bytes) -> bool:
    """Whether a job is still writing this line, or was killed while it did."""
    credit = credit.strip()
    return b'{"id":'.startswith(credit[:6]) and b"]]}" not in credit[-8:]


def _beside(path: Path, name: str) -> Path:
    return path.with_name(f"{path.stem}.{name}{path.suffix}")


def _appending(path: Path) -> BinaryIO:
    """Opens a file at the start of a new line, even if a job was killed in the middle of one."""
    file = path.open("a+b")
    if file.tell():
        file.seek(-1, os.SEEK_END)
        if file.read() != b"\n":
            file.write(b"\n")
    return file


def _cut_off(path: Path, point: tuple[int, int], destination: Path) -> None:
    """Moves the last lines of a file, as far back as they are from `point` or later."""
    if not (path.exists() and path.stat().st_size):
        return
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as lines:
            end = lines.rfind(b"\n") + 1  # anything after that is half a line
            while end:
                start = lines.rfind(b"\n", 0, end - 1) + 1
                place = _LINE_START.match(lines[start : start + 64])
                if not place or (int(place[2]), _SPLITS.index(place[1].decode())) < point:
                    break
                end = start
            if end == len(lines):
                return
        file.seek(end)
        with _appending(destination) as moved:
            shutil.copyfileobj(file, moved)
        file.truncate(end)
