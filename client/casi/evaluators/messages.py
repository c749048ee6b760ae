"""A plug-in's side of evaluator.proto. Whether the numbers are usable is the server's to judge."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from casi.errors import CasiError
from casi.evaluators.failures import explain
from casi.pools import Candidate, Pool
from casi.v1 import evaluator_pb2 as pb

Answerer = Callable[[list[Any]], list[Any]]

_PLAIN_NUMBERS = frozenset({float, int, np.float64, np.float32})


def evaluate(
    request: pb.EvaluateRequest, declaration: pb.Declaration, answerer: Answerer
) -> pb.EvaluateResponse:
    pools: list[Pool] = []
    # A plug-in may reorder its pool's list of keys, so gains are placed by a list it never sees.
    places: list[tuple[list[str], slice]] = []
    for rollout in request.rollouts:
        table, rows = rollout.candidates, np.array(rollout.rows, np.intp)
        query, context = table.query, dict(table.context)
        keys, texts, payloads = (_take(c, rows) for c in (table.keys, table.texts, table.payloads))
        rank_scores = np.array(rollout.rank_scores, np.float64)
        values = np.array(table.values, np.float64)[rows] if table.values else None
        for bounds in itertools.pairwise(itertools.accumulate(rollout.sizes, initial=0)):
            part = slice(*bounds)
            places.append((keys, part))
            pools.append(
                Pool(
                    query,
                    context.copy(),
                    keys[part],
                    rank_scores[part],
                    None if values is None else values[part],
                    texts[part] or None,
                    payloads[part] or None,
                )
            )
    response = pb.EvaluateResponse(declaration=declaration)
    for answer, place in zip(_answers(answerer, pools), places, strict=True):
        _record(response.answers.add(), _set_outcome, answer, *place)
    return response


def score(
    request: pb.ScoreRequest, declaration: pb.Declaration, answerer: Answerer
) -> pb.ScoreResponse:
    candidates = []
    for table in request.rollouts:
        query, context = table.query, dict(table.context)
        columns = itertools.zip_longest(table.keys, table.texts, table.payloads)
        candidates += [Candidate(query, context.copy(), *row) for row in columns]
    names = [name for name in ("rank_score", "value") if getattr(declaration, f"provides_{name}")]
    response = pb.ScoreResponse(declaration=declaration)
    for answer in _answers(answerer, candidates):
        _record(response.answers.add(), _set_scores, answer, names)
    return response


def _take(column: Sequence[Any], rows: np.ndarray[Any, Any]) -> list[Any]:
    return np.array(column[:], object).take(rows).tolist() if column else []


def _answers(answerer: Answerer, batch: list[Any]) -> list[Any]:
    count = len(batch)
    answers = answerer(batch)
    if len(answers) != count:
        raise CasiError(f"returned {len(answers)} answers for a batch of {count}")
    return answers


def _record(
    message: pb.Answer | pb.Score, fill: Callable[..., None], answer: Any, *details: Any
) -> None:
    if isinstance(answer, BaseException):
        message.error = explain(answer)
        return
    try:
        fill(message, answer, *details)
    except Exception as error:
        message.error = explain(error)


def _set_outcome(message: pb.Answer, answer: Any, keys: list[str], part: slice) -> None:
    if type(answer) in _PLAIN_NUMBERS:
        message.total = answer
    elif isinstance(answer, Mapping):
        message.gains.SetInParent()
        message.gains.values.extend(_gains(answer, keys, part))
    else:
        message.total = _number(answer, "a total, a dict of gains by key, or an exception")


def _gains(answer: Mapping[Any, Any], keys: list[str], part: slice) -> list[float]:
    gains = list(answer.values())
    if not _PLAIN_NUMBERS.issuperset(map(type, gains)):
        gains = [_number(gain, "a gain") for gain in gains]
    leading = keys[part.start : min(part.start + len(gains), part.stop)]
    return gains if list(answer) == leading else _in_pool_order(answer, gains, keys[part])


def _in_pool_order(named: Iterable[Any], gains: list[float], keys: list[str]) -> list[float]:
    positions = dict(zip(keys, itertools.count()))
    ordered = [0.0] * len(keys)
    end = 0
    for key, gain in zip(named, gains, strict=True):
        position = positions.get(key)
        if position is None and isinstance(key, numbers.Integral):
            position = positions.get(str(key))
        if position is None:
            raise CasiError(f"returned a gain for an unknown key, {key!r}: it is not in the pool")
        ordered[position] += float(gain)
        end = max(end, position + 1)
    return ordered[:end]


def _set_scores(message: pb.Score, answer: Any, names: list[str]) -> None:
    if isinstance(answer, Mapping):
        if answer.keys() != set(names):
            raise CasiError(f"returned {list(answer)}, but it provides {names}")
        scores = [answer[name] for name in names]
    elif isinstance(answer, list | tuple) or getattr(answer, "ndim", False):
        scores = list(answer)
    else:
        scores = [answer] * len(names)
    if len(scores) != len(names):
        raise CasiError(f"returned {len(scores)} numbers for a candidate, but it provides {names}")
    for name, number in zip(names, scores, strict=True):
        setattr(message, name, _number(number, f"a {name}"))


def _number(value: Any, expected: str) -> float:
    """Takes the scalars of NumPy and torch too, but not the strings that `float` would parse."""
    unfit = isinstance(value, str | bytes | np.complexfloating) or getattr(value, "ndim", False)
    if unfit or not hasattr(value, "__float__"):
        raise CasiError(f"returned {type(value).__name__}, not {expected}")
    return float(value)
