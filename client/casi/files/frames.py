"""Groups from a data frame with one row for each candidate."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, overload

from casi.errors import InvalidInputError
from casi.files.columns import Names, choose_columns, used_columns
from casi.files.opening import require_arrow
from casi.groups import Group
from casi.options import Options


@overload
def groups_from_table(
    frame: Any,
    *,
    options: Options | None = None,
    return_exceptions: Literal[False] = False,
    **columns: Names,
) -> list[Group]: ...
@overload
def groups_from_table(
    frame: Any, *, options: Options | None = None, return_exceptions: bool, **columns: Names
) -> list[Group | InvalidInputError]: ...
def groups_from_table(
    frame: Any, *, options: Options | None = None, return_exceptions: bool = False, **columns: Names
) -> list[Any]:
    """The groups in a table with one row for each candidate, in order of id.

    The rows may be in any order. A row with no key is an action that found nothing.

    Args:
        frame: A pandas or Polars frame, an Arrow table, or a dict of columns.
        options: The options of every group.
        return_exceptions: Put a bad group's error in its place, where it would be raised.
        **columns: The column that holds each field, by default the one of the field's own name,
            or None for none. `group`, `rollout`, `action` and `key` say which candidate a row is,
            and take a list where several columns do so together. The other fields are optional:
            `rank_score` or `distance`, `rank`, `value`, `text`, `payload`, `turn`, `advantage`,
            `reward`, `query`, and `context`, which is a list of columns and has no default.
    """
    require_arrow()
    from casi.files.table import SortedTable, arrow_table
    from casi.files.table_groups import table_entries

    names = _column_names(frame)
    chosen = choose_columns(columns, list(map(str, names)))
    used = {str(name): frame[name] for name in names if str(name) in used_columns(chosen)}
    outcomes: list[Group | InvalidInputError] = []
    for entry in table_entries(SortedTable(arrow_table(used), chosen)):
        if isinstance(content := entry.name_in().content, Group):
            content.options = options or Options()
        elif not return_exceptions:
            raise content
        outcomes.append(content)
    return outcomes


def _column_names(frame: Any) -> list[Any]:
    if isinstance(frame, Mapping):
        return list(frame)
    for attribute in ("column_names", "columns"):
        if hasattr(type(frame), attribute) and hasattr(frame, "__len__"):
            return list(getattr(frame, attribute))
    raise InvalidInputError(
        f"expected a pandas or Polars frame or an Arrow table, not {type(frame).__name__}"
    )
