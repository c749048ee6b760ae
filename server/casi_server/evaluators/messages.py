"""The server's side of evaluator.proto: questions out, checked answers in."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from casi import limits
from casi.v1 import evaluator_pb2 as pb
from casi.wire.framing import frame
from casi_server.evaluators.hosts import Failure
from casi_server.evaluators.questions import Identity, Question, Source

ROW_BYTES = 12  # an index and a score
_FIELD_BYTES = 5  # at most, for a tag and a length
_CANDIDATE_BYTES = 8 + 3 * _FIELD_BYTES
_MAX_ERROR_LENGTH = 1000


def method_of(identity: Identity) -> str:
    return "Score" if identity.provides else "Evaluate"


def heading_bytes(source: Source) -> int:
    """The most that a source takes on the wire before any candidate."""
    heading = [source.query, *source.context, *source.context.values()]
    return sum(len(text.encode()) + 2 * _FIELD_BYTES for text in heading) + 64


def candidate_bytes(source: Source) -> NDArray[np.int64]:
    """The most that each of its candidates takes."""
    sizes = np.full(len(source.keys), _CANDIDATE_BYTES)
    for column in (source.keys, source.texts):
        if column:
            sizes += np.fromiter(map(len, map(str.encode, column)), np.int64, len(column))
    if source.payloads:
        sizes += np.fromiter(map(len, source.payloads), np.int64, len(sizes))
    return sizes


def table_bytes(source: Source) -> int:
    """A looser bound on all of them, which is quicker to find."""
    characters = len("".join(source.keys)) + sum(map(len, source.texts or ()))
    payloads = sum(map(len, source.payloads or ()))
    return 4 * characters + payloads + _CANDIDATE_BYTES * len(source.keys)


def encode(questions: Sequence[Question], identity: Identity) -> bytes:
    """One rollout's part of a request. It carries only the candidates that are asked about."""
    source = questions[0].source
    rows = np.concatenate([question.rows for question in questions])
    if identity.provides:
        return frame(pb.ScoreRequest.ROLLOUTS_FIELD_NUMBER, _candidates(source, rows, identity))
    used = np.bincount(rows, minlength=len(source.keys)) > 0
    if not used.all():
        rows = (np.cumsum(used) - 1).take(rows)
    scores = np.concatenate([question.rank_scores for question in questions], dtype="<f8")
    return frame(
        pb.EvaluateRequest.ROLLOUTS_FIELD_NUMBER,
        pb.Pools(sizes=[len(question.rows) for question in questions]).SerializeToString(),
        frame(pb.Pools.CANDIDATES_FIELD_NUMBER, _candidates(source, used.nonzero()[0], identity)),
        frame(pb.Pools.ROWS_FIELD_NUMBER, rows.astype("<u4").tobytes()),
        frame(pb.Pools.RANK_SCORES_FIELD_NUMBER, scores.tobytes()),
    )


def _candidates(source: Source, rows: NDArray[np.integer], identity: Identity) -> bytes:
    """Whatever is not in the cache key stays out, so that no answer can depend on it."""
    chosen = rows.tolist()

    def take(column: list[Any] | None) -> list[Any] | None:
        return column and [column[row] for row in chosen]

    message = pb.Candidates(
        query=source.query if identity.uses_query else "",
        context=source.context if identity.uses_context else None,
        keys=take(source.keys),
        texts=take(source.texts),
        payloads=take(source.payloads),
    ).SerializeToString()
    if source.values is None or identity.provides:
        return message
    values = source.values.take(rows).astype("<f8", copy=False)
    return message + frame(pb.Candidates.VALUES_FIELD_NUMBER, values.tobytes())


def parse(reply: bytes, identity: Identity) -> pb.EvaluateResponse | pb.ScoreResponse:
    try:
        return (pb.ScoreResponse if identity.provides else pb.EvaluateResponse).FromString(reply)
    except DecodeError:
        raise Failure("sent a reply that does not follow evaluator.proto", "invalid") from None


def check(
    answers: Sequence[Any], questions: Sequence[Question], identity: Identity
) -> list[list[float] | Failure]:
    """`[total]`, `[total, leading gains...]` or `[rank_score, value]` for each question."""
    if len(answers) != len(questions):
        raise Failure(f"returned {len(answers)} answers for a batch of {len(questions)}", "invalid")
    if identity.provides:
        return list(map(_scores, answers, itertools.repeat(identity.provides)))
    return list(map(_pool_value, answers, questions))


def _pool_value(answer: pb.Answer, question: Question) -> list[float] | Failure:
    match answer.WhichOneof("outcome"):
        case "total":
            numbers = [answer.total]
            return _unusable(numbers) or numbers
        case "gains":
            gains = answer.gains.values[:] or [0.0]
            if len(gains) > len(question.rows):
                message = f"returned {len(gains)} gains for a pool of {len(question.rows)}"
                return Failure(message, "invalid")
            numbers = [sum(gains), *gains]
            return _unusable(numbers) or numbers
        case "error":
            return Failure(f"failed: {answer.error[:_MAX_ERROR_LENGTH]}", "error")
    return Failure("returned an answer with no total, gains or error", "invalid")


def _scores(answer: pb.Score, provides: frozenset[str]) -> list[float] | Failure:
    if answer.HasField("error"):
        return Failure(f"failed: {answer.error[:_MAX_ERROR_LENGTH]}", "error")
    given = {name: getattr(answer, name) for name in provides if answer.HasField(name)}  # type: ignore[arg-type]
    if len(given) < len(provides):
        return Failure(f"returned no {min(provides - given.keys())}", "invalid")
    numbers = [given.get("rank_score", np.nan), given.get("value", np.nan)]
    return _unusable(list(given.values())) or numbers


def _unusable(numbers: list[float]) -> Failure | None:
    if not sum(map(abs, numbers)) <= limits.MAX_MAGNITUDE:  # written so that NaN is caught
        for number in numbers:
            if not abs(number) <= limits.MAX_MAGNITUDE:
                limit = f"finite and at most {limits.MAX_MAGNITUDE:g} in magnitude"
                shown = "NaN" if number != number else number
                return Failure(f"returned {shown}, but numbers must be {limit}", "invalid")
    return None
