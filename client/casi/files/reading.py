"""Reads the groups of a file, whether it is JSON, a log or a table."""

from __future__ import annotations

import codecs
import io
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

from casi.errors import CasiError, InvalidInputError
from casi.files.columns import Columns, Names
from casi.files.json_files import json_values
from casi.files.opening import STDIN, FilePath, as_text, file_name, open_binary, require_arrow
from casi.files.schema import Found, group_from_data, group_from_json
from casi.files.transcripts import HOW_TO_NAME, starts_a_log, transcript_groups
from casi.groups import Group

# The second choice is JSON Lines whose first line is broken.
_JSON = re.compile(rb'\s*([{\[]|\Z|[^\t\n]*\n\s*\{")')


@dataclass(frozen=True, slots=True)
class Entry:
    """A group of a file, or the error that stands in its place."""

    content: Group | InvalidInputError
    id: str
    place: str
    """The file, line or row, and id, to put before a message."""
    progress: int = 0
    """How much of the input has been read: bytes of a file, or topics."""
    rollout_labels: Sequence[str] = ()
    """What a table calls each rollout, or its line in a log."""
    is_transcript: bool = False

    def locate(self, error: CasiError) -> str:
        """The message for an error of this entry, whether the reader's or the server's."""
        return str(error) if error is self.content else f"{self.place}: {error}"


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
                    yield from _json_entries(name, text, columns, bytes_read)
            else:
                yield from _table_entries(name, content, columns)
    except InvalidInputError as error:
        yield Entry(error, "", name)


def _json_entries(
    name: str, text: TextIO, columns: Columns, bytes_read: Callable[[], int]
) -> Iterator[Entry]:
    values, ahead = itertools.tee(json_values(text, group_from_json))
    is_log = starts_a_log((value for _, value in ahead), columns)
    del ahead  # or it would keep every value
    groups = (
        transcript_groups(values, columns) if is_log else itertools.starmap(_json_group, values)
    )
    for found in groups:
        yield _entry(name, found, bytes_read(), is_log)


def _json_group(place: str, value: Any) -> Found:
    if isinstance(value, Group | InvalidInputError):
        return Found(place, getattr(value, "id", ""), value)
    id = value.get("id") if isinstance(value, dict) else None
    id = str(id) if isinstance(id, str | int) else ""
    try:
        return Found(place, id, group_from_data(value))
    except InvalidInputError as error:
        if isinstance(value, dict) and value.keys().isdisjoint(("rollouts", "actions")):
            error = InvalidInputError(f"{error}. {HOW_TO_NAME}")
        return Found(place, id, error)


def _table_entries(name: str, content: io.BufferedReader | None, given: Columns) -> Iterator[Entry]:
    """A folder has no `content`."""
    size = os.path.getsize(name) if os.path.isfile(name) else 0
    try:
        require_arrow()
        from casi.files.table_files import read_file, read_folder
        from casi.files.table_groups import table_groups

        table = read_folder(name, given) if content is None else read_file(content, given)
        for found, share_read in table_groups(table):
            yield _entry(name, found, round(share_read * size))
    except InvalidInputError as error:
        raise InvalidInputError(f"{name}: {error}") from None


def _entry(name: str, found: Found, progress: int, is_log: bool = False) -> Entry:
    place = f"{name}, {found.place}" + (f", group {found.id!r:.80}" if found.id else "")
    content = found.content
    if isinstance(content, InvalidInputError):
        content = InvalidInputError(f"{place}: {content}")
    return Entry(content, found.id, place, progress, found.rollout_labels, is_log)
