"""`casi audit`: what casi would do for some data, and which options to train with."""

from __future__ import annotations

import dataclasses
import gc
import json
import os
from pathlib import Path
from typing import Any

import click
import rich.table
import rich.text
import threadpoolctl

from casi.audit.explanation import Explainer
from casi.audit.page import render_page
from casi.audit.recommendation import Run
from casi.audit.reference import Reference
from casi.audit.report import SET_BY_THE_AUDIT, Audit, AuditReport, DryRun
from casi.audit.tables import Figure, ReportTable, advice, findings, refusals, scope, tables
from casi.cli.connection import connect, local_options, server_options
from casi.cli.inputs import Inputs, input_options
from casi.cli.option_flags import option_flags
from casi.cli.terminal import console, plain_errors, printable, progress
from casi.options import Options

_FILE = click.Path(exists=True, dir_okay=False)
_ON_THE_PAGE_ONLY = ("pairs", "sizes")
_FOR_AN_AGENT_TOO = ("games", "shaping")


def _in_a_writable_folder(_: click.Context, __: click.Parameter, path: Path | None) -> Path | None:
    """Checked first, so that no calls are spent on a page that cannot be saved."""
    if path and not path.exists() and not os.access(path.parent, os.W_OK):
        raise click.BadParameter(f"cannot write to the folder {printable(str(path.parent))}")
    return path


@click.command()
@input_options
@click.option(
    "--reference",
    type=_FILE,
    multiple=True,
    help="Subset values that you trust, such as full replays', to check the evaluator against.",
)
@click.option(
    "--steps",
    type=click.IntRange(1, 10**9),
    default=1000,
    show_default=True,
    help="The steps of the training run to price.",
)
@click.option(
    "--groups-per-step",
    type=click.IntRange(1, 10**9),
    default=128,
    show_default=True,
    help="The groups in each of those steps.",
)
@click.option(
    "--dry-run",
    "plan_only",
    is_flag=True,
    help="Only say how many evaluator calls the audit would make, at most.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option(
    "--html",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=_in_a_writable_folder,
    help="Also write the report as one self-contained page.",
)
@click.option(
    "--explain",
    metavar="ID",
    show_default="the most telling one",
    help="The group whose rollout the report explains.",
)
@click.option(
    "--explain-rollout",
    type=click.IntRange(0),
    show_default="chosen in the same way",
    help="That rollout's index.",
)
@option_flags(
    *SET_BY_THE_AUDIT, backend="pr_rerun", beta="0.2, 0.5, 1 and 2", kappa="the recommended one"
)
@server_options
@local_options
@plain_errors()
def audit(
    inputs: Inputs,
    reference: list[str],
    steps: int,
    groups_per_step: int,
    plan_only: bool,
    as_json: bool,
    html: Path | None,
    explain: str | None,
    explain_rollout: int | None,
    options: Options,
    **connection: Any,
) -> None:
    """Says what casi would do for the rollouts in FILES, and which options to train with.

    FILES are logs of transcripts, group files or tables, or with --qrels, a run for each action.
    Except for the backend, beta and kappa, an option that no flag gives comes from the files, then
    the server, then the defaults below. With --qrels, the defaults are rrf and dcg. Refused groups
    are listed and left out, and the exit status is then 1.
    """
    threadpoolctl.threadpool_limits(1)  # the products are small, and the server needs a core
    gc.set_threshold(100_000)  # groups are many small lists, and none is in a cycle
    options = options.over(Options(backend="pr_rerun"))
    replays = Reference(reference)
    outcome: AuditReport | DryRun
    with connect(**connection) as client, progress("Auditing", inputs.total) as set_done:
        entries = inputs.entries(client, options, as_trained=True)
        job = Audit(client, entries, inputs.collection, options, replays, set_done)
        if plan_only:
            outcome = job.dry_run()
        else:
            explainer = Explainer(explain, explain_rollout)
            outcome = job.run(Run(steps, groups_per_step), explainer)
    if as_json:
        with_nans = json.dumps(dataclasses.asdict(outcome))
        click.echo(json.dumps(json.loads(with_nans, parse_constant=lambda _: None)))
    else:
        _print(outcome)
    if html and isinstance(outcome, AuditReport):
        html.write_text(render_page(outcome), encoding="utf-8")
    if outcome.errors:
        raise click.ClickException(f"groups refused and left out: {len(outcome.errors):,}")


def _print(outcome: AuditReport | DryRun) -> None:
    out = console()
    if isinstance(outcome, DryRun):
        calls = f"at most {outcome.most_evaluator_calls:,} calls to {printable(outcome.evaluator)}"
        out.print(f"Auditing {outcome.groups:,} groups would make {calls}. None was made.")
    else:
        out.print(printable(scope(outcome)), style="dim")
        left_out = _ON_THE_PAGE_ONLY + _FOR_AN_AGENT_TOO * bool(outcome.actions_by_turn)
        for name, table in tables(outcome).items():
            if name not in left_out:
                out.print(f"\n{printable(table.title)}", style="bold")
                out.print(table.caption, style="dim")
                out.print(_rich_table(table))
        out.print("\n" + "\n".join(findings(outcome)), style="bold")
        recommendation = outcome.recommendation
        out.print(f"\n{recommendation.headline}", style="bold green")
        if recommendation.code:
            out.print(f"\n    {printable(recommendation.code)}\n", style="bold", soft_wrap=True)
        for reason in advice(recommendation):
            out.print(f"- {reason}")
        for note in outcome.notes:
            out.print(printable(note), style="yellow", soft_wrap=True)
    for refusal in refusals(outcome.errors):
        out.print(printable(refusal), style="red", soft_wrap=True)


def _rich_table(table: ReportTable) -> rich.table.Table:
    shown = rich.table.Table(box=None, pad_edge=False, header_style="none")
    for header, cell in zip(table.header, table.rows[0], strict=True):
        shown.add_column(
            header, justify="right" if isinstance(cell, Figure) else "left", overflow="fold"
        )
    for row in table.rows:
        shown.add_row(*map(_rich_cell, row))
    return shown


def _rich_cell(cell: str | Figure) -> rich.text.Text:
    if isinstance(cell, str):
        return rich.text.Text(printable(cell))
    interval = f" [{','.join(cell.ends)}]" if cell.ends else ""  # no space for a line to break at
    return rich.text.Text.assemble(cell.estimate, (interval, "dim"))
