"""A table of candidates, from whatever cells its columns hold to sorted rows of plain values."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from casi.errors import InvalidInputError
from casi.files.columns import LABELS, NUMBERS
from casi.files.runs import scores_oppose_ranks
from casi.keys import key_string

_BATCH_ROWS = 2**16
_TEXT = pa.large_string()
_NO_NUMBER = ["", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n"]

Rows = dict[str, list[Any]]
"""Some rows, as the cells of each field that the table has. An empty cell is None.

`number` is what the user calls a row, and `fault` is what is wrong with one of its numbers.
"""


class SortedTable:
    """Raises for a fault that cannot be kept to one group."""

    def __init__(self, cells: pa.Table, columns: Mapping[str, list[str]], first_row: int = 0):
        self.columns, self.length, self._first_row = dict(columns), len(cells), first_row
        self._fields = fields = {f: _labels(cells, columns[f], f) for f in LABELS if f in columns}
        for name in columns.get("context", ()):
            fields[f"context {name!r}"] = _labels(cells, [name], "context")
        for field in filter(columns.__contains__, NUMBERS):
            numbers, faults = _numbers(cells, columns[field][0])
            fields[field] = numbers.cast(pa.float64())
            if faults is not None:
                fields["fault"] = pc.coalesce(fields.get("fault", faults), faults)
            if field == "value":  # its precision decides what counts as rounding
                self.value_type = np.dtype(f"f{numbers.type.byte_width}")
        if "distance" in columns:
            fields["rank_score"] = pc.subtract(0.0, fields.pop("distance"))
            self.columns["rank_score"] = columns["distance"]

    def batches(self) -> Iterator[Rows]:
        """Whole groups, sorted by group, rollout, turn and action, best candidate first."""
        order, starts = self._order().to_numpy(), np.zeros(0, int)
        if "group" in self._fields:
            starts = 1 + np.flatnonzero(np.diff(self._fields["group"].indices.take(order)))
        batches = np.split(order, starts[np.diff(starts // _BATCH_ROWS, prepend=0) > 0])
        for batch in batches:
            rows = {field: _plain(cells.take(batch)) for field, cells in self._fields.items()}
            if batch is batches[0] and {"rank", "rank_score"} <= rows.keys():
                _refuse_distances(rows)
            yield rows | {"number": (batch + self._first_row).tolist()}

    def _order(self) -> pa.Array:
        pa.default_memory_pool().release_unused()  # the cells, as they were read
        fields = self._fields
        keys: dict[str, pa.Array] = {
            field: _natural_ranks(fields[field]) if field in LABELS else fields[field]
            for field in ("group", "rollout", "turn", "action", "rank_score", "rank")
            if field in fields
        }
        # With neither scores nor ranks, only the rows' own order is left.
        if measures := keys.keys() & {"rank_score", "rank"}:
            keys["key"] = pc.if_else(_any_given(map(keys.get, measures)), fields["key"], None)
        ways = [(field, "descending" if field == "rank_score" else "ascending") for field in keys]
        order = pc.sort_indices(pa.table(keys), ways)
        is_filled = _any_given(fields.values())  # spreadsheets leave empty rows
        if "group" in fields:
            lost = pc.index(pc.and_(is_filled, fields["group"].is_null()), True).as_py()
            if lost >= 0:
                raise InvalidInputError(
                    f"row {self._first_row + lost} has no group: every row needs its own, in "
                    f"column {self.columns['group'][0]!r:.80}"
                )
        return order.filter(is_filled.take(order))


def _refuse_distances(rows: Rows) -> None:
    labels = (rows[field] for field in ("group", "rollout", "turn", "action") if field in rows)
    is_within = [one == other for one, other in itertools.pairwise(zip(*labels, strict=True))]
    with np.errstate(invalid="ignore"):
        steps = np.diff(np.array([rows["rank_score"], rows["rank"]], float))[:, is_within]
    if scores_oppose_ranks(*steps):
        raise InvalidInputError(
            "the scores rise with the ranks, as distances do, but a higher rank_score must be "
            "better. Give their column as the distance, or leave out the rank"
        )


def arrow_table(columns: Mapping[str, Any]) -> pa.Table:
    """The columns of any kind of frame."""

    def to_arrow(column: Any) -> Any:
        if isinstance(column, pa.Array | pa.ChunkedArray):
            return column
        if hasattr(column, "to_arrow"):
            return column.to_arrow()
        try:
            return pa.array(column, from_pandas=True)
        except (pa.ArrowException, OverflowError, UnicodeError):  # objects of several types
            return pa.array(map(_cell_text, column), _TEXT)

    try:
        return pa.table({name: to_arrow(column) for name, column in columns.items()})
    except (ValueError, TypeError) as error:
        raise InvalidInputError(f"the columns do not make a table: {error}") from None


def _cell_text(cell: Any) -> str | None:
    try:
        return key_string(cell).encode(errors="backslashreplace").decode()  # half of an emoji
    except InvalidInputError:  # a fraction in a column of numbers, or a gap
        return None if str(cell) in ("None", "nan", "<NA>") else str(cell)


def _labels(table: pa.Table, names: list[str], field: str) -> pa.Array:
    """Several columns make one label, with "/" between their cells."""
    parts = [_label_column(table[name], name, field) for name in names]
    if len(parts) == 1:
        return parts[0]
    texts = [part.cast(_TEXT).fill_null("") for part in parts]
    joined = pc.binary_join_element_wise(*texts, pa.scalar("/", _TEXT))
    joined = pc.if_else(_any_given(parts), joined, None)
    return joined if field == "key" else joined.dictionary_encode()


def _label_column(cells: pa.ChunkedArray, name: str, field: str) -> pa.Array:
    """Each distinct label is kept once, but for keys, which are mostly different."""
    cells = _decoded(cells)
    if field == "payload" and "binary" in str(cells.type):
        cells = cells.cast(pa.large_binary())
    else:
        cells = _text(cells, name)
    if field == "key":
        return _tidy(cells.combine_chunks(), name, field)
    chunks = cells.dictionary_encode().chunks or [pa.array([], cells.type).dictionary_encode()]
    encoded = pa.concat_arrays(chunks)
    return _tidy(encoded.dictionary, name, field).dictionary_encode().take(encoded.indices)


def _text(cells: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    try:
        if pa.types.is_floating(cells.type):  # as pandas holds integers that have gaps
            cells = pc.if_else(pc.is_nan(cells), None, cells)
            if pc.all(pc.equal(cells, pc.floor(cells))).as_py():
                key_string(np.nanmax(np.abs(cells)))  # refuses ids that may have been rounded
                cells = cells.cast(pa.int64())
        elif isinstance(cells.type, pa.BaseExtensionType):  # a UUID, for one
            return pa.chunked_array([list(map(_cell_text, cells.to_pylist()))], _TEXT)
        return cells.cast(_TEXT)
    except (ValueError, NotImplementedError) as error:
        raise _unreadable(cells, name, error) from None


def _tidy(labels: pa.Array, name: str, field: str) -> pa.Array:
    if field == "payload":
        labels = labels.cast(pa.large_binary())
    elif field not in ("text", "query", "context"):
        labels = _without_point_zero(pc.utf8_trim_whitespace(labels), name, field)
    return pc.if_else(pc.equal(pc.binary_length(labels), 0), None, labels)


def _without_point_zero(labels: pa.Array, name: str, field: str) -> pa.Array:
    """pandas writes 7 as 7.0 once the column has a gap, and so only in some parts of a log."""
    if not pc.any(pc.ends_with(labels, ".0")).as_py():
        return labels
    plain = pc.replace_substring_regex(labels, r"^(-?\d{1,15})\.0$", r"\1")
    if pc.all(pc.match_substring_regex(plain, r"^-?\d*$")).as_py():
        return plain
    if field in ("group", "rollout"):
        twins = labels.filter(pc.and_(pc.not_equal(labels, plain), pc.is_in(plain, labels)))
        if len(twins):
            raise InvalidInputError(
                f"column {name!r:.80} has {twins[0]} both with and without its .0, which could be "
                f"one {field} or two. Write them alike, or rename one"
            )
    return labels


def _numbers(table: pa.Table, name: str) -> tuple[pa.Array, pa.Array | None]:
    """The column's numbers and, if it had to be read as words, what is wrong with each cell."""
    cells, faults = _decoded(table[name]), None
    try:
        if not pa.types.is_floating(cells.type):
            cells = cells.cast(pa.float64(), safe=False)
    except pa.ArrowInvalid:
        cells, faults = _parse_numbers(_text(cells, name).combine_chunks(), name)
    except NotImplementedError as error:
        raise _unreadable(cells, name, error) from None
    return pa.array(np.asarray(cells), from_pandas=True), faults  # which makes NaN a null


def _parse_numbers(cells: pa.Array, name: str) -> tuple[pa.Array, pa.Array]:
    words = pc.ascii_lower(pc.utf8_trim_whitespace(cells))
    for word, number in (("true", "1"), ("false", "0")):
        words = pc.if_else(pc.equal(words, word), number, words)
    valid = pc.match_substring_regex(words, r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|nan)$")
    is_bad = pc.and_not(pc.invert(valid), pc.is_in(words, pa.array(_NO_NUMBER, _TEXT)))
    bad = pc.if_else(is_bad, cells, None).dictionary_encode()
    faults = [f"{c!r:.80} in column {name!r:.80} is not a number" for c in bad.dictionary.tolist()]
    numbers = pc.if_else(valid, words, None).cast(pa.float64())
    return numbers, pa.array(faults, _TEXT).take(bad.indices)


def _natural_ranks(labels: pa.DictionaryArray) -> pa.Array:
    """Numbers that rise with the labels, where "q9" comes before "q10"."""
    padded = pc.replace_substring_regex(labels.dictionary, r"(\d+)", "0" * 20 + r"\1")
    padded = pc.replace_substring_regex(padded, r"0*(\d{20})", r"\1")
    padded = pc.binary_join_element_wise(padded, labels.dictionary, pa.scalar("\0", _TEXT))
    return pc.rank(padded).cast(pa.int32()).take(labels.indices)


def _plain(column: pa.Array) -> list[Any]:
    cells = _decoded(column)
    values = cells.to_numpy(zero_copy_only=False)
    return list(np.where(cells.is_valid(), values, np.array(None)).tolist())


def _any_given(columns: Iterable[Any]) -> pa.Array:
    return functools.reduce(pc.or_, (column.is_valid() for column in columns))


def _decoded(cells: Any) -> Any:
    return cells.cast(cells.type.value_type) if pa.types.is_dictionary(cells.type) else cells


def _unreadable(cells: pa.Array, name: str, error: Exception) -> InvalidInputError:
    cause = "a table has one row for each candidate" if pa.types.is_nested(cells.type) else error
    return InvalidInputError(f"column {name!r:.80} holds {cells.type}: {cause}")
