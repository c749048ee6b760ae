"""Subset values that the user trusts, such as those of full replays."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

from casi.audit.games import Floats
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
        return cls(dict(replays))

    def take(self, group: Group) -> list[Floats | None]:
        """For each rollout, the median of each subset's value over the replays, if it has any."""
        replays = self.replays.get(group.id, [])
        found: list[list[Floats]] = [[] for _ in group.rollouts]
        for place, tables in replays:
            try:
                self._check(group, tables)
            except InvalidInputError as error:
                raise InvalidInputError(f"{place}, group {group.id!r:.80}: {error}") from None
            for each, table in zip(found, tables, strict=True):
                each += [] if table is None else [table]
        if replays:
            self.used.add(group.id)
        return [np.median(each, axis=0) if each else None for each in found]

    def _check(self, group: Group, tables: list[Floats | None]) -> None:
        if group.id in self.used:
            raise InvalidInputError("several groups have this id; give each its own")
        if len(tables) != len(group.rollouts):
            raise InvalidInputError(f"{len(tables)} rollouts, but it has {len(group.rollouts)}")
        for index, (rollout, table) in enumerate(zip(group.rollouts, tables, strict=True)):
            if table is not None and len(table) != 2 ** (m := len(rollout.actions)):
                raise InvalidInputError(
                    f"rollout {index} has {m} actions, so {2**m} subset_values, not {len(table)}"
                )


def _parse(line: str, place: str) -> tuple[str, list[Floats | None]]:
    try:
        replay = msgspec.json.decode(line, type=_Replay)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{place}: {error}") from None
    tables = [rollout.subset_values for rollout in replay.rollouts]
    return str(replay.id), [None if table is None else np.array(table) for table in tables]
