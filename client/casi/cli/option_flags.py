"""A flag for each option of a group, from its declaration."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import click

from casi.errors import InvalidInputError
from casi.options import DECLARATIONS, Options

Command = Callable[..., None]


def option_flags(*left_out: str, **defaults: str) -> Callable[[Command], Command]:
    """Adds the flags to a command, which gets those that were given as `options: Options`.

    `defaults` are for the help, where the command does not leave an option to the file and server.
    """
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
        for name in reversed(names):
            flagged = _flag(name, defaults.get(name, str(DECLARATIONS[name].default)))(flagged)
        return flagged

    return decorate


def _flag(name: str, default: str) -> Callable[[Command], Command]:
    """The default is only shown, because a flag that is not given must not override the file."""
    declared, flag = DECLARATIONS[name], name.replace("_", "-")
    text = f"{declared.help}  [default: {default}]"
    if declared.type is bool:
        return click.option(f"--{flag}/--no-{flag}", default=None, help=text)
    kind = click.Choice(declared.choices) if declared.choices else declared.type
    return click.option(f"--{flag}", type=kind, help=text)
