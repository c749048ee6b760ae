"""Reads CSV, TSV and Parquet files into a `Table`, a batch of rows at a time."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.dataset
import pyarrow.parquet

from casi.errors import InvalidInputError
from casi.files.columns import NUMBERS, Columns, choose_columns, count_known
from casi.files.opening import NOT_UTF8, require_utf8
from casi.files.runs import looks_like_a_run
from casi.files.table import Batch, Table

MAX_ROW_BYTES = 2**22
_MOST_TITLE_LINES = 20
_DELIMITERS = ",\t;|"


def read_parquet(file: io.BufferedReader, given: Columns) -> Table:
    try:
        # Its index is at the end, which neither a pipe nor gzip can seek.
        is_plain = isinstance(file.raw, io.FileIO) and file.seekable()
        source = file if is_plain else pa.BufferReader(file.read())
        parquet = pyarrow.parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
        columns = choose_columns(given, parquet.schema_arrow.names)
        return Table.read(parquet.iter_batches(columns=_used(columns), use_threads=False), columns)
    except pa.ArrowException as error:
        raise InvalidInputError(f"not a whole Parquet file: {error}") from None


def read_parquet_folder(folder: str, given: Columns) -> Table:
    """The parts that Spark and its like write, with a column for each NAME=VALUE in their paths."""
    try:
        parts = pyarrow.dataset.dataset(folder, format="parquet", partitioning="hive")
        columns = choose_columns(given, parts.schema.names)
        batches = parts.to_batches(
            columns=_used(columns), batch_readahead=1, fragment_readahead=1, use_threads=False
        )
        return Table.read(batches, columns)
    except (pa.ArrowException, OSError) as error:
        raise InvalidInputError(f"a folder must hold one table's Parquet files: {error}") from None


def read_csv(file: io.BufferedIOBase, given: Columns) -> Table:
    """Rows are numbered as a spreadsheet shows them."""
    header_row, delimiter, header = _read_header(file, given)
    columns = choose_columns(given, header)
    if delimiter == "\t":
        batches = _refuse_swallowed_rows(
            _csv_batches(file, delimiter, header, [], header_row), header_row
        )
    else:
        batches = _csv_batches(file, delimiter, header, _used(columns), header_row)
    if delimiter == ";":  # as spreadsheets save where the decimal mark is a comma
        numeric = {columns[field][0] for field in columns if field in NUMBERS}
        batches = (_with_decimal_points(batch, numeric) for batch in batches)
    return Table.read(batches, columns, first_row=header_row + 1)


def _read_header(file: io.BufferedIOBase, given: Columns) -> tuple[int, str, list[str]]:
    """The first line with two names that we look for. Raises for a file that has none."""
    rows = []
    for number in range(1, _MOST_TITLE_LINES + 1):
        line = file.readline(csv.field_size_limit()).decode("utf-8-sig", "surrogateescape")
        require_utf8(line)
        if "\r" in line.rstrip():
            raise InvalidInputError("its lines end in a carriage return alone; save it with LF")
        delimiter = max(_DELIMITERS, key=line.count)
        cells = next(csv.reader([line], delimiter=delimiter), [])
        if count_known(given, cells) > 1:
            return number, delimiter, cells
        if line.strip() and not line.startswith("#"):
            rows.append((line, cells))
    line, cells = rows[0] if rows else ("", [])
    if looks_like_a_run(line):
        raise InvalidInputError("this looks like a run or its qrels. A run needs --qrels FILE")
    if len(cells) > 1:
        choose_columns(given, cells)  # says what is missing
    raise InvalidInputError(f"neither JSON nor a table with a header: it begins {line!r:.80}")


def _csv_batches(
    file: io.BufferedIOBase, delimiter: str, header: list[str], used: list[str], header_row: int
) -> Iterator[Batch]:
    """With no column named in `used`, all are read."""
    ragged = []

    def on_ragged_row(row: Any) -> str:
        if not row.text.replace(delimiter, "").strip():
            return "skip"
        ragged.append(row)
        return "error"

    try:
        yield from pyarrow.csv.open_csv(
            file,
            pyarrow.csv.ReadOptions(
                column_names=header, block_size=MAX_ROW_BYTES, use_threads=False
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged_row,
            ),
            # As text, or the key 007 would become 7.
            pyarrow.csv.ConvertOptions(
                include_columns=used,
                column_types=dict.fromkeys(header, pa.large_string()),
                strings_can_be_null=True,
                null_values=[""],
            ),
        )
    except pa.ArrowInvalid as error:
        if ragged:
            raise InvalidInputError(
                f"row {header_row + ragged[0].number} has {ragged[0].actual_columns} cells, where "
                f"the header has {len(header)}: {ragged[0].text!r:.120}"
            ) from None
        if found := re.search(r"Row #(\d+).*invalid UTF8", str(error)):
            raise InvalidInputError(f"row {header_row + int(found[1])} is {NOT_UTF8}") from None
        if "straddl" in str(error):
            raise InvalidInputError(
                f"a row is over {MAX_ROW_BYTES:,} bytes, or a quotation mark is never closed"
            ) from None
        if "Empty CSV file" not in str(error):
            raise InvalidInputError(str(error)) from None


def _refuse_swallowed_rows(batches: Iterator[Any], header_row: int) -> Iterator[Batch]:
    """TSV is often written with no quoting, so a text's own quotation mark opens a quoted cell."""
    row = header_row + 1
    for batch in batches:
        for index, cells in enumerate(batch.columns):
            start_of_a_row = rf"\n([^\t\n]*\t){{{max(index, 1)}}}"
            if (
                found := pc.index(pc.match_substring_regex(cells, start_of_a_row), True).as_py()
            ) >= 0:
                raise InvalidInputError(
                    f"row {row + found} opens a quotation mark that takes in the rows after it. "
                    "Write the file with quoting, as csv.writer and pandas do"
                )
        row += len(batch)
        yield batch


def _with_decimal_points(batch: Any, numeric: set[str]) -> Batch:
    return {
        name: pc.replace_substring(batch[name], ",", ".") if name in numeric else batch[name]
        for name in batch.column_names
    }


def _used(columns: dict[str, list[str]]) -> list[str]:
    return list({name: None for names in columns.values() for name in names})
