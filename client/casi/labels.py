"""Gives candidates their values: from labels by key, or from the answer that a passage holds."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from casi.answers import Text, is_evidence, list_answers, normalize
from casi.errors import InvalidInputError
from casi.groups import Action
from casi.keys import key_string, key_strings
from casi.wire.columns import epsilon

_Passage = tuple[str, str]  # a key and a text


@dataclass(frozen=True)
class HoldsAnswer:
    """The label for jobs that have only gold answers. Each entry of `answers` is worth 1, once.

    It is paid to the first turn that finds it, on the best-ranked passage that holds it. An echo of
    the search's own query earns nothing, and nor does "yes", "no" or a lone letter.
    """

    answers: Any
    """One entry or a list of them. An entry is a string, a number, a list of aliases, or aliases
    under "target". Once made, this holds just the entries that can be paid, as tuples of aliases.
    """

    def __post_init__(self) -> None:
        given = self.answers if _is_list(self.answers) else [self.answers]
        entries = (tuple(filter(is_evidence, list_answers(_aliases(each)))) for each in given)
        distinct = {frozenset(map(normalize, entry)): entry for entry in entries if entry}
        object.__setattr__(self, "answers", tuple(distinct.values()))


Labels = Mapping[Any, float | None] | Collection[Any] | HoldsAnswer | None
"""Values by key, the keys that are worth 1, or `HoldsAnswer`. Other candidates are worth 0."""


def labelled(actions: Sequence[Action], labels: Labels) -> list[Action]:
    """Copies of all of one rollout's actions, with the values that `labels` give their candidates.

    `HoldsAnswer` reads each action's `turn`, its `texts`, and its `key` as the query.
    """
    values_of = _by_text if isinstance(labels, HoldsAnswer) else _by_key
    copies = []
    for a, values in zip(actions, values_of(actions, labels), strict=True):
        values.flags.writeable = False
        copies.append(Action(a.key, a.keys, a.rank_scores, values, a.texts, a.payloads, a.turn))
    return copies


def float_type(values: Any) -> type:
    """A type for a copy of `values` that still tells the service how coarsely they were rounded."""
    rounding = epsilon(values) if len(values) else 0.0
    return np.float16 if rounding == np.finfo(np.float16).eps else np.float32 if rounding else float


def is_missing(cell: Any) -> bool:
    """Whether this is how a dataset or a table gives an empty cell."""
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _is_list(given: Any) -> bool:
    return isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)


def _aliases(entry: Any) -> Iterator[Any]:
    if isinstance(entry, Mapping) and "target" in entry:
        yield from _aliases(entry["target"])
    elif _is_list(entry):
        yield from itertools.chain.from_iterable(map(_aliases, entry))
    elif not is_missing(entry):
        yield entry


def _by_text(actions: Sequence[Action], labels: Any) -> list[NDArray[Any]]:
    """A key has one value in a rollout, so a passage that is returned again keeps its pay.

    The pool counts it once. A further snippet of the same key is worth that key's pay so far.
    """
    columns = list(map(_passages, actions))
    pay = _pay(list(zip(actions, columns, strict=True)), labels.answers)
    value: dict[_Passage, float] = {}
    so_far: dict[str, float] = {}
    for passage in dict.fromkeys(itertools.chain.from_iterable(columns)):
        value[passage] = so_far[passage[0]] = so_far.get(passage[0], 0.0) + pay.get(passage, 0.0)
    return [np.array([value[passage] for passage in column], float) for column in columns]


def _pay(
    searches: list[tuple[Action, list[_Passage]]], unpaid: Sequence[tuple[str, ...]]
) -> dict[_Passage, float]:
    """Passages that tie for an entry share it, so the order of a turn's actions does not count."""
    pay: dict[_Passage, float] = defaultdict(float)
    searches.sort(key=lambda search: search[0].turn or 0)
    for _, searched in itertools.groupby(searches, lambda search: search[0].turn or 0):
        if not unpaid:
            break
        remaining = []
        found = [
            (rank, passage, Text(passage[1]), str(action.key))
            for action, passages in searched
            for rank, passage in zip(_ranks(action), passages, strict=False)
        ]
        for aliases in unpaid:
            best, holders = -math.inf, list[_Passage]()
            for rank, passage, text, query in found:
                if rank >= best and any(text.holds(alias, query) for alias in aliases):
                    best, holders = rank, [*holders, passage] if rank == best else [passage]
            for passage in holders:
                pay[passage] += 1 / len(holders)
            if not holders:
                remaining.append(aliases)
        unpaid = remaining
    return pay


def _passages(action: Action) -> list[_Passage]:
    keys = key_strings(action.keys)
    texts: Any = () if action.texts is None else action.texts
    if len(texts) != len(keys):
        raise InvalidInputError(
            f"action {action.key!r:.80} has {len(texts) or 'no'} texts for {len(keys)} keys, and "
            "HoldsAnswer reads them; give the search's casi.Action its `texts`"
        )
    return [(key, "" if is_missing(text) else text) for key, text in zip(keys, texts, strict=True)]


def _ranks(action: Action) -> Iterable[float]:
    """Higher is better. Without scores, a list is in order."""
    return itertools.count(0, -1) if action.rank_scores is None else action.rank_scores


def _by_key(actions: Sequence[Action], labels: Any) -> list[NDArray[Any]]:
    if hasattr(labels, "items"):  # in a table, a row has None for the keys of all other rows
        given = {key: label for key, label in labels.items() if label is not None}
    elif isinstance(labels, Collection) and not isinstance(labels, str | bytes):
        given = {key_string(key): 1.0 for key in labels if not is_missing(key)}
    elif labels is None:
        given = {}
    else:
        raise InvalidInputError(
            "labels are values by key, a set of relevant keys, or casi.HoldsAnswer(answers), not "
            f"{labels!r:.80}"
        )
    value = {key_string(key): _value(key, label) for key, label in given.items()}.get
    dtype = float_type(list(given.values()))
    return [np.array([value(key, 0.0) for key in key_strings(a.keys)], dtype) for a in actions]


def _value(key: Any, label: Any) -> float:
    try:
        return float(label)
    except (TypeError, ValueError):
        raise InvalidInputError(
            f"the label of {key!r:.80} is {label!r:.80}, not a number; give the labels of one "
            "query, as in qrels[query_id]"
        ) from None
