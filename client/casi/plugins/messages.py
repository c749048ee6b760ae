"""Calls and answers as the messages of Evaluate and Score, for remotes in other languages.

A reply that cannot be read raises a `ValueError`, worded to follow the evaluator's name.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from casi.plugins.calls import (
    SCORE_COLUMNS,
    Answers,
    Calls,
    CandidateTable,
    PoolCalls,
    pool_rows,
)
from casi.plugins.protocols import TryLater
from casi.plugins.redaction import MAX_MESSAGE_LENGTH
from casi.v1 import evaluator_pb2 as pb
from casi.wire.framing import frame


def write_calls(batch: Sequence[Calls]) -> bytes:
    """An EvaluateRequest or a ScoreRequest, which number their one field alike."""
    field = pb.EvaluateRequest.ROLLOUTS_FIELD_NUMBER
    return b"".join(
        frame(field, _write_pools(calls) if isinstance(calls, PoolCalls) else _write_table(calls))
        for calls in batch
    )


def _write_pools(calls: PoolCalls) -> bytes:
    return b"".join(
        [
            pb.Pools(sizes=calls.sizes.tolist()).SerializeToString(),
            frame(pb.Pools.CANDIDATES_FIELD_NUMBER, _write_table(calls.candidates)),
            frame(pb.Pools.ROWS_FIELD_NUMBER, calls.rows.astype("<u4").tobytes()),
            frame(pb.Pools.RANK_SCORES_FIELD_NUMBER, calls.row_scores().astype("<f8").tobytes()),
        ]
    )


def _write_table(table: CandidateTable) -> bytes:
    return pb.Candidates(
        query=table.query,
        context=table.context,
        keys=table.keys(),
        values=None if table.values is None else table.values.tolist(),
        texts=table.texts,
        payloads=table.payloads,
    ).SerializeToString()


def read_values(response: pb.EvaluateResponse, batch: Sequence[Any]) -> Answers:
    sizes = [size for calls in batch for size in calls.sizes.tolist()]
    errors, deferred, retriable = _read_exceptions(response.answers, len(sizes))
    outcomes: list[float | list[float]] = []
    for row, (answer, size) in enumerate(zip(response.answers, sizes, strict=True)):
        kind = answer.WhichOneof("outcome")
        if kind is None:
            errors[row] = "returned an answer with no total, gains or error"
        elif kind == "gains" and len(answer.gains.values) > size:
            errors[row] = f"returned {len(answer.gains.values)} gains for a pool of {size}"
        usable = kind == "gains" and row not in errors
        outcomes.append(answer.gains.values[:] if usable else answer.total)
    return Answers(pool_rows(outcomes), errors, deferred, retriable)


def read_scores(response: pb.ScoreResponse, count: int) -> Answers:
    errors, deferred, retriable = _read_exceptions(response.answers, count)
    numbers = np.zeros((count, 2))
    name: Any
    for column, name in enumerate(SCORE_COLUMNS):
        if getattr(response.declaration, f"provides_{name}"):
            numbers[:, column] = [getattr(answer, name) for answer in response.answers]
            for row in np.flatnonzero(numbers[:, column] == 0).tolist():
                if not (response.answers[row].HasField(name) or row in deferred):
                    errors.setdefault(row, f"returned no {name}")
    return Answers(numbers, errors, deferred, retriable)


def read_refusal(message: pb.TryLater) -> TryLater:
    seconds = message.retry_after_seconds if message.HasField("retry_after_seconds") else None
    return TryLater(seconds, message.reason[:MAX_MESSAGE_LENGTH], message.alone)


def _read_exceptions(
    messages: Sequence[pb.Answer | pb.Score], count: int
) -> tuple[dict[int, str], dict[int, TryLater], frozenset[int]]:
    if len(messages) != count:
        raise ValueError(f"returned {len(messages)} answers for a batch of {count}")
    errors, deferred = {}, {}
    for row, message in enumerate(messages):
        if message.HasField("error"):
            errors[row] = f"failed: {message.error[: 2 * MAX_MESSAGE_LENGTH]}"
        elif message.HasField("try_later"):
            deferred[row] = read_refusal(message.try_later)
    return errors, deferred, frozenset(row for row in errors if messages[row].retriable)
