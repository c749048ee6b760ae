"""What a plug-in looks like. It need not inherit from these, nor import casi."""

from __future__ import annotations

from collections.abc import Awaitable, Collection, Iterable, Mapping
from typing import Protocol

from casi.pools import Candidate, Pool

PoolAnswer = float | Mapping[str, float] | Exception
ScoreAnswer = float | tuple[float, float] | Mapping[str, float] | Exception


class Evaluator(Protocol):
    """A frozen downstream system.

    It may also declare `name`, `depth`, `tolerance`, `uses_query`, `uses_context` and
    `max_batch_size`.
    """

    @property
    def version(self) -> str:
        """Part of every cache key."""

    def evaluate(self, pools: list[Pool]) -> Iterable[PoolAnswer] | Awaitable[Iterable[PoolAnswer]]:
        """For each pool: its total, gains by key (omitted keys gain 0), or an exception."""


class Scorer(Protocol):
    """A model of single candidates, which feeds the built-in evaluator.

    It may also declare `name`, `tolerance`, `uses_query`, `uses_context` and `max_batch_size`.
    """

    @property
    def version(self) -> str:
        """Part of every cache key."""

    @property
    def provides(self) -> str | Collection[str]:
        """Which it gives: "rank_score", "value" or both."""

    def score(
        self, candidates: list[Candidate]
    ) -> Iterable[ScoreAnswer] | Awaitable[Iterable[ScoreAnswer]]:
        """For each candidate: a number, `(rank_score, value)`, those by name, or an exception."""
