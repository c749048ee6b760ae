"""Calls and answers as the raw arrays of RunPacked, in both directions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from casi.plugins.calls import Answers, Calls, CandidateTable, PoolCalls
from casi.plugins.messages import read_refusal
from casi.v1 import evaluator_pb2 as pb

Item = TypeVar("Item", str, bytes)


def write_calls(batch: Sequence[Calls], version: str) -> bytes:
    request = pb.RunPackedRequest(version=version)
    texts: dict[str, int] = {}
    payloads: dict[bytes, int] = {}
    for calls in batch:
        table = calls.candidates if isinstance(calls, PoolCalls) else calls
        message = request.calls.add(
            query=table.query,
            context=table.context,
            keys=table.packed_keys,
            values=_raw(table.values, "<f8"),
            text_indexes=_indexes(table.texts, texts),
            payload_indexes=_indexes(table.payloads, payloads),
        )
        if isinstance(calls, PoolCalls):
            message.sizes = _raw(calls.sizes, "<u4")
            # There are no more candidates than scores.
            message.wide_rows = len(calls.rank_scores) > 2**16 and len(table) > 2**16
            message.rows = _raw(calls.rows, "<u4" if message.wide_rows else "<u2")
            message.rank_scores = _raw(calls.rank_scores, "<f8")
            message.fused = calls.fused
    request.texts.extend(texts)
    request.payloads.extend(payloads)
    return request.SerializeToString()


def read_calls(request: pb.RunPackedRequest) -> list[Calls]:
    texts, payloads = request.texts[:], request.payloads[:]
    batch: list[Calls] = []
    for message in request.calls:
        values = np.frombuffer(message.values, "<f8")
        table = CandidateTable(
            message.query,
            dict(message.context),
            message.keys,
            values if len(values) else None,
            _column(message.text_indexes, texts),
            _column(message.payload_indexes, payloads),
        )
        if message.sizes:
            sizes = np.frombuffer(message.sizes, "<u4")
            rows = np.frombuffer(message.rows, "<u4" if message.wide_rows else "<u2")
            rank_scores = np.frombuffer(message.rank_scores, "<f8")
            batch.append(PoolCalls(table, sizes, rows, rank_scores, message.fused))
        else:
            batch.append(table)
    return batch


def write_answers(answers: Answers, declaration: pb.Declaration) -> pb.RunPackedResponse:
    return pb.RunPackedResponse(
        declaration=declaration,
        numbers=_raw(answers.numbers, "<f8"),
        width=answers.numbers.shape[1],
        errors=answers.errors,
        try_later={
            row: pb.TryLater(
                retry_after_seconds=each.retry_after, reason=each.reason, alone=each.alone
            )
            for row, each in answers.deferred.items()
        },
        retriable=answers.retriable,
    )


def read_answers(response: pb.RunPackedResponse, count: int) -> Answers:
    """Raises a `ValueError`, worded to follow the plug-in's name, unless there are `count`."""
    numbers, width = response.numbers, response.width
    errors = dict(response.errors)
    deferred = {row: read_refusal(refusal) for row, refusal in response.try_later.items()}
    if width < 2 or len(numbers) != 8 * count * width or max([-1, *errors, *deferred]) >= count:
        raise ValueError(f"returned answers that do not fit a batch of {count}")
    rows = np.frombuffer(numbers, "<f8").reshape(count, width).copy()
    retriable = frozenset(response.retriable).intersection(errors)
    return Answers(rows, errors, deferred, retriable, response.seconds)


def _raw(array: NDArray[Any] | None, dtype: str) -> bytes:
    return b"" if array is None else array.astype(dtype, copy=False).tobytes()


def _indexes(column: Sequence[Item] | None, distinct: dict[Item, int]) -> bytes:
    """Where each item is in `distinct`, to which the new ones are added."""
    if column is None:
        return b""
    return _raw(np.array([distinct.setdefault(item, len(distinct)) for item in column]), "<u4")


def _column(indexes: bytes, distinct: list[Item]) -> list[Item] | None:
    return [distinct[index] for index in np.frombuffer(indexes, "<u4").tolist()] or None
