"""The files that a command is given."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from casi.cli.terminal import plain_errors, printable
from casi.client import Client
from casi.errors import InvalidInputError
from casi.files import Entry, read_entries, transcripts
from casi.files.columns import FIELDS, Columns, check_fields
from casi.files.opening import file_name
from casi.files.trec import Collection
from casi.groups import Group
from casi.options import Discount, Options
from casi.results import ServerInfo
from casi.tokens.pools import as_read
from casi.trainers.agents import has_turns
from casi.trainers.trust import with_trainer_defaults

_SPLIT = (
    "Group {!r:.80} is in both {} and {}, and is read as two groups. If these files are parts of "
    "one table or log, join them, or for Parquet, give their folder."
)


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Logs, group files and tables, or with a `collection`, runs and their qrels."""

    files: Sequence[str]
    columns: Columns
    collection: Collection | None

    @property
    def total(self) -> int | None:
        """What the entries' `progress` runs up to, unless a file is a pipe."""
        if self.collection:
            return len(self.collection.topics)
        return sum(map(_size, self.files)) if all(map(os.path.isfile, self.files)) else None

    def entries(self, client: Client, flags: Options, as_trained: bool = False) -> Iterator[Entry]:
        """The groups, with `flags` laid over their options.

        A log's groups are as a `Shaper` would send them. With `as_trained`, so are all with turns.
        """
        describe = functools.cache(client.describe)

        def server_for(options: Options) -> ServerInfo:
            return describe().evaluators.get(options.evaluator or "", describe())

        if self.collection:
            # Runs' scores are not comparable, and a user's evaluator takes no discount.
            discount: Discount | None = "dcg" if server_for(flags).defaults.discount else None
            yield from self.collection.entries(flags.over(Options(fusion="rrf", discount=discount)))
            return
        for entry in self._read_files(flags):
            group = entry.content
            if isinstance(group, Group) and (
                entry.is_transcript or (as_trained and has_turns(group))
            ):
                server, own = server_for(group.options), group.options
                group.options = with_trainer_defaults(own, server.flags)
                entry.is_judged |= server.kind != "builtin"  # a model needs no answers
                is_ranked = bool(own.top_k or own.discount)
                entry.content = as_read(group, server.kind != "evaluator", keep_scores=is_ranked)
            yield entry

    def _read_files(self, flags: Options) -> Iterator[Entry]:
        before = 0
        tables: dict[str, str] | None = {}  # the file of each id, until one has repeated
        for file in self.files:
            entry = None
            for entry in read_entries(file, **self.columns):
                if isinstance(entry.content, Group):
                    entry.content.options = flags.over(entry.content.options)
                if (
                    tables is not None
                    and entry.rollout_labels
                    and tables.setdefault(entry.id, file) != file
                ):
                    click.echo(printable(_SPLIT.format(entry.id, tables[entry.id], file)), err=True)
                    tables = None
                entry.progress += before
                yield entry
            if entry is None:  # more likely a failed export than a wish for no results
                error = InvalidInputError(f"{file_name(file)}: has no groups")
                yield Entry(error, "", file, before)
            before += _size(file)


def input_options(command: Callable[..., None], required: bool = True) -> Callable[..., None]:
    """Adds FILES and the flags that say how to read them. The command gets `inputs: Inputs`."""

    @click.argument(
        "files",
        nargs=-1,
        required=required,
        type=click.Path(exists=True, allow_dash=True),
    )
    @click.option(
        "--qrels",
        type=click.Path(exists=True, dir_okay=False),
        help="Relevance judgments. FILES are then runs, one for each action.",
    )
    @click.option(
        "--column",
        "columns",
        multiple=True,
        metavar="FIELD=NAME",
        callback=_read_columns,
        help=f"Where a field is, if not under its own name. A table has {', '.join(FIELDS)}. A log "
        f"has {', '.join(transcripts.FIELDS)}. Repeat it for each field; with no NAME, the field "
        "is left out.",
    )
    @functools.wraps(command)
    def with_inputs(
        files: Sequence[str], qrels: str | None, columns: Columns, **arguments: Any
    ) -> None:
        if qrels and columns:
            raise click.UsageError(
                "--column is for tables and logs, and with --qrels the files are runs"
            )
        with plain_errors():
            inputs = Inputs(files, columns, Collection.read(files, qrels) if qrels else None)
        command(inputs=inputs, **arguments)

    return with_inputs


def _read_columns(_: click.Context, __: click.Parameter, pairs: Sequence[str]) -> Columns:
    columns: dict[str, list[str]] = {}
    for pair in pairs:
        field, equals, name = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"expected FIELD=NAME, such as key=doc_id, not {pair!r}")
        columns.setdefault(field.replace("-", "_"), []).extend(filter(None, [name]))
    try:
        check_fields({k: v for k, v in columns.items() if k not in transcripts.FIELDS})
    except InvalidInputError as error:
        raise click.BadParameter(str(error)) from None
    return columns


def _size(file: str) -> int:
    return os.path.getsize(file) if os.path.isfile(file) else 0
