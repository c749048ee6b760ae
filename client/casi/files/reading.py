"""Reads the groups of a file, whether it is JSON or a table."""

from __future__ import annotations

import codecs
import contextlib
import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from casi.errors import CasiError, InvalidInputError
from casi.files.columns import Columns, Names
from casi.files.json_files import parse_groups
from casi.files.opening import (
    PARQUET,
    STDIN,
    FilePath,
    as_text,
    binary_kind,
    file_name,
    open_binary,
)
from casi.groups import Group

# The second choice is JSON Lines whose first line has lost its start.
_JSON = re.compile(rb'\s*([{\[]|\Z|.*\n\s*\{.*"(rollouts|actions)")')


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
    """What a table calls each rollout."""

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
            with _naming(name):
                yield from _table_entries(name, None, columns)
            return
        with open_binary(path) as (content, bytes_read), _naming(name):
            if _JSON.match(content.peek(1).removeprefix(codecs.BOM_UTF8)):
                yield from _json_entries(name, content, bytes_read)
            else:
                yield from _table_entries(name, content, columns)
    except InvalidInputError as error:
        yield Entry(error, "", name)


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(f"{name}: {error}") from None


def _json_entries(
    name: str, content: io.BufferedReader, bytes_read: Callable[[], int]
) -> Iterator[Entry]:
    with as_text(content) as text:
        for line, id, group in parse_groups(text):
            yield _entry(group, id, f"{name}, line {line}", bytes_read())


def _table_entries(
    name: str, content: io.BufferedReader | None, columns: Columns
) -> Iterator[Entry]:
    """A folder has no `content`."""
    # Arrow is slow to import.
    from casi.files.table_files import read_csv, read_parquet, read_parquet_folder
    from casi.files.table_groups import table_groups

    if content is None:
        table = read_parquet_folder(name, columns)
    elif (kind := binary_kind(content)) is None:
        table = read_csv(content, columns)
    elif kind == PARQUET:
        table = read_parquet(content, columns)
    else:
        raise InvalidInputError(f"this is {kind}; save it as CSV, Parquet or JSON")
    size = os.path.getsize(name) if os.path.isfile(name) else 0
    for each in table_groups(table):
        progress = round(each.share_done * size)
        yield _entry(
            each.content, each.id, f"{name}, row {each.row}", progress, each.rollout_labels
        )


def _entry(
    content: Group | InvalidInputError,
    id: str,
    place: str,
    progress: int,
    rollout_labels: Sequence[str] = (),
) -> Entry:
    if id:
        place += f", group {id!r:.80}"
    if isinstance(content, InvalidInputError):
        content = InvalidInputError(f"{place}: {content}")
    return Entry(content, id, place, progress, rollout_labels)
