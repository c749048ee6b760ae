"""Evaluator calls and their answers, as arrays: what the server and a plug-in exchange."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True, eq=False)
class CandidateTable:
    """Candidates that share a query and a context, in columns. For a scorer, each is one call.

    A column that was left out is None. A key can repeat, since rollouts may disagree about it.
    """

    query: str
    context: Mapping[str, str]
    packed_keys: bytes
    """Each key in UTF-8, followed by a zero byte."""
    values: NDArray[np.float64] | None = None
    texts: Sequence[str] | None = None
    payloads: Sequence[bytes] | None = None

    def __len__(self) -> int:
        return self.packed_keys.count(0)


@dataclass(frozen=True, slots=True, eq=False)
class PoolCalls:
    """Pools over one table, end to end. Each is one call, is not empty, and has its best first."""

    candidates: CandidateTable
    sizes: NDArray[np.integer]
    rows: NDArray[np.integer]
    """Indexes into the table, each of whose candidates is in some pool."""
    rank_scores: NDArray[np.float64]
    """One for each of `rows` if `fused`, and otherwise one for each candidate of the table."""
    fused: bool
    """Whether a candidate's score can differ from pool to pool."""

    def __len__(self) -> int:
        return len(self.sizes)


Calls = PoolCalls | CandidateTable
"""Part of a batch. A batch is a sequence of one of these two kinds."""


@dataclass(frozen=True, slots=True, eq=False)
class Answers:
    """What a batch of calls came to, in order. Whether a number is usable is not yet judged."""

    numbers: NDArray[np.float64]
    """A row for each call.

    A scorer's row is `[rank_score, value]`, with 0 for what it does not provide. A pool's is
    `[total, has_gains, gains...]`, where `has_gains` is 1 or 0, and the gains are in pool order.
    Candidates past the end of the row gain 0, so the rows are no wider than the last gain needs.
    """
    errors: Mapping[int, str] = field(default_factory=dict)
    """Why a call failed, by its row, which is then ignored. The words follow the plug-in's name."""
    deferred: Mapping[int, float | None] = field(default_factory=dict)
    """The calls that were turned away unanswered, with the seconds to wait if those were stated."""
