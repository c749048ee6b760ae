"""Reads tables from CSV, TSV and Parquet files."""

from __future__ import annotations

import csv
import io
import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.dataset
import pyarrow.parquet

from casi.errors import InvalidInputError
from casi.files.columns import NUMBERS, Columns, choose_columns, count_known, used_columns
from casi.files.opening import LOOKS_LIKE_A_RUN, NOT_UTF8, PARQUET, binary_kind, require_utf8
from casi.files.runs import looks_like_a_run
from casi.files.table import SortedTable

MAX_ROW_BYTES = 2**22
MAX_TITLE_LINES = 20
_QUOTED_CELL = re.compile(rb'"(?<![^\t\n]")([^"]*(?:""[^"]*)*)"(?![^\t\r\n])')
_TWO_READINGS = r"^\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*$"


def read_file(file: io.BufferedReader, given: Columns) -> SortedTable:
    kind = binary_kind(file)
    if kind not in (None, PARQUET):
        raise InvalidInputError(f"this is {kind}; save it as CSV, Parquet or JSON")
    return _read_parquet(file, given) if kind else _read_csv(file, given)


def read_folder(folder: str, given: Columns) -> SortedTable:
    """The parts that Spark and its like write, with a column for each NAME=VALUE in their paths."""
    try:
        parts = pyarrow.dataset.dataset(folder, partitioning="hive")
        # By itself, Arrow knows only the columns of the first file.
        schemas = [parts.schema, *(part.physical_schema for part in parts.get_fragments())]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        columns = choose_columns(given, schema.names)
        parts = pyarrow.dataset.dataset(folder, schema, partitioning="hive")
        return SortedTable(parts.to_table(used_columns(columns)), columns)
    except (pa.ArrowException, OSError) as error:
        raise InvalidInputError(f"a folder must hold one table's Parquet files: {error}") from None


def _read_parquet(file: io.BufferedReader, given: Columns) -> SortedTable:
    try:
        # Its index is at the end, which neither a pipe nor gzip can seek.
        is_plain = isinstance(file.raw, io.FileIO) and file.seekable()
        parquet = pyarrow.parquet.ParquetFile(file if is_plain else pa.BufferReader(file.read()))
        columns = choose_columns(given, parquet.schema_arrow.names)
        return SortedTable(parquet.read(used_columns(columns), use_threads=False), columns)
    except pa.ArrowException as error:
        raise InvalidInputError(f"not a whole Parquet file: {error}") from None


def _read_csv(file: io.BufferedIOBase, given: Columns) -> SortedTable:
    """Rows are numbered as a spreadsheet shows them."""
    header_row, line, delimiter, header = _read_header(file, given)
    columns = choose_columns(given, header)
    is_quoted = True
    if delimiter == "\t" and '"' not in line:
        file = io.BytesIO(body := file.read())
        is_quoted = _is_quoted(body, len(header))
        del body
    with file:
        cells = _read_cells(file, header, used_columns(columns), header_row, delimiter, is_quoted)
    # Where the decimal mark is a comma, spreadsheets save with semicolons or tabs.
    numeric = [columns[field][0] for field in NUMBERS if field in columns]
    if delimiter == ";" or (delimiter != "," and _has(",", [cells[name] for name in numeric])):
        cells = _with_decimal_points(cells, numeric, header_row + 1)
    return SortedTable(cells, columns, header_row + 1)


def _read_header(file: io.BufferedIOBase, given: Columns) -> tuple[int, str, str, list[str]]:
    """The first line with two names that we look for: its number, text, delimiter and cells."""
    rows = []
    for number in range(1, MAX_TITLE_LINES + 1):
        line = file.readline(csv.field_size_limit()).decode("utf-8-sig", "surrogateescape")
        require_utf8(line)
        if "\r" in line.rstrip():
            raise InvalidInputError("its lines end in a carriage return alone; save it with LF")
        delimiter = max(",\t;|", key=line.count)
        cells = next(csv.reader([line], delimiter=delimiter), [])
        if count_known(given, cells) > 1:
            return number, line, delimiter, cells
        if line.strip() and not line.startswith("#"):
            rows.append((line, cells))
    line, cells = rows[0] if rows else ("", [])
    if looks_like_a_run(line):
        raise InvalidInputError(LOOKS_LIKE_A_RUN)
    if len(cells) > 1:
        choose_columns(given, cells)  # says what is missing
    raise InvalidInputError(f"neither JSON nor a table with a header: it begins {line!r:.80}")


def _is_quoted(body: bytes, width: int) -> bool:
    """Whether a TSV's quotation marks are its writer's, or the text's own, as in a phrase query.

    A writer leaves no mark outside a quoted cell, and quotes a cell only if it has to.
    """
    marks, had_to, with_comma = 0, False, None
    for found in _QUOTED_CELL.finditer(body):
        cell = found[1]
        if b"\n" in cell and cell.count(b"\t") == cell.count(b"\n") * (width - 1):
            return False  # whole rows lie between the two marks
        marks += 2 + cell.count(b'"')
        had_to = had_to or not cell or any(mark in cell for mark in b'"\t\n')
        with_comma = found[0] if b"," in cell and with_comma != b"" else b""
    if marks != body.count(b'"'):
        return False
    if with_comma and not had_to:  # Excel also quotes for a comma
        raise InvalidInputError(
            f"the quotation marks of {with_comma.decode(errors='replace')!r:.80} could be the "
            "text's own, or a spreadsheet's. Save the table as CSV or Parquet"
        )
    return had_to


def _read_cells(
    file: Any, header: list[str], used: list[str], header_row: int, delimiter: str, is_quoted: bool
) -> pa.Table:
    """As text, or the key 007 would become 7."""
    ragged = []

    def on_ragged_row(row: Any) -> str:
        if not row.text.replace(delimiter, "").strip():
            return "skip"
        ragged.append(row)
        return "error"

    try:
        return pyarrow.csv.read_csv(
            file,
            pyarrow.csv.ReadOptions(
                column_names=header, block_size=MAX_ROW_BYTES, use_threads=False
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                quote_char=is_quoted and '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged_row,
            ),
            pyarrow.csv.ConvertOptions(
                include_columns=used,
                column_types=dict.fromkeys(used, pa.string()),
                strings_can_be_null=True,
                null_values=[""],
            ),
        )
    except pa.ArrowInvalid as error:
        cause = str(error)
    if "Empty CSV file" in cause:
        return pa.table(dict.fromkeys(used, pa.array([], pa.string())))
    if ragged:
        cause = (
            f"row {header_row + ragged[0].number} has {ragged[0].actual_columns} cells, where the "
            f"header has {len(header)}: {ragged[0].text!r:.120}"
        )
    elif found := re.search(r"Row #(\d+).*invalid UTF8", cause):
        cause = f"row {header_row + int(found[1])} is {NOT_UTF8}"
    elif "straddl" in cause:
        cause = f"a row is over {MAX_ROW_BYTES:,} bytes, or a quotation mark is never closed"
    raise InvalidInputError(cause)


def _with_decimal_points(table: pa.Table, names: list[str], first_row: int) -> pa.Table:
    """1,250 and 1.250 are fractions only if other numbers show that this is the decimal mark."""
    doubtful = {name: pc.match_substring_regex(table[name], _TWO_READINGS) for name in names}
    sure = [table[name].filter(pc.invert(doubtful[name])) for name in names]
    marks = [mark for mark in ",." if _has(mark, sure)]
    for name in names:
        cells, refused = table[name], doubtful[name]
        if len(marks) == 1:
            refused = pc.and_not(refused, pc.match_substring(cells, marks[0]))
        if (row := pc.index(refused, True).as_py()) >= 0:
            raise InvalidInputError(
                f"row {first_row + row}: {cells[row].as_py()!r} in column {name!r:.80} could have "
                "a decimal mark or a thousands separator. Save the table with commas between its "
                "cells, decimal points and no thousands separators"
            )
        points = pc.replace_substring_regex(cells, r"^([^.,]*\d),(\d[^.,]*)$", r"\1.\2")
        table = table.set_column(table.column_names.index(name), name, points)
    return table


def _has(mark: str, columns: list[pa.ChunkedArray]) -> bool:
    return any(pc.any(pc.match_substring(cells, mark)).as_py() for cells in columns)
