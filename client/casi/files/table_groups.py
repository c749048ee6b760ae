"""Builds groups from a table's sorted rows, one at a time."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any

import numpy as np

from casi.errors import InvalidInputError
from casi.files.schema import Found
from casi.files.table import SortedTable, TableRow
from casi.groups import Action, Group, Rollout

Rows = list[TableRow]


class _BadRow(Exception):
    def __init__(self, row: TableRow, cause: str) -> None:
        super().__init__(cause)
        self.number = row.number


def table_groups(table: SortedTable) -> Iterator[tuple[Found, float]]:
    """Each group, in order of id, and the share of the table that has been read."""
    count = 0
    for rows in _split(table.rows(), "group"):
        count += len(rows)
        rollouts = list(_split(rows, "rollout"))
        id, labels = rows[0].group or "", [each[0].rollout or "" for each in rollouts]
        content: Group | InvalidInputError
        try:
            for row in filter(attrgetter("fault"), rows):
                raise _BadRow(row, str(row.fault))
            query = _only(rows, _column(rows, "query"), "a group has one query") or ""
            content = Group([_rollout(each, table) for each in rollouts], id=id, query=query)
            number = min(_column(rows, "number"))
        except _BadRow as fault:
            content, number = InvalidInputError(str(fault)), fault.number
        yield Found(f"row {number}", id, content, labels), count / len(table)


def _rollout(rows: Rows, table: SortedTable) -> Rollout:
    """A row with neither an action nor a key stands for a rollout with no actions."""
    _require(rows[:1], "rollout", table)
    of_actions = [row for row in rows if row.action or row.key]
    if any(row.turn is not None for row in of_actions):
        _require(of_actions, "turn", table)
    advantage, reward = (
        _only(rows, _column(rows, field), f"a rollout has one {field}")
        for field in ("advantage", "reward")
    )
    context = {
        name: _only(rows, [row.context[i] for row in rows], f"a rollout has one context {name!r}")
        for i, name in enumerate(table.columns.get("context", ()))
    }
    return Rollout(
        [_action(each, table) for each in _split(of_actions, "turn", "action")],
        advantage if "advantage" in table.columns else 0.0,
        reward=reward,
        context={name: text for name, text in context.items() if text},
    )


def _action(rows: Rows, table: SortedTable) -> Action:
    """A row with no key stands for an action that found nothing."""
    [label] = _require(rows[:1], "action", table)
    turn = rows[0].turn
    if turn is not None and not (0 <= turn < 2**31 and turn.is_integer()):
        raise _BadRow(rows[0], f"a turn is a whole number from 0, not {turn:g}")
    action = Action(label, turn=None if turn is None else int(turn))
    if not any(row.key or row.value for row in rows):
        return action
    action.keys = _require(rows, "key", table)
    if rows[0].rank_score is not None:  # rows without one sort last
        scores = _require(rows, "rank_score", table)
        action.rank_scores = np.array(scores, table.dtypes["rank_score"])
    if "rank" in table.columns and set(_column(rows, "rank")) != {None}:
        _require(rows, "rank", table)
    if "value" in table.columns:
        values = _require(rows, "value", table, "; write 0 if it is unjudged")
        action.values = np.array(values, table.dtypes["value"])
    action.texts = _column(rows, "text") if "text" in table.columns else None
    action.payloads = _column(rows, "payload") if "payload" in table.columns else None
    if 2 * len(set(action.keys)) <= len(rows):
        _refuse_twins(rows)
    return action


def _refuse_twins(rows: Rows) -> None:
    if min(Counter((row.key, row.rank_score) for row in rows).values()) > 1:
        raise _BadRow(
            rows[0],
            f"every row of action {rows[0].action!r:.80} is there twice. Drop the repeated rows, "
            "or if the rollout took the action twice, give each its own label, such as its index",
        )


def _require(rows: Rows, field: str, table: SortedTable, advice: str = "") -> list[Any]:
    """The field's cells, of which none may be empty if the table has its column."""
    cells = _column(rows, field)
    if None in cells and field in table.columns:
        cause = f"the {field} is missing from column {table.columns[field][0]!r}{advice}"
        raise _BadRow(rows[cells.index(None)], cause)
    return cells


def _only(rows: Rows, cells: list[Any], rule: str) -> Any:
    """The one value that the rows give, or None. Some may leave it out."""
    given = set(cells) - {None}
    if len(given) > 1:
        first, other = sorted(given)[:2]
        there = rows[cells.index(first)].number
        cause = f"{rule}, but it is {other!r:.80} here and {first!r:.80} in row {there}"
        raise _BadRow(rows[cells.index(other)], cause)
    return given.pop() if given else None


def _column(rows: Rows, field: str) -> list[Any]:
    return list(map(attrgetter(field), rows))


def _split(rows: Iterable[TableRow], *fields: str) -> Iterator[Rows]:
    return (list(run) for _, run in itertools.groupby(rows, attrgetter(*fields)))
