"""A group as the service takes it: plain types, whatever brought it."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass

from casi import limits
from casi.credit.snapshot import Snapshot
from casi.errors import InvalidInputError
from casi.options import Options

DEFAULT_RUN = "default"


class Mode(enum.Enum):
    ASSIGN = enum.auto()
    VALUES = enum.auto()
    PLAN = enum.auto()
    COST = enum.auto()
    """As `PLAN`, as if nothing were cached."""
    CACHED = enum.auto()
    """As `ASSIGN`, from the cache alone."""
    POOLS = enum.auto()

    @property
    def gives_advantages(self) -> bool:
        return self in (Mode.ASSIGN, Mode.CACHED)

    @property
    def gives_calls(self) -> bool:
        return self in (Mode.PLAN, Mode.COST)


@dataclass(slots=True, eq=False, repr=False)  # so that no log can quote its texts
class Request:
    token: str
    size: int
    """In bytes, as it arrived."""
    run: str
    stream: object
    """Groups of one stream get a user's evaluator in order, and streams share it."""
    mode: Mode
    id: str
    query: str
    context: Mapping[str, str]
    options: Options
    # One for each rollout:
    snapshots: list[Snapshot]
    fingerprints: list[bytes]
    advantages: list[float]
    rewards: list[float | None]
    contexts: list[Mapping[str, str]]


def read_run(name: str) -> str:
    check_range("the characters of a run's name", len(name), 0, limits.MAX_LABEL_LENGTH)
    return name or DEFAULT_RUN


def check_range(what: str, number: int, least: int, most: int) -> None:
    if not least <= number <= most:
        raise InvalidInputError(f"{what} must be from {least} to the limit of {most}, not {number}")
