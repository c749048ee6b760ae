"""Reads the groups of a file, whether it is JSON, a log or a table."""

from __future__ import annotations

import codecs
import io
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any, TextIO

from casi.errors import InvalidInputError
from casi.files.columns import Columns, Names
from casi.files.entry import Entry
from casi.files.json_files import json_values
from casi.files.opening import STDIN, FilePath, as_text, file_name, open_binary, require_arrow
from casi.files.schema import group_from_data, group_from_json
from casi.files.transcripts import HOW_TO_NAME, starts_a_log, transcript_entries
from casi.groups import Group

# The second choice is JSON Lines whose first line is broken.
_JSON = re.compile(rb'\s*([{\[]|\Z|[^\t\n]*\n\s*\{")')


def read_groups(path: FilePath, **columns: Names) -> Iterator[Group | InvalidInputError]:
    """The groups of a file, or of standard input for "-". A bad one's error takes its place.

    For a CSV, TSV or Parquet file, `columns` are those of `groups_from_table`.
    """
    return (entry.content for entry in read_entries(path, **columns))


def read_entries(path: FilePath, **columns: Names) -> Iterator[Entry]:
    """As `read_groups`, with where each group stands."""
    name = file_name(path)
    try:
        if path != STDIN and os.path.isdir(path):
            yield from _table_entries(name, None, columns)
            return
        with open_binary(path) as (content, bytes_read):
            if _JSON.match(content.peek(1).removeprefix(codecs.BOM_UTF8)):
                with as_text(content) as text:
                    for entry in _json_entries(text, columns):
                        entry.progress = bytes_read()
                        yield entry.name_in(name)
            else:
                yield from _table_entries(name, content, columns)
    except InvalidInputError as error:
        yield Entry(error, "", name)


def _json_entries(text: TextIO, columns: Columns) -> Iterator[Entry]:
    values, ahead = itertools.tee(json_values(text, group_from_json))
    if starts_a_log((value for _, value in ahead), columns):
        return transcript_entries(values, columns)
    return itertools.starmap(_json_entry, values)


def _json_entry(place: str, value: Any) -> Entry:
    if isinstance(value, Group | InvalidInputError):
        return Entry(value, getattr(value, "id", ""), place)
    id = value.get("id") if isinstance(value, dict) else None
    id = str(id) if isinstance(id, str | int) else ""
    try:
        return Entry(group_from_data(value), id, place)
    except InvalidInputError as error:
        if isinstance(value, dict) and value.keys().isdisjoint(("rollouts", "actions")):
            error = InvalidInputError(f"{error}. {HOW_TO_NAME}")
        return Entry(error, id, place)


def _table_entries(name: str, content: io.BufferedReader | None, given: Columns) -> Iterator[Entry]:
    """A folder has no `content`."""
    size = os.path.getsize(name) if os.path.isfile(name) else 0
    try:
        require_arrow()
        from casi.files.table_files import read_file, read_folder
        from casi.files.table_groups import table_entries

        table = read_folder(name, given) if content is None else read_file(content, given)
        yield from (entry.name_in(name) for entry in table_entries(table, size))
    except InvalidInputError as error:
        raise InvalidInputError(f"{name}: {error}") from None
