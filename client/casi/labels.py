"""Gives candidates their values: from labels by key, or from the answer that a passage holds."""

from __future__ import annotations

import dataclasses
import math
import numbers
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from casi.answers import Answers, answer_labels, list_answers
from casi.errors import InvalidInputError
from casi.groups import Action
from casi.wire.columns import epsilon

_EXACT_FLOATS = 2**53


@dataclass(frozen=True)
class HoldsAnswer:
    """The label for jobs that have only gold answers: a passage that holds one is worth 1."""

    answers: Answers
    """One or several, which may be numbers, or lists of aliases."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "answers", tuple(list_answers(_cells(self.answers))))


Labels = Mapping[Any, float | None] | Collection[Any] | HoldsAnswer | None
"""Values by key, the keys that are worth 1, or `HoldsAnswer`. Other candidates are worth 0."""


def labelled(actions: Sequence[Action], labels: Labels) -> list[Action]:
    """Copies of one rollout's actions, with the values that `labels` give their candidates."""
    values_of = _by_text(labels) if isinstance(labels, HoldsAnswer) else _by_key(labels)
    copies = []
    for action in actions:
        values = values_of(action)
        values.flags.writeable = False
        copies.append(dataclasses.replace(action, values=values))
    return copies


def plain_key(key: Any) -> str | int:
    """A key as a string or an integer, from whatever type an index, a table or a tensor gave it."""
    if type(key) is str:
        return key
    if getattr(key, "ndim", None) == 0:
        key = key.item()
    if isinstance(key, str | uuid.UUID):
        return str(key)
    if isinstance(key, bytes):
        return key.decode(errors="backslashreplace")
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        return int(key)
    if isinstance(key, float) and key.is_integer() and abs(key) <= _EXACT_FLOATS:
        return int(key)
    raise InvalidInputError(f"a key is a string, a whole number or a UUID, not {key!r:.80}")


def float_type(values: Any) -> type:
    """A type for a copy of `values` that still tells the service how coarsely they were rounded."""
    rounding = epsilon(values) if len(values) else 0.0
    return np.float16 if rounding == np.finfo(np.float16).eps else np.float32 if rounding else float


def is_missing(cell: Any) -> bool:
    """Whether this is how a dataset or a table gives an empty cell."""
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _cells(given: Any) -> Iterator[Any]:
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping):
        for each in given:
            yield from _cells(each)
    elif not is_missing(given):
        yield given


def _by_text(labels: HoldsAnswer) -> Callable[[Action], NDArray[Any]]:
    def values(action: Action) -> NDArray[Any]:
        if action.texts is None and len(action.keys):
            raise InvalidInputError(
                f"action {action.key!r:.80} has no texts, which HoldsAnswer reads; give the "
                "search's casi.Action its `texts`"
            )
        texts = () if action.texts is None else action.texts
        return np.array(answer_labels([text or "" for text in texts], labels.answers), float)

    return values


def _by_key(labels: Any) -> Callable[[Action], NDArray[Any]]:
    if hasattr(labels, "items"):  # in a table, a row has None for the keys of all other rows
        given = {key: label for key, label in labels.items() if label is not None}
    elif isinstance(labels, Collection) and not isinstance(labels, str | bytes):
        given = {plain_key(key): 1.0 for key in labels if not is_missing(key)}
    elif labels is None:
        given = {}
    else:
        raise InvalidInputError(
            "labels are values by key, a set of relevant keys, or casi.HoldsAnswer(answers), not "
            f"{labels!r:.80}"
        )
    # An integer key stands for its decimal string, on either side.
    value = {str(plain_key(key)): _value(key, label) for key, label in given.items()}.get
    dtype = float_type(list(given.values()))
    return lambda action: np.array([value(key, 0.0) for key in map(str, action.keys)], dtype)


def _value(key: Any, label: Any) -> float:
    try:
        return float(label)
    except (TypeError, ValueError):
        raise InvalidInputError(
            f"the label of {key!r:.80} is {label!r:.80}, not a number; give the labels of one "
            "query, as in qrels[query_id]"
        ) from None
