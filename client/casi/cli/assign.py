"""`casi assign`: per-action advantages for the groups in files."""

from __future__ import annotations

import json
import math
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click

from casi.cli.connection import connect, local_options, server_options
from casi.cli.inputs import Inputs, input_options
from casi.cli.option_flags import option_flags
from casi.cli.terminal import console, plain_errors, print_columns, printable, progress
from casi.client import Client
from casi.errors import CasiError, UnavailableError
from casi.files import Entry
from casi.groups import Action, Group
from casi.options import Options
from casi.results import Result, RolloutResult


@click.command()
@input_options
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON for each group.")
@option_flags()
@server_options
@local_options
@plain_errors()
def assign(inputs: Inputs, as_json: bool, options: Options, **connection: Any) -> None:
    """Prints each action's credit and advantage, for the groups in FILES.

    A file is a log with one transcript per line, groups in JSON or JSON Lines, or a CSV, TSV or
    Parquet table with one row per candidate. With --qrels, each file is a run. Any may be gzipped,
    and - is standard input.

    Flags override the files' options, which override the server's and the defaults below. With
    --qrels, the defaults are rrf and dcg, and a log has a Shaper's. A refused group's error is
    printed in its place, the rest go on, and the exit status is 1.
    """
    show = _print_json if as_json else _print_table
    count = refused = 0
    # Tables on the screen show the progress themselves, and would leave pieces of a bar among them.
    bar = progress("Assigning", inputs.total, hidden=sys.stdout.isatty() and not as_json)
    with connect(**connection) as client, bar as set_done:
        for gap in inputs.collection.gaps() if inputs.collection else ():
            click.echo(printable(gap), err=True)
        for entry, outcome in _outcomes(client, inputs.entries(client, options)):
            if isinstance(outcome, UnavailableError):  # every later group would wait as long
                raise UnavailableError(f"stopped at {entry.locate(outcome)}")
            show(entry, outcome)
            set_done(entry.progress)
            count += 1
            refused += isinstance(outcome, CasiError)
    if refused:
        raise click.ClickException(f"{refused:,} of {count:,} groups were refused")


def _outcomes(
    client: Client, entries: Iterable[Entry]
) -> Iterator[tuple[Entry, Result | CasiError]]:
    """Each entry in order, with its result, the server's error or the reader's."""
    waiting: deque[Entry] = deque()

    def groups() -> Iterator[Group]:
        for entry in entries:
            waiting.append(entry)
            if isinstance(entry.content, Group):
                yield entry.content

    def unreadable() -> Iterator[tuple[Entry, CasiError]]:
        while waiting and isinstance(error := waiting[0].content, CasiError):
            yield waiting.popleft(), error

    for outcome in client.stream(groups(), return_exceptions=True):
        yield from unreadable()
        yield waiting.popleft(), outcome
    yield from unreadable()


def _rollouts(
    entry: Entry, result: Result
) -> Iterator[tuple[str, Sequence[Action], RolloutResult]]:
    """Each rollout's label, which outside a table is its index, its actions and its result."""
    assert isinstance(entry.content, Group)
    labels = map(entry.rollout_label, range(len(result.rollouts)))
    actions = (rollout.actions for rollout in entry.content.rollouts)
    return zip(labels, actions, result.rollouts, strict=True)


def _print_json(entry: Entry, outcome: Result | CasiError) -> None:
    line: dict[str, Any] = {"id": entry.id}
    if isinstance(outcome, CasiError):
        line["error"] = entry.locate(outcome)
    else:
        line |= {
            "group_std": outcome.group_std,
            "agreement": [None if math.isnan(x) else x for x in outcome.agreement.tolist()],
            "evaluator_calls": outcome.evaluator_calls,
            "evaluator": outcome.evaluator,
            "options": outcome.options.given(),
            "rollouts": [
                {"label": label, "actions": [action.key for action in actions]}
                | _rollout_json(result)
                for label, actions, result in _rollouts(entry, outcome)
            ],
        }
    sys.stdout.write(json.dumps(line, separators=(",", ":")) + "\n")
    sys.stdout.flush()


def _rollout_json(rollout: RolloutResult) -> dict[str, Any]:
    return {
        "advantages": rollout.advantages.tolist(),
        "base_advantage": rollout.base_advantage,
        "credits": rollout.credits.tolist(),
        "standard_errors": rollout.standard_errors.tolist(),
        "exact": rollout.exact,
        "value": rollout.value,
        "subset_values": None if rollout.subset_values is None else rollout.subset_values.tolist(),
        "fingerprint": rollout.fingerprint,
    }


def _print_table(entry: Entry, outcome: Result | CasiError) -> None:
    out = console()
    if isinstance(outcome, CasiError):
        out.print(f"Refused: {printable(entry.locate(outcome))}\n", style="red", soft_wrap=True)
        return
    assert isinstance(entry.content, Group)
    rows = [["rollout", "value", "base", "action", "credit", "advantage"]]
    for label, actions, result in _rollouts(entry, outcome):
        lead = [printable(label), f"{result.value:.5g}", f"{result.base_advantage:+.4f}"]
        for i, action in enumerate(actions):
            error = "" if result.exact else f" ± {result.standard_errors[i]:.2g}"
            credit, advantage = f"{result.credits[i]:.5g}{error}", f"{result.advantages[i]:+.4f}"
            rows.append([*lead, printable(action.key or str(i)), credit, advantage])
            lead = [""] * len(lead)
        if not actions:
            rows.append([*lead, "", "", ""])
    title = dict.fromkeys([entry.id or entry.place, entry.content.query])
    out.print(printable("  ".join(title)), style="bold")
    out.print(
        f"{outcome.options.method} under {outcome.options.backend}, {printable(outcome.evaluator)},"
        f" evaluator calls {outcome.evaluator_calls:,}, group_std {outcome.group_std:.5g}",
        style="dim",
    )
    print_columns(out, rows, text_column=rows[0].index("action"))
