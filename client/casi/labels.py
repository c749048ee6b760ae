"""Gives candidates their values: from labels by key, or from the answer that a passage holds."""

from __future__ import annotations

import ast
import contextlib
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from casi.answers import Text, is_evidence, list_answers, normalize
from casi.errors import InvalidInputError
from casi.groups import Action
from casi.keys import key_string, key_strings
from casi.wire.columns import epsilon

_Passage = tuple[str, str]  # a key and a text

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED.pattern})[\s,]*)+\]")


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
        if (given := _entries(self.answers)) is None:
            given = [self.answers]
        entries = (tuple(filter(is_evidence, list_answers(_aliases(each)))) for each in given)
        distinct = {frozenset(map(normalize, entry)): entry for entry in entries if entry}
        object.__setattr__(self, "answers", tuple(distinct.values()))


Labels = Mapping[Any, float | None] | Collection[Any] | HoldsAnswer | None
"""Values by key, the keys that are worth 1, or `HoldsAnswer`. Other candidates are worth 0."""


@dataclass(slots=True)
class TurnAction(Action):
    """A whole turn, whose key is only a guess at what it asked."""

    written: str = field(default="", repr=False)
    """All that it wrote outside its reasoning, any of which its tools may echo."""


@dataclass(slots=True)
class _PaidAction(Action):
    labels: HoldsAnswer | None = field(default=None, repr=False)


def labelled(actions: Sequence[Action], labels: Labels) -> list[Action]:
    """Copies of all of one rollout's actions, with the values that `labels` give their candidates.

    `HoldsAnswer` reads each action's `turn`, its `texts`, and its `key` as the query.
    """
    answers = labels if isinstance(labels, HoldsAnswer) else None
    columns = _by_text(actions, answers) if answers else _by_key(actions, labels)
    copies: list[Action] = []
    for a, values in zip(actions, columns, strict=True):
        values.setflags(write=False)
        fields = a.key, a.keys, a.rank_scores, values, a.texts, a.payloads, a.turn
        copies.append(_PaidAction(*fields, answers) if answers else Action(*fields))
    return copies


def paid_by(actions: Sequence[Action]) -> HoldsAnswer | None:
    """The answers that `labelled` gave these actions their values by, if they still have those."""
    given = {getattr(action, "labels", None) for action in actions}
    if len(given) != 1 or (labels := given.pop()) is None:
        return None
    values: list[Any] = [action.values for action in actions]
    return labels if all(map(np.array_equal, values, _by_text(actions, labels))) else None


def float_type(values: Any) -> type:
    """A type for a copy of `values` that still tells the service how coarsely they were rounded."""
    rounding = epsilon(values) if len(values) else 0.0
    return np.float16 if rounding == np.finfo(np.float16).eps else np.float32 if rounding else float


def is_missing(cell: Any) -> bool:
    """Whether this is how a dataset or a table gives an empty cell."""
    if isinstance(cell, (float, np.floating)):
        return math.isnan(cell)
    return cell is None or type(cell).__name__ == "NAType"  # that of pandas


def _entries(given: Any) -> Iterable[Any] | None:
    """If it is a list. Exports write one in its printed form, such as `['Oslo' 'Christiania']`."""
    if isinstance(given, str) and _PRINTED_LIST.fullmatch(given):
        with contextlib.suppress(SyntaxError, ValueError):
            return list(map(ast.literal_eval, _QUOTED.findall(given)))
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    return given if is_list else None


def _aliases(entry: Any) -> Iterator[Any]:
    if isinstance(entry, Mapping) and "target" in entry:
        yield from _aliases(entry["target"])
    elif (aliases := _entries(entry)) is not None:
        yield from itertools.chain.from_iterable(map(_aliases, aliases))
    elif not is_missing(entry):
        yield bool(entry) if isinstance(entry, np.bool_) else entry


def _by_text(actions: Sequence[Action], labels: HoldsAnswer) -> list[NDArray[Any]]:
    """A key has one value in a rollout, so a passage that is returned again keeps its pay.

    The pool counts it once. A further snippet of the same key is worth that key's pay so far.
    """
    columns = list(map(_passages, actions))
    pay = _pay(actions, columns, labels.answers)
    so_far = {key: 0.0 for key, _ in pay}
    value: dict[_Passage, float] = {}
    for passage in itertools.chain.from_iterable(columns):
        if passage[0] in so_far and passage not in value:
            so_far[passage[0]] = value[passage] = so_far[passage[0]] + pay.get(passage, 0.0)
    return [np.array([value.get(passage, 0.0) for passage in each]) for each in columns]


def _pay(
    actions: Sequence[Action], columns: list[list[_Passage]], unpaid: Sequence[tuple[str, ...]]
) -> dict[_Passage, float]:
    """Passages that tie for an entry share it, so the order of a turn's actions does not count."""
    by_turn = defaultdict(list)
    for action, passages in zip(actions, columns, strict=True):
        by_turn[action.turn or 0].append((action, passages))
    pay: dict[_Passage, float] = defaultdict(float)
    for turn in sorted(by_turn):
        holders: dict[tuple[str, ...], list[tuple[float, _Passage]]] = defaultdict(list)
        for action, passages in by_turn[turn] if unpaid else ():
            asked = action.key, getattr(action, "written", "")
            for rank, passage in zip(_ranks(action), passages, strict=False):
                text = Text(passage[1])
                for entry in unpaid:
                    is_outranked = entry in holders and rank < holders[entry][-1][0]
                    if not is_outranked and text.holds(entry, asked):
                        holders[entry].append((rank, passage))
        for entry, found in holders.items():
            unpaid, best = [each for each in unpaid if each != entry], found[-1][0]
            for passage in (tied := [passage for rank, passage in found if rank == best]):
                pay[passage] += 1 / len(tied)
    return pay


def _passages(action: Action) -> list[_Passage]:
    keys = key_strings(action.keys)
    texts: Any = () if action.texts is None else action.texts
    if len(texts) != len(keys):
        raise InvalidInputError(
            f"action {action.key!r:.80} has {len(texts) or 'no'} texts for {len(keys)} keys, and "
            "HoldsAnswer reads them; give the search's casi.Action its `texts`"
        )
    plain = [text if type(text) is str or not is_missing(text) else "" for text in texts]
    return list(zip(keys, plain, strict=True))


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
