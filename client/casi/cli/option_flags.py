"""A flag for each option of a group, from its declaration."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import click

from casi.errors import InvalidInputError
from casi.options import DECLARATIONS, Options

Command = Callable[..., None]


def option_flags(*left_out: str) -> Callable[[Command], Command]:
    """Adds the flags to a command, which gets those that were given as `options: Options`."""
    names = [name for name in DECLARATIONS if name not in (*left_out, "evaluator")]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_options(**arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in names}
            if arguments.get("server"):  # without one, the flag says what a private server runs
                given["evaluator"] = arguments.pop("evaluator", None)
            try:
                options = Options(**given)
            except InvalidInputError as error:
                raise click.UsageError(str(error)) from None
            command(options=options, **arguments)

        flagged: Command = with_options
        return functools.reduce(_add_flag, reversed(names), flagged)

    return decorate


def _add_flag(command: Command, name: str) -> Command:
    declared, flag = DECLARATIONS[name], name.replace("_", "-")
    if declared.type is bool:
        return click.option(f"--{flag}/--no-{flag}", default=None, help=declared.help)(command)
    kind = click.Choice(declared.choices) if declared.choices else declared.type
    return click.option(f"--{flag}", type=kind, help=declared.help)(command)
