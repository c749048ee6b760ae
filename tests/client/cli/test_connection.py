import click
import pytest
from click.testing import CliRunner

from casi.cli.connection import connect, local_options, server_options


@click.command()
@server_options
@local_options
def command(**flags):
    with connect(**flags) as client:
        click.echo(f"{client.run} {client.describe().evaluator}")


def test_a_named_server(server):
    arguments = ["--server", server.address, "--run", "exp"]
    assert CliRunner().invoke(command, arguments).output == "exp builtin@1\n"


def test_a_private_server():
    assert CliRunner().invoke(command).output == "default builtin@1\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--server", "localhost:1", "--evaluator", "m:Name"], "--evaluator sets up a private"),
        (["--tls"], "--tls needs --server"),
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(arguments, words):
    assert words in CliRunner().invoke(command, arguments).output
