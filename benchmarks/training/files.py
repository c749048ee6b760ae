"""Reads a data set's JSON Lines, and keeps finished runs on disk so that none is run twice."""

import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

Line = TypeVar("Line")
Runs = dict[str, np.ndarray]
"""Each figure of a run, such as its `curve` of held-out rewards, with a first axis of seeds."""


def read_lines(path: Path, kind: type[Line]) -> list[Line]:
    lines = []
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    lines.append(msgspec.json.decode(line, type=kind))
            except msgspec.DecodeError as error:
                raise ValueError(f"{path.name}, line {number}: {error}") from None
    if not lines:
        raise ValueError(f"{path.name} is empty")
    return lines


class RunLog:
    """A line for each finished run and seed. Several processes may share one."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self._path = path

    def runs(self, name: str, seeds: Iterable[int], train: Callable[[int], dict]) -> Runs:
        """`train` is given each seed that has no line yet, and returns the run's figures."""
        lines = map(json.loads, self._path.read_text().splitlines())
        done = {line["seed"]: line["figures"] for line in lines if line["run"] == name}
        for seed in seeds:
            if seed not in done:
                print(f"training {name}, seed {seed}", file=sys.stderr)
                done[seed] = train(seed)
                with self._path.open("a") as file:
                    print(json.dumps({"run": name, "seed": seed, "figures": done[seed]}), file=file)
        figures = [done[seed] for seed in seeds]
        return {key: np.array([each[key] for each in figures]) for key in figures[0]}
