"""Groups from a data frame with one row for each candidate."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

from casi.errors import InvalidInputError
from casi.files.columns import Names, choose_columns
from casi.groups import Group
from casi.options import Options

if TYPE_CHECKING:
    from casi.files.table import Batch

_BATCH_ROWS = 2**18
_GAPS = ("None", "nan", "<NA>")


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
    # Arrow is slow to import, and trainers import this package only to record groups.
    from casi.files.table import Table
    from casi.files.table_groups import table_groups

    names = _column_names(frame)
    chosen = choose_columns(columns, list(map(str, names)))
    used = [name for name in names if any(str(name) in each for each in chosen.values())]
    outcomes: list[Group | InvalidInputError] = []
    for each in table_groups(Table.read(_batches(frame, used), chosen)):
        if isinstance(each.content, Group):
            each.content.options = options or Options()
            outcomes.append(each.content)
        else:
            error = InvalidInputError(f"row {each.row}, group {each.id!r:.80}: {each.content}")
            if not return_exceptions:
                raise error
            outcomes.append(error)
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


def _batches(frame: Any, names: list[Any]) -> Iterator[Batch]:
    import pyarrow as pa

    def to_arrow(column: Any) -> Any:
        if isinstance(column, pa.Array | pa.ChunkedArray):
            return column
        if hasattr(column, "to_arrow"):
            return column.to_arrow()
        try:
            return pa.array(column, from_pandas=True)
        except (pa.ArrowException, OverflowError):  # Python objects of several types
            return pa.array([None if str(c) in _GAPS else str(c) for c in column])

    try:
        table = pa.table({str(name): to_arrow(frame[name]) for name in names})
    except pa.ArrowInvalid as error:
        raise InvalidInputError(f"the columns do not make a table: {error}") from None
    yield from table.to_batches(_BATCH_ROWS)
