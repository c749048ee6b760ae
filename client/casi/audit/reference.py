"""Subset values that the user trusts, such as those of full replays."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from casi.credit.subsets import Floats
from casi.errors import InvalidInputError
from casi.files.opening import FilePath, file_name, open_text
from casi.groups import Group


class _ReplayedRollout(msgspec.Struct):
    subset_values: list[float] | None


class _Replay(msgspec.Struct):
    """Other fields are ignored, so that the output of `casi assign --json` will do."""

    id: str | int
    rollouts: list[_ReplayedRollout]


class Reference:
    def __init__(self, paths: Sequence[FilePath]) -> None:
        self._replays = defaultdict(list)
        for path in paths:
            for place, replay in _read(path):
                self._replays[str(replay.id)].append((place, replay.rollouts))
        if paths and not self._replays:
            raise InvalidInputError(f"{file_name(paths[0])}: has no reference values")
        self.unused = set(self._replays)

    def medians(self, group: Group) -> dict[int, Floats]:
        """By rollout, each subset's median over the group's replays. Refuses one that differs."""
        found, count = defaultdict(list), len(group.rollouts)
        is_repeat = group.id not in self.unused
        self.unused.discard(group.id)
        for place, rollouts in self._replays.get(group.id, ()):
            if is_repeat:
                raise InvalidInputError(f"{place} is ambiguous: several groups have this id")
            if len(rollouts) != count:
                raise InvalidInputError(f"{place} has {len(rollouts)} rollouts, not {count}")
            for index, rollout in enumerate(rollouts):
                if (table := rollout.subset_values) is None:
                    continue
                if len(table) != (size := 2 ** len(group.rollouts[index].actions)):
                    problem = f"rollout {index} needs {size} subset_values, not {len(table)}"
                    raise InvalidInputError(f"{place}: {problem}")
                found[index].append(table)
        return {index: np.median(tables, axis=0) for index, tables in found.items()}


def _read(path: FilePath) -> Iterator[tuple[str, _Replay]]:
    with open_text(path) as text:
        for number, line in enumerate(text, 1):
            place = f"{file_name(path)}, line {number}"
            try:
                if not line.isspace():
                    yield place, msgspec.json.decode(line, type=_Replay)
            except (ValueError, RecursionError) as error:
                raise InvalidInputError(f"{place}: {error}") from None
