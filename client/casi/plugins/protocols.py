"""What a plug-in looks like. It need not inherit from these, nor import casi."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Collection, Iterable, Mapping
from typing import Protocol

from numpy.typing import ArrayLike

from casi.errors import CasiError
from casi.pools import Candidate, Pool, PoolTable

PoolAnswer = float | Mapping[str, float] | Exception
ScoreAnswer = float | tuple[float, float] | Mapping[str, float] | Exception

DEFAULT_TOLERANCE = 1e-6

LONGEST_WAIT_SECONDS = 600.0  # asking is free, and a quota may have been raised meanwhile


class TryLater(Exception):
    """Turns calls away, as a rate limit does. Raise it for a batch, or return it for one item.

    They are not charged, and are sent again after `retry_after` seconds, or after a back-off.
    All other calls wait too, unless these are to wait `alone`. If the refusals go on, the groups'
    errors give the `reason`.
    """

    def __init__(
        self, retry_after: float | None = None, reason: str = "", alone: bool = False
    ) -> None:
        super().__init__(retry_after, reason, alone)
        seconds = math.nan if retry_after is None else float(retry_after)
        self.retry_after = 1.0 if alone else None
        if math.isfinite(seconds):
            self.retry_after = min(max(seconds, 0.0), LONGEST_WAIT_SECONDS)
        self.reason = str(reason)
        self.alone = bool(alone)


class TryAgain(CasiError):
    """A call was made, but failed in a way that may pass, as when a request times out.

    Raise it for a batch, or return it for one item. Each of three tries is charged.
    """


class Evaluator(Protocol):
    """A frozen downstream system.

    It may also declare `name`, `depth`, `tolerance`, `uses_query`, `uses_context`, `cache_ttl`,
    `max_batch_size`, `operating_settings` and `secret_settings`.
    """

    @property
    def version(self) -> str:
        """Part of every cache key."""

    def evaluate(self, pools: list[Pool]) -> Iterable[PoolAnswer] | Awaitable[Iterable[PoolAnswer]]:
        """For each pool: its total, gains by key (omitted keys gain 0), or an exception."""


class TableEvaluator(Protocol):
    """An evaluator written in NumPy or torch, which takes many pools as one table."""

    @property
    def version(self) -> str:
        """Part of every cache key."""

    def evaluate_table(self, table: PoolTable) -> ArrayLike | Awaitable[ArrayLike]:
        """Totals of shape (pools,), or gains shaped like `table.rows`, whose padding is ignored."""


class Scorer(Protocol):
    """A model of single candidates, which feeds the built-in evaluator.

    It may also declare whatever an evaluator may, except `depth`.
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
