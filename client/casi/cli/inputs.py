"""The files that a command is given."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from casi.cli.terminal import plain_errors
from casi.client import Client
from casi.errors import InvalidInputError
from casi.files import Entry, read_entries
from casi.files.opening import file_name
from casi.files.trec import Collection
from casi.groups import Group
from casi.options import Options


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Group files and tables, or with a `collection`, runs and their qrels."""

    files: Sequence[str]
    collection: Collection | None = None

    @property
    def total(self) -> int | None:
        """What the entries' `progress` runs up to, unless a file is a pipe."""
        if self.collection:
            return len(self.collection.topics)
        return sum(map(_size, self.files)) if all(map(os.path.isfile, self.files)) else None

    def entries(self, client: Client, flags: Options) -> Iterator[Entry]:
        """The groups, with `flags` laid over their options."""
        if self.collection:
            # Runs' scores are not comparable, and a user's evaluator takes no discount.
            discount = "dcg" if client.describe().defaults.discount else None
            return self.collection.entries(flags.over(Options(fusion="rrf", discount=discount)))
        return self._read_files(flags)

    def _read_files(self, flags: Options) -> Iterator[Entry]:
        before = 0
        for file in self.files:
            entry = None
            for entry in read_entries(file):
                if isinstance(entry.content, Group):
                    entry.content.options = flags.over(entry.content.options)
                yield dataclasses.replace(entry, progress=before + entry.progress)
            if entry is None:  # more likely a failed export than a wish for no results
                error = InvalidInputError(f"{file_name(file)}: has no groups")
                yield Entry(error, "", file, before)
            before += _size(file)


def input_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds FILES and the flags that say how to read them. The command gets `inputs: Inputs`."""

    @click.argument(
        "files",
        nargs=-1,
        required=True,
        type=click.Path(exists=True, dir_okay=False, allow_dash=True),
    )
    @click.option(
        "--qrels",
        type=click.Path(exists=True, dir_okay=False),
        help="Relevance judgments. FILES are then runs, one for each action.",
    )
    @functools.wraps(command)
    def with_inputs(files: Sequence[str], qrels: str | None, **arguments: Any) -> None:
        with plain_errors():
            inputs = Inputs(files, Collection.read(files, qrels) if qrels else None)
        command(inputs=inputs, **arguments)

    return with_inputs


def _size(file: str) -> int:
    return os.path.getsize(file) if os.path.isfile(file) else 0
