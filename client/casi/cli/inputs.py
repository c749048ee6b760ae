"""The files that a command is given."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence

import click

from casi.cli.terminal import progress
from casi.files import Entry, read_entries
from casi.groups import Group
from casi.options import Options

files_argument = click.argument(
    "files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, allow_dash=True)
)


@contextlib.contextmanager
def entries_with_progress(files: Sequence[str], flags: Options) -> Iterator[Iterator[Entry]]:
    """The files' groups, with `flags` laid over their options, under a progress bar."""
    sizes = [os.path.getsize(file) if os.path.isfile(file) else 0 for file in files]

    def entries(set_done: Callable[[int], None]) -> Iterator[Entry]:
        before = 0
        for file, size in zip(files, sizes, strict=True):
            for entry in read_entries(file):
                if isinstance(entry.content, Group):
                    entry.content.options = flags.over(entry.content.options)
                yield entry
                set_done(before + entry.bytes_read)
            before += size

    with progress("Groups", sum(sizes) if all(sizes) else None) as set_done:
        yield entries(set_done)
