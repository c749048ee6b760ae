"""Evaluator calls and their answers, as arrays: what the server and a plug-in exchange."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from casi.plugins.protocols import TryLater

SCORE_COLUMNS = ("rank_score", "value")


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

    def keys(self) -> list[str]:
        return self.packed_keys.decode().split("\0")[:-1]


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

    def row_scores(self) -> NDArray[np.float64]:
        """The score of each of `rows`."""
        return self.rank_scores if self.fused else self.rank_scores.take(self.rows)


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
    deferred: Mapping[int, TryLater] = field(default_factory=dict)
    """The calls that were turned away, and so not made."""
    retriable: frozenset[int] = frozenset()
    """The rows of `errors` that may succeed if they are made again."""
    seconds: float = 0.0
    """How long the batch was worked on, without its wait for a turn."""


def turned_away(count: int, refusal: TryLater) -> Answers:
    return Answers(np.zeros((count, 2)), deferred=dict.fromkeys(range(count), refusal))


def join_answers(parts: Sequence[Answers]) -> Answers:
    """The answers to several batches, as those to one."""
    if len(parts) == 1:
        return parts[0]
    shapes = np.array([part.numbers.shape for part in parts])
    numbers = np.zeros((shapes[:, 0].sum(), shapes[:, 1].max()))
    errors: dict[int, str] = {}
    deferred: dict[int, TryLater] = {}
    retriable: frozenset[int] = frozenset()
    start = 0
    for part, (count, width) in zip(parts, shapes.tolist(), strict=True):
        numbers[start : start + count, :width] = part.numbers
        errors |= {start + row: error for row, error in part.errors.items()}
        deferred |= {start + row: refusal for row, refusal in part.deferred.items()}
        retriable |= {start + row for row in part.retriable}
        start += count
    return Answers(numbers, errors, deferred, retriable, sum(part.seconds for part in parts))


def pool_rows(outcomes: Sequence[float | list[float]] | NDArray[np.float64]) -> NDArray[np.float64]:
    """`Answers.numbers`, from each pool's total or list of gains, or from an array of gains."""
    if isinstance(outcomes, np.ndarray):
        rows = np.column_stack([np.zeros(len(outcomes)), np.ones(len(outcomes)), outcomes])
    else:
        lists = [[0.0, 1.0, *each] if isinstance(each, list) else [each, 0.0] for each in outcomes]
        lengths = np.fromiter(map(len, lists), np.intp, len(lists))
        rows = np.zeros((len(lists), lengths.max(initial=2)))
        given = np.fromiter(itertools.chain.from_iterable(lists), float)
        rows[np.arange(rows.shape[1]) < lengths[:, None]] = given
    if rows.shape[1] > 2:
        # Added from left to right, since `sum` would round by the width, which other pools set.
        with np.errstate(all="ignore"):
            rows[:, 0] += rows[:, 2:].cumsum(axis=1)[:, -1]
    return rows
