"""`casi check`: tries an evaluator or scorer before a run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import sys
from collections.abc import Iterable
from typing import Any

import click

from casi.check.samples import made_up_groups, sample_calls
from casi.check.subject import open_subject
from casi.check.trials import CheckReport, run_trials
from casi.cli.connection import tls_options
from casi.cli.inputs import Inputs, input_options
from casi.cli.option_flags import option_flags
from casi.cli.terminal import console, plain_errors, printable
from casi.client import Client
from casi.files import Entry
from casi.options import DECLARATIONS, Options
from casi.transport.credentials import Credentials

_STYLES = {"ok": "green", "broken": "bold red", "untested": "yellow"}


def _json_object(_: click.Context, __: click.Parameter, text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(settings := json.loads(text), dict):
            return settings
    raise click.BadParameter('give a JSON object, as in \'{"model": "NAME"}\'')


@click.command(context_settings={"show_default": True})
@click.argument("spec")
@functools.partial(input_options, required=False)
@click.option(
    "--settings",
    "--evaluator-settings",
    "--scorer-settings",
    metavar="JSON",
    default="{}",
    callback=_json_object,
    help="Its settings.",
)
@click.option(
    "--sample",
    type=click.IntRange(2, 1000),
    default=24,
    help="The pools or candidates to try. Each is asked up to seven times.",
)
@option_flags(*DECLARATIONS.keys() - {"fusion"})
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--timeout", default=300.0, help="Seconds that one batch may take.")
@click.option("--token", envvar="CASI_EVALUATOR_TOKEN", show_envvar=True, help="A remote's token.")
@tls_options
@plain_errors()
def check(
    spec: str,
    inputs: Inputs,
    settings: dict[str, Any],
    sample: int,
    options: Options,
    as_json: bool,
    timeout: float,
    **security: Any,
) -> None:
    """Tries the evaluator or scorer SPEC on the groups in FILES, or on made-up groups.

    SPEC is as for casi-server. The report says whether it is deterministic, independent of its
    batch, and true to its depth, uses_query and uses_context; which backends it serves; and its
    time per call. If it breaks a promise, the exit status is 1.
    """
    with (
        contextlib.redirect_stdout(sys.stderr),  # where the runner logs what a plug-in prints
        open_subject(spec, settings, Credentials(**security), timeout) as subject,
    ):

        def entries(client: Client) -> Iterable[Entry]:
            if inputs.files:
                return inputs.entries(client, options)
            return made_up_groups(subject.info.depth or 0)

        report = run_trials(subject, sample_calls(entries, sample, sorted(subject.info.provides)))
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(report)))
    else:
        _print(report, "your" if inputs.files else "made-up")
    if "answers" in report.broken and not inputs.files:
        click.echo("If it needs your own keys, context or payloads, give a group file.", err=True)
    if report.broken:
        raise click.ClickException(f"broken promises: {', '.join(report.broken)}")


def _print(report: CheckReport, source: str) -> None:
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=False)
    for finding in report.findings:
        status = Text(finding.status, _STYLES[finding.status])
        table.add_row(finding.promise, status, Text(printable(finding.detail), overflow="fold"))
    name = printable(f"{report.name}@{report.version or 'unversioned'}")
    out = console()
    out.print(f"The {report.kind} {name}, after {report.calls:,} calls on {source} groups\n")
    out.print(table)
    if report.backends:
        only = " only, since pr_filter needs gains" if len(report.backends) == 1 else ""
        out.print(f"\nIt serves {' and '.join(report.backends)}{only}.")
    if report.seconds_in_a_batch is not None and report.seconds_alone is not None:
        batched, alone = _duration(report.seconds_in_a_batch), _duration(report.seconds_alone)
        out.print(f"A call takes {batched} in a batch, and {alone} alone.")


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"
