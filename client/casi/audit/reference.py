"""Subset values that the user trusts, such as those of full replays."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

from casi.audit.games import Floats
from casi.audit.passes import Case
from casi.errors import InvalidInputError
from casi.files.opening import FilePath, file_name, open_text
from casi.groups import Group


class _Rollout(msgspec.Struct):
    subset_values: list[float] | None


class _Replay(msgspec.Struct):
    """Other fields are ignored, so that the output of `casi assign --json` will do."""

    id: str | int
    rollouts: list[_Rollout]


@dataclass
class Reference:
    replays: dict[str, list[tuple[str, list[Floats | None]]]]
    """By group id: where each replay stands, and its subset values for each rollout."""
    used: set[str] = field(default_factory=set)

    @classmethod
    def read(cls, paths: Sequence[FilePath]) -> Reference:
        replays = defaultdict(list)
        for path in paths:
            with open_text(path) as (text, _):
                for number, line in enumerate(text, 1):
                    if not line.isspace():
                        place = f"{file_name(path)}, line {number}"
                        id, tables = _parse(line, place)
                        replays[id].append((place, tables))
        if paths and not replays:
            raise InvalidInputError(f"{file_name(paths[0])}: has no reference values")
        return cls(dict(replays))

    def attach(self, cases: list[Case], errors: list[str]) -> list[Case]:
        """Gives each case its reference. One that it does not fit is left out, with an error."""
        fitting = []
        for case in cases:
            try:
                case.reference = self._medians(case.group)
                fitting.append(case)
            except InvalidInputError as error:
                errors.append(f"{case.place}: {error}")
        return fitting

    def _medians(self, group: Group) -> dict[int, Floats]:
        if group.id not in self.replays:
            return {}
        is_repeat = group.id in self.used
        self.used.add(group.id)
        found = defaultdict(list)
        for place, tables in self.replays[group.id]:
            if is_repeat:
                raise InvalidInputError(f"{place} is ambiguous: several groups have this id")
            _check_shape(group, tables, place)
            for index, table in enumerate(tables):
                if table is not None:
                    found[index].append(table)
        return {index: np.median(tables, axis=0) for index, tables in found.items()}


def _check_shape(group: Group, tables: list[Floats | None], place: str) -> None:
    if len(tables) != len(group.rollouts):
        raise InvalidInputError(f"{place} has {len(tables)} rollouts, not {len(group.rollouts)}")
    for index, (rollout, table) in enumerate(zip(group.rollouts, tables, strict=True)):
        if table is not None and len(table) != (size := 2 ** len(rollout.actions)):
            raise InvalidInputError(
                f"{place}: rollout {index} needs {size} subset_values, not {len(table)}"
            )


def _parse(line: str, place: str) -> tuple[str, list[Floats | None]]:
    try:
        replay = msgspec.json.decode(line, type=_Replay)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"{place}: {error}") from None
    tables = [rollout.subset_values for rollout in replay.rollouts]
    return str(replay.id), [None if table is None else np.array(table) for table in tables]
