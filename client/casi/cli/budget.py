"""`casi budget`: sets and shows a run's allowance of evaluator calls."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import click

from casi.cli.connection import address_options, connect
from casi.cli.terminal import plain_errors
from casi.client import Client
from casi.results import Budget

_DEFAULT_SERVER = "localhost:50051"
_json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


@click.group()
def budget() -> None:
    """Set or show a run's allowance of evaluator calls.

    The server needs Redis. Without --server, it is localhost:50051.
    """


@budget.command("set")
@click.argument("run")
@click.argument("total", type=click.IntRange(min=0))
@_json_option
@address_options
def set_total(run: str, total: int, as_json: bool, **flags: Any) -> None:
    """Allow RUN a TOTAL of calls, counting those already spent."""
    _report(lambda client: client.set_budget(total, run), as_json, flags)


@budget.command()
@click.argument("run")
@_json_option
@address_options
def show(run: str, as_json: bool, **flags: Any) -> None:
    """Show what RUN has spent and has left."""
    _report(lambda client: client.budget(run), as_json, flags)


def _report(ask: Callable[[Client], Budget], as_json: bool, flags: dict[str, Any]) -> None:
    servers = flags.pop("server") or [_DEFAULT_SERVER]
    with plain_errors(), connect(server=servers, **flags) as client:
        state = ask(client)
    if as_json:
        click.echo(json.dumps({**dataclasses.asdict(state), "remaining": state.remaining}))
    elif state.total is None:
        click.echo(f"{state.run}: no budget")
    else:
        click.echo(
            f"{state.run}: {state.remaining:,} of {state.total:,} calls left "
            f"({state.spent:,} spent, {state.reserved:,} reserved)"
        )
