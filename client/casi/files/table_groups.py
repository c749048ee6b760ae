"""Builds groups from a table's sorted rows, one at a time."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from casi.errors import InvalidInputError
from casi.files.entry import Entry
from casi.files.table import Rows, SortedTable
from casi.groups import Action, Group, Rollout


class _BadRow(Exception):
    def __init__(self, rows: Rows, index: int, cause: str) -> None:
        super().__init__(cause)
        self.number = rows["number"][index]


def table_entries(table: SortedTable, size: int = 0) -> Iterator[Entry]:
    """Each group, in order of id. Their progress runs up to `size`."""
    count = 0
    for rows in (group for batch in table.batches() for group in _split(batch, "group")):
        count += len(rows["number"])
        rollouts = list(_split(rows, "rollout"))
        id, labels = _first(rows, "group") or "", [_first(r, "rollout") or "" for r in rollouts]
        content: Group | InvalidInputError
        try:
            for index, cause in enumerate(rows.get("fault", ())):
                if cause:
                    raise _BadRow(rows, index, cause)
            query = _only(rows, "query", "group") or ""
            content = Group([_rollout(each, table) for each in rollouts], id=id, query=query)
            number = min(rows["number"])
        except _BadRow as fault:
            content, number = InvalidInputError(str(fault)), fault.number
        yield Entry(content, id, f"row {number}", size * count // table.length, labels)


def _rollout(rows: Rows, table: SortedTable) -> Rollout:
    """A row with neither an action nor a key stands for a rollout with no actions."""
    _require(rows, "rollout", table)
    actions = [each for each in _split(rows, "turn", "action") if any(each["action"] + each["key"])]
    if actions and _first(actions[0], "turn") is not None:  # those without one sort last
        _require(actions[-1], "turn", table)
    context = {
        name: _only(rows, f"context {name!r}", "rollout")
        for name in table.columns.get("context", ())
    }
    return Rollout(
        [_action(each, table) for each in actions],
        _only(rows, "advantage", "rollout") if "advantage" in rows else 0.0,
        reward=_only(rows, "reward", "rollout"),
        context={name: text for name, text in context.items() if text},
    )


def _action(rows: Rows, table: SortedTable) -> Action:
    """A row with no key stands for an action that found nothing."""
    label, turn = _require(rows, "action", table)[0], _first(rows, "turn")
    if turn is not None and not (0 <= turn < 2**31 and turn.is_integer()):
        raise _BadRow(rows, 0, f"a turn is a whole number from 0, not {turn:g}")
    action = Action(label, turn=None if turn is None else int(turn))
    if not (any(rows["key"]) or any(rows.get("value", ()))):
        return action
    action.keys = _require(rows, "key", table)
    if _first(rows, "rank_score") is not None:
        action.rank_scores = np.array(_require(rows, "rank_score", table))
    if set(rows.get("rank", ())) - {None}:
        _require(rows, "rank", table)
    if values := _require(rows, "value", table, "; write 0 if it is unjudged"):
        action.values = np.array(values, table.value_type)
    action.texts, action.payloads = rows.get("text"), rows.get("payload")
    candidates = zip(action.keys, rows.get("rank_score", action.keys), strict=True)
    if 2 * len(set(action.keys)) <= len(action.keys) and min(Counter(candidates).values()) > 1:
        cause = (
            f"every row of action {label!r:.80} is there twice. Drop the repeated rows, or if the "
            "rollout took the action twice, give each its own label, such as its index"
        )
        raise _BadRow(rows, 0, cause)
    return action


def _require(rows: Rows, field: str, table: SortedTable, advice: str = "") -> list[Any]:
    """The field's cells, of which none may be empty if the table has its column."""
    if None in (cells := rows.get(field, [])):
        cause = f"the {field} is missing from column {table.columns[field][0]!r}{advice}"
        raise _BadRow(rows, cells.index(None), cause)
    return cells


def _only(rows: Rows, field: str, owner: str) -> Any:
    """The one value that the rows give, or None. Some may leave it out."""
    cells = rows.get(field, [])
    first, *others = sorted(set(cells) - {None}) or [None]
    if others:
        there = f"{first!r:.80} in row {rows['number'][cells.index(first)]}"
        cause = f"a {owner} has one {field}, but it is {others[0]!r:.80} here and {there}"
        raise _BadRow(rows, cells.index(others[0]), cause)
    return first


def _first(rows: Rows, field: str) -> Any:
    return rows[field][0] if field in rows else None


def _split(rows: Rows, *fields: str) -> Iterator[Rows]:
    """Where any of these fields changes."""
    blank, stop = [None] * len(rows["number"]), 0
    for _, run in itertools.groupby(zip(*(rows.get(each, blank) for each in fields), strict=True)):
        start, stop = stop, stop + len(list(run))
        yield {field: cells[start:stop] for field, cells in rows.items()}
