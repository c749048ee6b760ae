"""Calls and answers as the messages of Evaluate and Score, in both directions.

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

_FAILED = "failed: "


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


def read_calls(request: pb.EvaluateRequest | pb.ScoreRequest) -> list[Calls]:
    if isinstance(request, pb.ScoreRequest):
        return list(map(_read_table, request.rollouts))
    return [
        PoolCalls(
            _read_table(pools.candidates),
            np.array(pools.sizes, np.intp),
            np.array(pools.rows, np.intp),
            np.array(pools.rank_scores, float),
            fused=True,
        )
        for pools in request.rollouts
    ]


def _read_table(table: pb.Candidates) -> CandidateTable:
    return CandidateTable(
        table.query,
        dict(table.context),
        "\0".join([*table.keys, ""]).encode(),
        np.array(table.values, float) if table.values else None,
        table.texts[:] or None,
        table.payloads[:] or None,
    )


def write_values(
    answers: Answers, declaration: pb.Declaration, batch: Sequence[Any]
) -> pb.EvaluateResponse:
    response = pb.EvaluateResponse(declaration=declaration)
    for (total, has_gains, *gains), size in zip(
        answers.numbers.tolist(), _sizes(batch), strict=True
    ):
        if has_gains:
            response.answers.add(gains=pb.Gains(values=gains[:size]))
        else:
            response.answers.add(total=total)
    _write_exceptions(answers, response.answers)
    return response


def read_values(response: pb.EvaluateResponse, batch: Sequence[Any]) -> Answers:
    sizes = _sizes(batch)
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


def write_scores(answers: Answers, declaration: pb.Declaration) -> pb.ScoreResponse:
    response = pb.ScoreResponse(declaration=declaration)
    for rank_score, value in answers.numbers.tolist():
        response.answers.add(
            rank_score=rank_score if declaration.provides_rank_score else None,
            value=value if declaration.provides_value else None,
        )
    _write_exceptions(answers, response.answers)
    return response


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


def write_refusal(refusal: TryLater) -> pb.TryLater:
    return pb.TryLater(
        retry_after_seconds=refusal.retry_after, reason=refusal.reason, alone=refusal.alone
    )


def read_refusal(message: pb.TryLater) -> TryLater:
    seconds = message.retry_after_seconds if message.HasField("retry_after_seconds") else None
    return TryLater(seconds, message.reason[:MAX_MESSAGE_LENGTH], message.alone)


def _sizes(batch: Sequence[PoolCalls]) -> list[int]:
    return [size for calls in batch for size in calls.sizes.tolist()]


def _write_exceptions(answers: Answers, messages: Sequence[pb.Answer | pb.Score]) -> None:
    for row, error in answers.errors.items():
        messages[row].Clear()
        messages[row].error = error.removeprefix(_FAILED)
        messages[row].retriable = row in answers.retriable
    for row, refusal in answers.deferred.items():
        messages[row].Clear()
        messages[row].try_later.CopyFrom(write_refusal(refusal))


def _read_exceptions(
    messages: Sequence[pb.Answer | pb.Score], count: int
) -> tuple[dict[int, str], dict[int, TryLater], frozenset[int]]:
    if len(messages) != count:
        raise ValueError(f"returned {len(messages)} answers for a batch of {count}")
    errors, deferred = {}, {}
    for row, message in enumerate(messages):
        if message.HasField("error"):
            errors[row] = _FAILED + message.error[: 2 * MAX_MESSAGE_LENGTH]
        elif message.HasField("try_later"):
            deferred[row] = read_refusal(message.try_later)
    return errors, deferred, frozenset(row for row in errors if messages[row].retriable)
