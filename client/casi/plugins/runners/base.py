"""What the server needs from the place where a user's evaluator or scorer runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from casi.errors import EvaluatorError
from casi.plugins.calls import Answers, Calls

Reason = Literal["error", "invalid", "timeout", "crash", "unavailable"]


@dataclass(frozen=True)
class EvaluatorInfo:
    """An evaluator or scorer, as far as its answers depend on it."""

    label: str
    """Goes in results, and changes whenever `digest` does."""
    name: str
    digest: bytes
    """Part of every cache key."""
    depth: int | None
    tolerance: float
    uses_query: bool
    uses_context: bool
    provides: frozenset[str] = frozenset()
    """A scorer's: "rank_score", "value" or both."""
    cacheable: bool = True
    """False for a live object with no version, whose answers are shared only within a group."""
    max_batch_size: int | None = field(default=None, compare=False)
    """Changes no answer, so it does not make this another evaluator."""


class BatchFailure(EvaluatorError):
    """A batch got no usable answer. The message follows the evaluator's name.

    `crowded` means that other batches were running, and one of those may be to blame.
    """

    def __init__(self, message: str, reason: Reason, *, crowded: bool = False) -> None:
        super().__init__(message)
        self.reason = reason
        self.crowded = crowded


class Runner(Protocol):
    slots: int
    """How many batches to keep sent."""

    @property
    def info(self) -> EvaluatorInfo:
        """The last that was seen."""

    async def identify(self) -> EvaluatorInfo:
        """Who is to serve groups that have just arrived. It does not keep its caller long."""

    async def ready(self) -> None:
        """Returns when a batch can be sent, or raises a `CasiError`. Nothing is charged before."""

    async def run(self, batch: Sequence[Calls], info: EvaluatorInfo) -> Answers:
        """An answer for each call, from the evaluator that `info` describes.

        Raises a `BatchFailure`, or `UnavailableError` if that evaluator has been replaced or is
        away through no fault of this batch.
        """


def timed_out(seconds: float, *, crowded: bool = False) -> BatchFailure:
    message = f"timed out after {seconds:g} s; raise --evaluator-timeout or lower --batch-size"
    return BatchFailure(message, "timeout", crowded=crowded)
