"""What a user's evaluator or scorer is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True, eq=False)
class Pool:
    """The merged candidates of a subset of actions, best first. Never empty.

    `rank_scores` are the fused scores. A column that the rollout left out is None, and a candidate
    with no text or payload of its own has an empty one.
    """

    query: str
    context: Mapping[str, str]
    keys: Sequence[str]
    rank_scores: NDArray[np.float64]
    values: NDArray[np.float64] | None = None
    texts: Sequence[str] | None = None
    payloads: Sequence[bytes] | None = None


@dataclass(frozen=True, slots=True, eq=False)
class PoolTable:
    """Many pools at once, as indexes into the columns of the candidates that they share.

    `rows` and `rank_scores` have the shape (pools, longest). Each pool has its best first, and is
    padded with -1 and -inf. A key can repeat in the columns, but never within a pool.
    """

    query: str
    context: Mapping[str, str]
    keys: Sequence[str]
    rows: NDArray[np.intp]
    rank_scores: NDArray[np.float64]
    values: NDArray[np.float64] | None = None
    texts: Sequence[str] | None = None
    payloads: Sequence[bytes] | None = None

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True, slots=True)
class Candidate:
    """One candidate for a scorer, with the query that it was retrieved for."""

    query: str
    context: Mapping[str, str]
    key: str
    text: str | None = None
    payload: bytes | None = None
