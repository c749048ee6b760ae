"""Runs a plug-in on a batch, and reads what it returns. Every transport comes through here.

Whether the numbers are finite is the server's to judge.
"""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from casi.errors import CasiError
from casi.plugins import arguments
from casi.plugins.arguments import LazyPool
from casi.plugins.calls import SCORE_COLUMNS, Answers, Calls, PoolCalls, join_answers, pool_rows
from casi.plugins.loading import Plugin
from casi.plugins.protocols import TryAgain, TryLater
from casi.plugins.redaction import quote
from casi.v1 import evaluator_pb2 as pb

_PLAIN_FLOATS = frozenset({float, np.float64})
_PLAIN_NUMBERS = _PLAIN_FLOATS | {int, np.float32}


def answer(plugin: Plugin, batch: Sequence[Calls], version: str) -> tuple[Answers, pb.Declaration]:
    """The answers, and who gave them. They are void unless the declaration is of `version`.

    A version can be costly to read, so it is read once, afterwards, when it vouches for them.
    """
    count = sum(map(len, batch))
    is_stale = version != plugin.declaration.version and version != plugin.identify().version
    if is_stale or not count:
        return _all_failed(plugin, TryLater(), count), plugin.declaration
    try:
        answers = _ANSWERERS[plugin.method_name](plugin, batch)
    except (TryLater, TryAgain) as error:
        answers = _all_failed(plugin, error, count)
    return answers, plugin.identify()


def _evaluate(plugin: Plugin, batch: Sequence[PoolCalls]) -> Answers:
    pools = [pool for calls in batch for pool in arguments.pools_of(calls)]
    return _pool_answers(plugin, _listed(plugin.call(pools.copy()), len(pools)), pools)


def _evaluate_tables(plugin: Plugin, batch: Sequence[PoolCalls]) -> Answers:
    """Each table is a call of its own, so one that fails or is turned away fails no other."""
    parts = []
    for index, calls in enumerate(batch):
        try:
            parts.append(_evaluate_table(plugin, calls))
        except TryLater as refusal:
            parts.append(_all_failed(plugin, refusal, sum(map(len, batch[index:]))))
            break
        except Exception as error:
            parts.append(_all_failed(plugin, error, len(calls)))
    return join_answers(parts)


def _score(plugin: Plugin, batch: Sequence[Any]) -> Answers:
    candidates = [each for table in batch for each in arguments.candidates_of(table)]
    count = len(candidates)
    returned = _listed(plugin.call(candidates), count)
    provided = [plugin.declaration.provides_rank_score, plugin.declaration.provides_value]
    rows = np.zeros((count, 2))
    if _PLAIN_NUMBERS.issuperset(map(type, returned)):
        rows[:, provided] = np.array(returned, float)[:, None]
        return Answers(rows)
    names = list(itertools.compress(SCORE_COLUMNS, provided))
    rows[:, provided], failures = _read_each(returned, _scores, [names] * count, [0.0] * len(names))
    return _with_failures(plugin, rows, failures)


_ANSWERERS: Mapping[str, Callable[[Plugin, Any], Answers]] = {
    "evaluate": _evaluate,
    "evaluate_table": _evaluate_tables,
    "score": _score,
}


def _all_failed(plugin: Plugin, error: Exception, count: int) -> Answers:
    return _with_failures(plugin, np.zeros((count, 2)), dict.fromkeys(range(count), error))


def _with_failures(
    plugin: Plugin, rows: NDArray[np.float64], failures: Mapping[int, BaseException]
) -> Answers:
    errors, deferred = {}, {}
    for row, error in failures.items():
        if isinstance(error, TryLater):
            reason = quote(error.reason, plugin.secrets)
            deferred[row] = TryLater(error.retry_after, reason, error.alone)
        else:
            errors[row] = f"failed: {plugin.explain(error)}"
    retriable = frozenset(row for row in errors if isinstance(failures[row], TryAgain))
    return Answers(rows, errors, deferred, retriable)


def _listed(returned: Any, count: int) -> list[Any]:
    if isinstance(returned, TryLater | TryAgain):
        raise returned
    if isinstance(returned, Mapping | str | bytes) or not hasattr(returned, "__iter__"):
        raise CasiError(f"returned {type(returned).__name__}, not a list of answers")
    if hasattr(returned, "tolist"):
        returned = returned.tolist()
    if not isinstance(returned, list):  # a generator may fill one dict again and again
        returned = [each.copy() if isinstance(each, dict) else each for each in returned]
    if len(returned) != count:
        raise CasiError(f"returned {len(returned)} answers for a batch of {count}")
    return list(returned)


def _read_each(
    returned: list[Any], read: Callable[[Any, Any], Any], details: Sequence[Any], blank: Any
) -> tuple[list[Any], dict[int, BaseException]]:
    """What `read` makes of each answer, with `blank` for those that failed, and their failures."""
    results, failures = [blank] * len(returned), {}
    for row, (each, detail) in enumerate(zip(returned, details, strict=True)):
        if isinstance(each, BaseException):
            failures[row] = each
            continue
        try:
            results[row] = read(each, detail)
        except Exception as error:
            failures[row] = error
    return results, failures


def _pool_answers(plugin: Plugin, returned: list[Any], pools: list[LazyPool]) -> Answers:
    if _PLAIN_FLOATS.issuperset(map(type, returned)):
        return _totals(returned)
    outcomes, failures = _read_each(returned, _total_or_gains, pools, 0.0)
    return _with_failures(plugin, pool_rows(outcomes), failures)


def _totals(totals: ArrayLike) -> Answers:
    totals = np.asarray(totals, float)
    return Answers(np.column_stack([totals, np.zeros(len(totals))]))


def _total_or_gains(returned: Any, pool: LazyPool) -> float | list[float]:
    if type(returned) is not dict and not isinstance(returned, Mapping):
        return _number(returned, "a total, a dict of gains by key, or an exception")
    gains = list(returned.values())
    if not _PLAIN_FLOATS.issuperset(map(type, gains)):
        gains = [_number(gain, "a gain") for gain in gains]
    if list(returned) == arguments.leading_keys(pool, len(gains)):
        return gains
    return _in_pool_order(zip(returned, gains, strict=True), arguments.leading_keys(pool, None))


def _in_pool_order(gains: Any, keys: list[str]) -> list[float]:
    positions = dict(zip(keys, itertools.count()))
    ordered = [0.0] * len(keys)
    end = 0
    for key, gain in gains:
        position = positions.get(key)
        if position is None and isinstance(key, numbers.Integral):
            position = positions.get(str(key))
        if position is None:
            raise CasiError(f"returned a gain for an unknown key, {key!r}: it is not in the pool")
        ordered[position] += gain
        end = max(end, position + 1)
    return ordered[:end]


def _evaluate_table(plugin: Plugin, calls: PoolCalls) -> Answers:
    returned = plugin.call(arguments.table_of(calls))
    if isinstance(returned, Exception):
        raise returned
    if isinstance(returned, list) and any(isinstance(each, Exception) for each in returned):
        return _pool_answers(plugin, _listed(returned, len(calls)), arguments.pools_of(calls))
    array = _floats(returned)
    if array.shape == (len(calls),):
        return _totals(array)
    occupied = arguments.occupied(calls)
    if array.shape != occupied.shape:
        raise CasiError(
            f"returned an array of shape {array.shape}, not totals of shape ({len(calls)},) "
            f"or gains of shape {occupied.shape}"
        )
    width = len(np.trim_zeros(((array != 0) & occupied).any(axis=0), "b"))
    return Answers(pool_rows(np.where(occupied[:, :width], array[:, :width], 0.0)))


def _floats(returned: Any) -> NDArray[np.float64]:
    """A masked entry becomes NaN, so that it is refused unless it is padding."""
    if hasattr(returned, "detach"):  # a tensor may have a gradient, or be on a GPU
        returned = returned.detach().cpu()
        returned = (returned.double() if returned.is_floating_point() else returned).numpy()
    array = np.asanyarray(returned)
    if array.dtype.kind not in "buif":
        raise CasiError(f"returned {type(returned).__name__}, not an array of real numbers")
    return np.asarray(np.ma.filled(array.astype(float, copy=False), np.nan))


def _scores(returned: Any, names: list[str]) -> list[float]:
    if isinstance(returned, Mapping):
        if returned.keys() != set(names):
            raise CasiError(f"returned {list(returned)}, but it provides {names}")
        scores = [returned[name] for name in names]
    elif isinstance(returned, list | tuple) or getattr(returned, "ndim", False):
        scores = list(returned)
    else:
        scores = [returned] * len(names)
    if len(scores) != len(names):
        raise CasiError(f"returned {len(scores)} numbers for a candidate, but it provides {names}")
    return [_number(score, f"a {name}") for name, score in zip(names, scores, strict=True)]


def _number(value: Any, expected: str) -> float:
    """Takes the scalars of NumPy and torch too, but not the strings that `float` would parse."""
    if type(value) not in _PLAIN_NUMBERS:
        unfit = isinstance(value, str | bytes | np.complexfloating) or getattr(value, "ndim", False)
        if unfit or not hasattr(value, "__float__"):
            raise CasiError(f"returned {type(value).__name__}, not {expected}")
    return float(value)
