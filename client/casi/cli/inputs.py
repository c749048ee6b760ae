"""The files that a command is given."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Sequence

import click

from casi.errors import InvalidInputError
from casi.files import Entry, read_entries
from casi.files.opening import file_name
from casi.groups import Group
from casi.options import Options

files_argument = click.argument(
    "files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, allow_dash=True)
)


def total_bytes(files: Sequence[str]) -> int | None:
    """What the entries' `progress` runs up to, unless a file is a pipe."""
    return sum(map(_size, files)) if all(map(os.path.isfile, files)) else None


def read_files(files: Sequence[str], flags: Options) -> Iterator[Entry]:
    """The files' groups, with `flags` laid over their options."""
    before = 0
    for file in files:
        entry = None
        for entry in read_entries(file):
            if isinstance(entry.content, Group):
                entry.content.options = flags.over(entry.content.options)
            yield dataclasses.replace(entry, progress=before + entry.progress)
        if entry is None:  # more likely a failed export than a wish for no results
            yield Entry(InvalidInputError(f"{file_name(file)}: has no groups"), "", file, before)
        before += _size(file)


def _size(file: str) -> int:
    return os.path.getsize(file) if os.path.isfile(file) else 0
