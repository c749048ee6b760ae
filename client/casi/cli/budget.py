"""`casi budget`: reads and changes the runs' allowances of evaluator calls."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from casi.cli.connection import address_options, connect
from casi.cli.terminal import plain_errors, printable
from casi.client import Client
from casi.limits import read_calls
from casi.results import Budget

_DEFAULT_SERVER = "localhost:50051"
_json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object for each budget."
)
_budget_token_option = click.option(
    "--budget-token",
    envvar="CASI_BUDGET_TOKEN",
    show_envvar=True,
    help="The server's token for changing budgets, if it has one. It is sent in place of --token.",
)


@click.group()
def budget() -> None:
    """Read or change the runs' allowances of evaluator calls.

    The server needs Redis. Without --server, it is localhost:50051.
    """


@budget.command("set")
@click.argument("run")
@click.argument("total", type=read_calls)
@_json_option
@address_options(_DEFAULT_SERVER)
@_budget_token_option
def set_total(run: str, total: int, as_json: bool, **flags: Any) -> None:
    """Allow RUN a TOTAL of calls, such as 1e6, counting those already spent."""
    with _client(**flags) as client:
        _print(client.set_budget(total, run), as_json)


@budget.command()
@click.argument("run")
@click.argument("calls", type=read_calls)
@_json_option
@address_options(_DEFAULT_SERVER)
@_budget_token_option
def add(run: str, calls: int, as_json: bool, **flags: Any) -> None:
    """Raise the total of RUN by a number of CALLS."""
    with _client(**flags) as client:
        _print(client.add_budget(calls, run), as_json)


@budget.command()
@click.argument("run")
@_json_option
@address_options(_DEFAULT_SERVER)
@_budget_token_option
def delete(run: str, as_json: bool, **flags: Any) -> None:
    """Forget the total of RUN and what it has spent."""
    with _client(**flags) as client:
        if client.budget(run).total is None:  # the name may be mistyped
            click.echo(f"{printable(run)} had no budget to delete", err=True)
        _print(client.delete_budget(run), as_json)


@budget.command()
@click.argument("run")
@_json_option
@address_options(_DEFAULT_SERVER)
@_budget_token_option
def show(run: str, as_json: bool, **flags: Any) -> None:
    """Show what RUN has spent and has left."""
    with _client(**flags) as client:
        _print(client.budget(run), as_json)


@budget.command("list")
@_json_option
@address_options(_DEFAULT_SERVER)
@_budget_token_option
def list_budgets(as_json: bool, **flags: Any) -> None:
    """Show each team's cap, and each run that has its own total or has spent from the default."""
    with _client(**flags) as client:
        budgets = client.list_budgets()
    if not budgets:
        click.echo("no budgets", err=True)
    for each in budgets:
        _print(each, as_json)


@contextmanager
def _client(*, server: Sequence[str], budget_token: str | None, **flags: Any) -> Iterator[Client]:
    if budget_token:
        flags |= {"token": budget_token, "token_file": None}
    with plain_errors(), connect(server=server or [_DEFAULT_SERVER], **flags) as client:
        yield client


def _print(budget: Budget, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps({**dataclasses.asdict(budget), "remaining": budget.remaining}))
    elif budget.total is None:
        click.echo(f"{printable(budget.run)}: no budget")
    else:
        click.echo(
            f"{printable(budget.run)}: {budget.remaining:,} of {budget.total:,} calls left "
            f"({budget.spent:,} spent)"
        )
