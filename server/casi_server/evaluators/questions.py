"""What the service asks of a user's evaluator or scorer, and who answers."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Source:
    """One rollout's distinct candidates. Its questions share it, and it is sent once a batch."""

    query: str
    context: dict[str, str]
    keys: list[str]
    values: NDArray[np.float64] | None
    texts: list[str] | None
    payloads: list[bytes] | None


@dataclass(slots=True, eq=False)
class Question:
    """One pool to value, or one candidate to score.

    `key` is its place in the store: a digest of `Identity.digest` and all that the evaluator sees.
    `rows` index the source, in pool order and cut to depth, and `rank_scores` are those rows'.
    """

    key: bytes
    source: Source
    rows: NDArray[np.integer]
    rank_scores: NDArray[np.float64]


@dataclass(frozen=True)
class Identity:
    """An evaluator or scorer, as far as its answers depend on it.

    `label` goes in results, and changes whenever `digest` does. `name` labels metrics. `provides`
    is a scorer's: "rank_score", "value" or both.
    """

    label: str
    name: str
    digest: bytes
    depth: int | None
    tolerance: float
    uses_query: bool
    uses_context: bool
    provides: frozenset[str]
    max_batch_size: int | None = field(default=None, compare=False)
    """Changes no answer, so it does not make this another identity."""
