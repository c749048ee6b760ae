"""Gathers a table's rows into groups, in an order that does not depend on the rows' own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from casi.errors import InvalidInputError
from casi.files.runs import scores_oppose_ranks
from casi.files.table import Labels, Table
from casi.groups import Action, Group, Rollout

Indexes = NDArray[np.intp]
Mask = NDArray[np.bool_]

_SLAB_ROWS = 2**16  # enough for NumPy to pay, and few enough to sort within the processor's cache
_REPEATED = (
    "every row of action {!r:.80} is there twice. Drop the repeated rows, or if the rollout took "
    "the action twice, give each its own label, such as its index"
)


@dataclass(frozen=True, slots=True)
class TableGroup:
    content: Group | InvalidInputError
    id: str
    row: int
    """Its first row or, for an error, the row at fault."""
    rollout_labels: list[str]
    share_done: float


def table_groups(table: Table) -> Iterator[TableGroup]:
    """In order of id. Raises if a fault cannot be kept to one group."""
    groups = table.labels["group"].sorted(naturally=True)
    rows = _filled_rows(table)
    rows = rows[groups.codes[rows].argsort(kind="stable")]
    ends = np.bincount(groups.codes[rows]).cumsum()
    start = 0
    while start < len(rows):
        end = ends[ends.searchsorted(min(start + _SLAB_ROWS, len(rows)))]
        slab = _Slab(table, groups.codes[rows[start:end]], rows[start:end])
        if start == 0:  # a large enough sample
            slab.refuse_distances()
        yield from slab.groups(share_done=end / len(rows))
        start = end


def _filled_rows(table: Table) -> Indexes:
    """Spreadsheets leave empty rows. Any other row without a group may be missing from any."""
    empty = np.logical_and.reduce([labels.blank() for labels in table.labels.values()])
    for numbers in table.numbers.values():
        empty &= np.isnan(numbers)
    if "group" in table.columns and (lost := table.labels["group"].blank() & ~empty).any():
        raise InvalidInputError(
            f"row {table.first_row + lost.argmax()} has no group: every row needs its own, in "
            f"column {table.columns['group'][0]!r:.80}"
        )
    return np.flatnonzero(~empty)


class _Slab:
    """The rows of some whole groups, by group, rollout, turn and action, best candidate first."""

    def __init__(self, table: Table, groups: NDArray[np.int32], rows: Indexes) -> None:
        labels = {field: each.take(rows) for field, each in table.labels.items()}
        for field in ("rollout", "action", "key"):
            labels[field] = labels[field].sorted(naturally=field != "key")
        numbers = {field: each[rows] for field, each in table.numbers.items()}
        if "distance" in numbers:
            numbers["rank_score"] = 0 - numbers["distance"]
        absent = np.full(len(rows), np.nan)
        scores, ranks, turns = (numbers.get(f, absent) for f in ("rank_score", "rank", "turn"))
        unranked = np.isnan(scores) & np.isnan(ranks)
        levels = [groups, labels["rollout"].codes, np.nan_to_num(turns), labels["action"].codes]
        # With neither scores nor ranks, only the rows' own order is left.
        order = np.lexsort([labels["key"].codes * ~unranked, ranks, -scores, *levels[::-1]])

        self._table = table
        self._rows = rows[order]
        self._labels = {f: Labels(each.codes[order], each.distinct) for f, each in labels.items()}
        self._names = {field: each.objects() for field, each in self._labels.items()}
        self._numbers = {field: each[order] for field, each in numbers.items()}
        self._scores, self._ranks = scores[order], ranks[order]
        self._has_key = ~self._labels["key"].blank()
        changes = np.logical_or.accumulate(
            [np.diff(each[order], prepend=-1) != 0 for each in levels]
        )
        self._groups, self._rollouts, _, self._actions = map(np.flatnonzero, changes)
        self._faults: dict[int, tuple[int, str]] = {}

    def refuse_distances(self) -> None:
        if scores_oppose_ranks(self._steps(self._scores), self._steps(self._ranks)):
            raise InvalidInputError(
                "the scores rise with the ranks, as distances do, but a higher rank_score must be "
                "better. Give their column as the distance, or leave out the rank"
            )

    def groups(self, share_done: float) -> Iterator[TableGroup]:
        self._check_cells()
        self._check_actions()
        queries = self._shared_label(self._labels.get("query"), "query", self._groups, "group")
        rollouts = self._make_rollouts(self._make_actions())
        labels = self._names["rollout"][self._rollouts].tolist()
        first_rows = np.minimum.reduceat(self._rows, self._groups).tolist()
        ids = self._names["group"][self._groups].tolist()
        for i, own in enumerate(self._spans(self._groups, self._rollouts)):
            row, fault = self._faults.get(i, (first_rows[i], None))
            group = Group(rollouts[own], id=ids[i], query=queries[i])
            content = group if fault is None else InvalidInputError(fault)
            yield TableGroup(content, ids[i], self._table.first_row + row, labels[own], share_done)

    def _make_actions(self) -> list[Action | None]:
        """A row with no key is an action that found nothing. With no action either, it is None."""
        starts = self._actions
        keys, turns = self._names["key"].tolist(), self._numbers.get("turn")
        values = self._numbers.get("value")
        texts, payloads = (self._attachments(field) for field in ("text", "payload"))
        actions: list[Action | None] = []
        for label, start, end, is_scored, turn in zip(
            self._names["action"][starts].tolist(),
            starts.tolist(),
            [*starts[1:].tolist(), len(keys)],
            (~np.isnan(self._scores[starts])).tolist(),
            [None] * len(starts) if turns is None else _or_none(turns[starts]),
            strict=True,
        ):
            action = Action(label, turn=None if turn is None else int(turn))
            if keys[start]:
                action.keys = keys[start:end]
                action.rank_scores = self._scores[start:end] if is_scored else None
                action.values = None if values is None else values[start:end]
                action.texts = None if texts is None else texts[start:end]
                action.payloads = None if payloads is None else payloads[start:end]
            actions.append(action if label else None)
        return actions

    def _make_rollouts(self, actions: list[Action | None]) -> list[Rollout]:
        starts = self._rollouts
        advantages = self._shared_number("advantage", otherwise=0.0)
        rewards = self._shared_number("reward", otherwise=None)
        context = {
            name: self._shared_label(
                labels.take(self._rows), f"context {name!r}", starts, "rollout"
            )
            for name, labels in self._table.context.items()
        }
        return [
            Rollout(
                [action for action in actions[own] if action],
                advantages[i],
                reward=rewards[i],
                context={name: each[i] for name, each in context.items() if each[i]},
            )
            for i, own in enumerate(self._spans(starts, self._actions))
        ]

    def _check_cells(self) -> None:
        bad_cells, has_key = self._table.bad_cells, self._has_key
        self._refuse(np.isin(self._rows, list(bad_cells)), lambda i: bad_cells[self._rows[i]])
        if "rollout" in self._table.columns:
            self._refuse_empty("rollout", self._labels["rollout"].blank())
        self._refuse_empty("action", self._labels["action"].blank() & has_key)
        if (values := self._numbers.get("value")) is not None:
            self._refuse_empty("key", ~has_key & (np.abs(values) > 0))
            self._refuse_empty("value", has_key & np.isnan(values), "; write 0 if it is unjudged")
        if (turns := self._numbers.get("turn")) is not None:
            is_given = ~np.isnan(turns)
            is_bad = is_given & ~((turns >= 0) & (turns < 2**31) & (turns == np.floor(turns)))
            self._refuse(is_bad, lambda i: f"a turn is a whole number from 0, not {turns[i]:g}")
            turns[is_bad] = 0
            is_action = ~self._labels["action"].blank()
            self._refuse_empty("turn", is_action & self._gaps(is_given, self._rollouts))

    def _check_actions(self) -> None:
        starts, scores = self._actions, self._scores
        self._refuse_empty("key", self._gaps(self._has_key, starts))
        measure = "distance" if "distance" in self._numbers else "rank_score"
        self._refuse_empty(measure, self._gaps(~np.isnan(scores), starts))
        self._refuse_empty("rank", self._gaps(~np.isnan(self._ranks), starts))

        repeats = (self._steps(self._labels["key"].codes) == 0) & ~(self._steps(scores) < 0)
        twins = self._spread(
            np.logical_and.reduceat(repeats | np.roll(repeats, -1), starts), starts
        )
        self._refuse(twins, lambda i: _REPEATED.format(self._names["action"][i]))

    def _steps(self, numbers: NDArray[Any]) -> NDArray[np.float64]:
        """From the row before, or NaN at an action's first row."""
        with np.errstate(invalid="ignore"):
            steps = np.diff(numbers, prepend=np.nan)
        steps[self._actions] = np.nan
        return steps

    def _shared_number(self, field: str, otherwise: float | None) -> list[float | None]:
        if (numbers := self._numbers.get(field)) is None:
            return [otherwise] * len(self._rollouts)
        return _or_none(self._shared(numbers, numbers, field, self._rollouts, "rollout"))

    def _shared_label(
        self, labels: Labels | None, field: str, starts: Indexes, whole: str
    ) -> list[str]:
        if labels is None:
            return [""] * len(starts)
        codes = np.where(labels.blank(), np.nan, labels.codes)
        shared = _or_none(self._shared(codes, labels.objects(), field, starts, whole))
        distinct = labels.distinct.to_pylist()
        return ["" if code is None else distinct[int(code)] for code in shared]

    def _shared(
        self, numbers: NDArray[Any], shown: NDArray[Any], field: str, starts: Indexes, whole: str
    ) -> NDArray[Any]:
        """The one number that the rows of each whole give. Some may leave it out."""
        least = np.fmin.reduceat(numbers, starts)

        def explain(i: int) -> str:
            start = starts[starts.searchsorted(i, "right") - 1]
            other = start + (numbers[start:] < numbers[i]).argmax()
            return (
                f"a {whole} has one {field}, but it is {shown.item(i)!r:.80} here and "
                f"{shown.item(other)!r:.80} in row {self._table.first_row + self._rows[other]}"
            )

        self._refuse(numbers > self._spread(least, starts), explain)
        return least

    def _attachments(self, field: str) -> list[Any] | None:
        if field not in self._labels:
            return None
        return list(np.where(self._labels[field].blank(), np.array(None), self._names[field]))

    def _gaps(self, is_given: Mask, starts: Indexes) -> Mask:
        """The rows that lack what others of their action, or rollout, have."""
        in_some: Mask = self._spread(np.logical_or.reduceat(is_given, starts), starts)
        return in_some & ~is_given

    def _spread(self, each: NDArray[Any], starts: Indexes) -> NDArray[Any]:
        return each.repeat(np.diff(starts, append=len(self._rows)))

    def _spans(self, wholes: Indexes, parts: Indexes) -> Iterator[slice]:
        """For each whole, which of the parts are its own. Both are given by their first rows."""
        bounds = [*parts.searchsorted(wholes).tolist(), len(parts)]
        return itertools.starmap(slice, itertools.pairwise(bounds))

    def _refuse_empty(self, field: str, where: Mask, advice: str = "") -> None:
        def explain(_: int) -> str:
            return f"the {field} is missing from column {self._table.columns[field][0]!r}{advice}"

        self._refuse(where, explain)

    def _refuse(self, where: Mask, explain: Callable[[int], str]) -> None:
        """Each group keeps the first fault that is found in it."""
        places = np.flatnonzero(where)
        groups, firsts = np.unique(
            self._groups.searchsorted(places, "right") - 1, return_index=True
        )
        for group, i in zip(groups.tolist(), places[firsts].tolist(), strict=True):
            if group not in self._faults:
                self._faults[group] = int(self._rows[i]), explain(i)


def _or_none(numbers: NDArray[Any]) -> list[float | None]:
    return [None if number != number else number for number in numbers.tolist()]
