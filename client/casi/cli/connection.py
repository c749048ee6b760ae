"""The flags by which a command reaches a server, or starts a private one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from casi.client import Client
from casi.transport.base_client import TIMEOUT

Command = TypeVar("Command", bound=Callable[..., Any])

_FILE = click.Path(exists=True, dir_okay=False)


def _together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


tls_options = _together(
    click.option("--tls", is_flag=True, help="Use TLS, trusting the public authorities."),
    click.option("--tls-ca", type=_FILE, help="Use TLS, trusting this authority."),
    click.option("--tls-cert", type=_FILE, help="The certificate for mutual TLS."),
    click.option("--tls-key", type=_FILE, help="That certificate's key."),
    click.option("--insecure", is_flag=True, help="Send the token even without TLS."),
)


def address_options(default_server: str) -> Callable[[Command], Command]:
    return _together(
        click.option(
            "--server",
            multiple=True,
            envvar="CASI_SERVER",
            show_envvar=True,
            show_default=default_server,
            metavar="HOST:PORT",
            help="A running server. Repeat it for replicas.",
        ),
        click.option(
            "--timeout",
            type=float,
            default=TIMEOUT,
            show_default=True,
            help="Seconds to wait for an answer.",
        ),
        click.option("--token", envvar="CASI_TOKEN", show_envvar=True, help="The server's token."),
        click.option(
            "--token-file",
            type=_FILE,
            envvar="CASI_TOKEN_FILE",
            show_envvar=True,
            help="A file that holds the token, in place of --token. It may change at any time.",
        ),
        tls_options,
    )


server_options = _together(
    address_options("a private one"),
    click.option(
        "--run",
        default="default",
        show_default=True,
        help="The run that pays for the evaluator calls.",
    ),
)

local_options = _together(
    click.option(
        "--evaluator",
        metavar="SPEC",
        show_default="the built-in one, or the server's first",
        help="The private server's evaluator or, with --server, the name of one of its own.",
    ),
    click.option("--evaluator-settings", metavar="JSON", help="Settings for that evaluator."),
    click.option("--scorer", metavar="SPEC", help="The private server's scorer."),
    click.option("--scorer-settings", metavar="JSON", help="Settings for that scorer."),
    click.option("--redis-url", metavar="URL", help="Keep the private server's cache in Redis."),
)


def connect(
    *,
    server: Sequence[str] = (),
    run: str = "default",
    timeout: float = TIMEOUT,
    token: str | None = None,
    token_file: str | None = None,
    tls: bool = False,
    tls_ca: str | None = None,
    tls_cert: str | None = None,
    tls_key: str | None = None,
    insecure: bool = False,
    **server_flags: Any,
) -> Client:
    """A client of `server`, or without one, of a private server that has `server_flags`."""
    security: dict[str, Any] = {
        "tls": tls,
        "tls_ca": tls_ca,
        "tls_cert": tls_cert,
        "tls_key": tls_key,
        "insecure": insecure,
    }
    if server:
        _refuse_any(server_flags, "sets up a private server, so it cannot go with --server")
        security |= {"token_file": token_file} if token_file else {"token": token}
        return Client(server, run=run, timeout=timeout, **security)
    _refuse_any(security, "needs --server")
    return Client.local(run=run, timeout=timeout, **server_flags)


def _refuse_any(flags: dict[str, Any], reason: str) -> None:
    for name, value in flags.items():
        if value:
            raise click.UsageError(f"--{name.replace('_', '-')} {reason}")
