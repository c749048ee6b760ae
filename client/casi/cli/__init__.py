"""The `casi` command."""

from __future__ import annotations

import importlib

import click

_COMMANDS = ["assign", "audit", "budget", "certificates", "check", "portfolio"]


class _LazyGroup(click.Group):
    """Imports only the command that is run: `casi.cli.NAME` defines `NAME`."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"casi.cli.{cmd_name}"), cmd_name)
        return command


@click.group(cls=_LazyGroup)
@click.version_option(package_name="casi")
def main() -> None:
    """Per-action credit for retrieval rollouts."""
