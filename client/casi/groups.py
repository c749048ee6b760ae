"""What a trainer sends.

These types only hold data. A group is checked and copied when it is sent, so that a bad one fails
in its own place in a stream.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any
from uuid import UUID

from numpy.typing import NDArray

from casi.options import Options


@dataclass(slots=True)
class Action:
    """One retrieval action and the candidates that it found, in columns of equal length.

    `key` is a label. In `keys`, an integer or a UUID stands for its string. A column is a list, an
    array or a tensor, and may be left out if nothing needs it.

    A `turn` is the actions that the policy wrote together, after it saw the results of all earlier
    turns. Turns count from 0, never fall, and are given for all of a rollout's actions or for none.
    """

    key: str = ""
    keys: Sequence[str | int | UUID] | NDArray[Any] = ()
    rank_scores: Sequence[float] | NDArray[Any] | None = None
    values: Sequence[float] | NDArray[Any] | None = None
    texts: Sequence[str | None] | NDArray[Any] | None = None
    payloads: Sequence[bytes | None] | None = None
    turn: int | None = None


@dataclass(slots=True)
class Rollout:
    """A snapshot and the trainer's advantage for it, which `Client.values` does not need.

    `context` is laid over the group's. A `reward` is compared with the value of all actions.
    """

    actions: Sequence[Action]
    advantage: float | None = None
    _: KW_ONLY
    context: Mapping[str, str] = field(default_factory=dict)
    reward: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.actions, Iterator):  # it would be empty when sent a second time
            self.actions = list(self.actions)


@dataclass(slots=True)
class Group:
    """The rollouts sampled for one prompt. `id` is a label, and may repeat."""

    rollouts: Sequence[Rollout]
    _: KW_ONLY
    id: str = ""
    query: str = ""
    context: Mapping[str, str] = field(default_factory=dict)
    options: Options = field(default_factory=Options)
