"""A job's groups, in a file that `casi audit` reads, with their credit in a file beside it."""

from __future__ import annotations

import contextlib
import io
import itertools
import logging
import mmap
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from casi.errors import InvalidInputError
from casi.files import group_to_json
from casi.files.schema import group_from_json
from casi.groups import Action, Group, Rollout
from casi.results import RolloutResult
from casi.retrieval import well_formed

_logger = logging.getLogger(__name__)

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
    advantage: float | None
    """None, like `credit`, in a record of casi 0.1.0, which kept only the groups."""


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


def credited_actions(
    snapshot: Sequence[Action], rollout: RolloutResult | float
) -> list[CreditedAction]:
    """A rollout whose group fell back is just its plain advantage."""
    texts = [well_formed(str(action.key)) for action in snapshot]
    turns = [None if action.turn is None else int(action.turn) for action in snapshot]
    if isinstance(rollout, RolloutResult):
        credits, advantages = rollout.credits.tolist(), rollout.advantages.tolist()
    else:
        credits, advantages = [None] * len(texts), [float(rollout)] * len(texts)
    return list(map(CreditedAction, texts, turns, credits, advantages))


def actions_to_json(actions: Sequence[CreditedAction]) -> str:
    """For a cell of a trainer's table."""
    return msgspec.json.encode(actions).decode()


class Record:
    """Writes `groups.jsonl`, and beside it `groups.credit.jsonl`.

    A record is only a log, so no failure here stops a job. Each is logged, and leaves no half line.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._groups = Path(path)
        self._credit = _beside(self._groups, "credit")

    def add_groups(self, groups: Sequence[Group]) -> list[int]:
        """Returns where each group's line starts, or -1 for a group that was not written."""
        lines = [b""] * len(groups)
        for index, group in enumerate(groups):
            with self._or_warn(f"lacks group {group.id!r:.80}"):
                lines[index] = group_to_json(group) + b"\n"
        with self._or_warn(f"lacks this step's {len(groups)} groups"):
            self._groups.parent.mkdir(parents=True, exist_ok=True)
            with _appending(self._groups) as file:
                if not file.tell():  # any credit is that of a record which has been deleted
                    self._credit.unlink(missing_ok=True)
                starts = itertools.accumulate(map(len, lines), initial=file.tell())
                file.writelines(lines)
            return [start if line else -1 for line, start in zip(lines, starts, strict=False)]
        return [-1] * len(groups)

    def add_credit(
        self, groups: Sequence[Group], offsets: list[int], actions: Sequence[list[CreditedAction]]
    ) -> None:
        """`actions` has an entry for each rollout of all the groups."""
        rollouts = iter(actions)
        credits = [
            _Credit(well_formed(str(group.id)), offset, [next(rollouts) for _ in group.rollouts])
            for group, offset in zip(groups, offsets, strict=True)
        ]
        if written := [credit for credit in credits if credit.offset >= 0]:
            with self._or_warn("lacks this step's credit"), _appending(self._credit) as file:
                file.write(msgspec.json.Encoder().encode_lines(written))

    def rewind(self, split: Split, step: int) -> None:
        """Takes out the groups from this point on, which a resumed job is about to make again.

        They move with their credit to `groups.abandoned.jsonl`, which is a record too, so that
        resuming into the wrong record loses nothing.
        """

        def is_repeated(line: bytes) -> bool:
            place = _LINE_START.match(line)
            point = (step, _SPLITS.index(split))
            return bool(place and (int(place[2]), _SPLITS.index(place[1].decode())) >= point)

        def is_of_a_repeated_group(line: bytes) -> bool:
            return _is_unfinished(line) or msgspec.json.decode(line, type=_Credit).offset >= end

        with self._or_warn(f"keeps the steps from {step} on, which this job will make again"):
            end = _start_of_last(self._groups, is_repeated)
            if not any(_lines(self._groups, end)):
                return
            credit_end = _start_of_last(self._credit, is_of_a_repeated_group)
            abandoned = _beside(self._groups, "abandoned")
            with _appending(abandoned) as groups, _appending(_beside(abandoned, "credit")) as file:
                shift = groups.tell() - end
                groups.writelines(_lines(self._groups, end))
                groups.flush()
                for credit in _credits(self._credit, credit_end):
                    credit.offset += shift
                    file.write(msgspec.json.encode(credit) + b"\n")
            if self._credit.exists():
                os.truncate(self._credit, credit_end)
            os.truncate(self._groups, end)

    @contextlib.contextmanager
    def _or_warn(self, loss: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _logger.warning("The record %s %s: %r", self._groups, loss, error)


def read_record(path: str | os.PathLike[str]) -> Iterator[RecordedGroup]:
    """The groups of a `Shaper`'s record that were credited, with what each action got.

    Groups from before the first credit, as casi 0.1.0 wrote them, come with just their actions.
    """
    path = Path(path)
    if not path.exists():
        raise InvalidInputError(f"there is no record at {path}")
    credits = _credits(_beside(path, "credit"))
    first = list(itertools.islice(credits, 1))
    with path.open("rb") as groups:
        while groups.tell() < (first[0].offset if first else path.stat().st_size):
            line = groups.readline()
            if group := group_from_json(line.decode(errors="replace")):
                yield _recorded(group, list(map(_uncredited, group.rollouts)))
            elif not b'{"id":'.startswith(line.strip()[:6]):  # else a killed job left half of it
                raise InvalidInputError(f"{path} is not a record: it has the line {line!r:.80}")
        for credit in itertools.chain(first, credits):
            groups.seek(credit.offset)
            group = group_from_json(groups.readline().decode(errors="replace"))
            if not group or group.id != credit.id:
                raise InvalidInputError(
                    f"group {credit.id!r:.80} is not where it was written in {path}, which has "
                    "been changed since"
                )
            yield _recorded(group, credit.rollouts)


def _recorded(group: Group, actions: list[list[CreditedAction]]) -> RecordedGroup:
    if place := _ID.match(group.id):
        split: Split = "train" if place[1] == "train" else "eval"
        return RecordedGroup(group, actions, split, int(place[2]))
    return RecordedGroup(group, actions, None, None)


def _uncredited(rollout: Rollout) -> list[CreditedAction]:
    return [CreditedAction(action.key, action.turn, None, None) for action in rollout.actions]


def _credits(path: Path, start: int = 0) -> Iterator[_Credit]:
    for number, line in enumerate(_lines(path, start), 1):
        try:
            yield msgspec.json.decode(line, type=_Credit)
        except msgspec.DecodeError as error:
            if not _is_unfinished(line):
                raise InvalidInputError(f"{path}, line {number}: {error}") from None


def _is_unfinished(credit: bytes) -> bool:
    """Whether a job is still writing this line, or was killed while it did."""
    credit = credit.strip()
    return b'{"id":'.startswith(credit[:6]) and b"]]}" not in credit[-8:]


def _beside(path: Path, name: str) -> Path:
    return path.with_name(f"{path.stem}.{name}{path.suffix}")


def _lines(path: Path, start: int) -> Iterator[bytes]:
    if path.exists():
        with path.open("rb") as file:
            file.seek(start)
            yield from file


@contextlib.contextmanager
def _appending(path: Path) -> Iterator[io.BufferedRandom]:
    """Writes all or nothing, from the start of a line even if a job was killed in one."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("a+b") as file:
            if size:
                file.seek(-1, os.SEEK_END)
                file.write(b"" if file.read() == b"\n" else b"\n")
            yield file
    except BaseException:
        with contextlib.suppress(OSError):
            os.truncate(path, size)
        raise


def _start_of_last(path: Path, wanted: Callable[[bytes], bool]) -> int:
    """Where a file's last run of wanted lines starts. A final half line always belongs to it."""
    if not (path.exists() and path.stat().st_size):
        return 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as lines:
        end = lines.rfind(b"\n") + 1
        while end and wanted(lines[(start := lines.rfind(b"\n", 0, end - 1) + 1) : end]):
            end = start
        return end
