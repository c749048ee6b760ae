"""What the loop is asked to do, and what it gives back."""

from __future__ import annotations

from dataclasses import dataclass

from casi.context.schedulers import SCHEDULERS
from casi.errors import InvalidInputError


@dataclass(frozen=True)
class Plan:
    """`rounds` answers, each written from the `k` passages that `scheduler` picks."""

    scheduler: str = "ascp"
    k: int = 5
    rounds: int = 5

    def __post_init__(self) -> None:
        if self.scheduler not in SCHEDULERS:
            raise InvalidInputError(
                f"scheduler must be one of {', '.join(SCHEDULERS)}, not {self.scheduler!r:.80}"
            )
        if self.k < 1 or self.rounds < 1:
            raise InvalidInputError("k and rounds must be at least 1")


@dataclass(frozen=True)
class Round:
    """One answer. Passages go by their ids."""

    answer: str
    offered: list[str]
    shares: list[float]
    """The probe's score for each passage offered. They sum to 1, or are all 0."""
    used: list[str]
    steered_from: list[str]
    """The set O, if decoding was steered."""
    seconds: float
