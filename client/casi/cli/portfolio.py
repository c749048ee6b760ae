"""`casi portfolio`: several answers to each question, with passages scheduled by use."""

from __future__ import annotations

import importlib.util
import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from casi.cli import portfolio_report
from casi.cli.terminal import console, plain_errors, printable, progress
from casi.context.comparison import compare
from casi.context.embeddings import DEFAULT_EMBEDDER, load_embedder
from casi.context.journal import Journal
from casi.context.prompts import DEFAULT_TEMPLATE, PromptTemplate
from casi.context.questions import Question, read_questions
from casi.context.rounds import Plan, Round
from casi.context.schedulers import SCHEDULERS
from casi.context.settings import Decoding
from casi.errors import CasiError, EvaluatorError, InvalidInputError

if TYPE_CHECKING:
    from casi.context.loop import Portfolio

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(context_settings={"show_default": True})
@click.argument("file")
@click.option("--model", required=True, help="A Hugging Face causal model, or its folder.")
@click.option("-k", "ks", multiple=True, default=[Plan.k], help="Passages in a round.")
@click.option("--rounds", multiple=True, default=[Plan.rounds], help="Answers to a question.")
@click.option(
    "--scheduler",
    "schedulers",
    type=click.Choice(list(SCHEDULERS)),
    multiple=True,
    default=[Plan.scheduler],
    help="What picks each round's passages.",
)
@click.option(
    "-o", "--output", type=_FILE, show_default="NAME.rounds.jsonl", help="For the rounds."
)
@click.option("--limit", type=click.IntRange(min=1), help="Take only the first N questions.")
@click.option("--plot", type=_FILE, help="Draw the measures in this .png, .svg or .pdf file.")
@click.option("--json", "as_json", is_flag=True, help="Print only the measures, as JSON.")
@click.option("--temperature", default=Decoding.temperature, help="0 is greedy.")
@click.option("--max-new-tokens", default=Decoding.max_new_tokens, help="The longest answer.")
@click.option("--alpha", default=Decoding.alpha, help="The strength of Ascp's steering.")
@click.option("--eta", default=Decoding.eta, help="Steering keeps tokens with p >= eta * max p.")
@click.option("--seed", default=0, help="Seeds the sampling.")
@click.option(
    "--prompt",
    default=DEFAULT_TEMPLATE,
    show_default="asks for one short sentence",
    help="The user's message, with $passages and $question.",
)
@click.option("--embedder", default=DEFAULT_EMBEDDER, help="A sentence-transformers model.")
@click.option("--revision", default="main", help="The model's branch, tag or commit.")
@click.option("--device", show_default="cuda if there is one, else cpu", help="A torch device.")
@click.option("--dtype", default="float32", help="float32, bfloat16 or float16.")
@plain_errors()
def portfolio(
    file: str,
    ks: list[int],
    rounds: list[int],
    schedulers: list[str],
    output: Path | None,
    limit: int | None,
    plot: Path | None,
    as_json: bool,
    **setup: Any,
) -> None:
    """Answers each question in FILE several times, scheduling passages by their measured use.

    FILE is JSON Lines or a JSON list, with "question", "docs" and optionally gold "answers", or a
    file of ALCE or FlashRAG. Each round is saved as it is written, and the same command carries on
    after an interruption. Repeat --scheduler, -k or --rounds to compare every combination with the
    first. A question that fails is reported, the rest go on, and the exit status is 1.
    """
    plans = list(dict.fromkeys(itertools.starmap(Plan, itertools.product(schedulers, ks, rounds))))
    entries = list(itertools.islice(read_questions(file), limit))
    questions = [(place, each) for place, each in entries if isinstance(each, Question)]
    for place, error in entries:
        if isinstance(error, CasiError):
            _warn(place, error)
    if not questions:
        raise InvalidInputError(f"{file}: there is no question to answer")
    _say_what_is_missing([question for _, question in questions])
    if plot and importlib.util.find_spec("matplotlib") is None:
        raise CasiError("--plot needs matplotlib; in casi's folder, run pip install '.[plot]'")
    output = output or Path(f"{'stdin' if file == '-' else Path(file).stem}.rounds.jsonl")
    out = console()
    results = list(_run(*_open(output, **setup), questions, plans, quiet=as_json))
    if results:
        summaries = compare(plans, results)
        if as_json:
            print(portfolio_report.to_json(summaries))
        else:
            portfolio_report.print_tables(out, summaries)
        if plot:
            portfolio_report.plot(summaries, plot)
        click.echo(f"The rounds are in {printable(str(output))}", err=True)
    if failed := len(entries) - len(results):
        raise click.ClickException(f"{failed:,} of {len(entries):,} questions failed")


def _say_what_is_missing(questions: Sequence[Question]) -> None:
    """A field under a name that we do not know must not vanish in silence."""
    for count, missing in [
        (sum(not each.docs for each in questions), "passages, and are answered without any"),
        (sum(not each.answers for each in questions), 'gold "answers", and are left out of PR@T'),
    ]:
        if count:
            click.echo(f"{count:,} of {len(questions):,} questions have no {missing}", err=True)


def _open(
    output: Path,
    *,
    model: str,
    revision: str,
    device: str | None,
    dtype: str,
    prompt: str,
    embedder: str,
    seed: int,
    **sampling: Any,
) -> tuple[Portfolio, Journal]:
    decoding = Decoding(**sampling)
    PromptTemplate(prompt)  # a slip in it should not wait for the model to load
    from casi.context import LanguageModel, Portfolio

    loaded = LanguageModel.load(model, revision=revision, device=device, dtype=dtype, prompt=prompt)
    settings = {"dtype": dtype, "model": loaded.fingerprint(), "embedder": embedder, "seed": seed}
    journal = Journal(output, settings | asdict(decoding))
    return Portfolio(loaded, load_embedder(embedder, device=device), decoding, seed=seed), journal


def _run(
    loop: Portfolio,
    journal: Journal,
    questions: Sequence[tuple[str, Question]],
    plans: Sequence[Plan],
    quiet: bool,
) -> Iterator[tuple[Question, dict[Plan, list[Round]]]]:
    """A question that fails under one plan is left out of all, so that the plans stay paired."""
    each_question = sum(plan.rounds for plan in plans)
    with progress("Rounds", len(questions) * each_question) as set_done:
        for index, (place, question) in enumerate(questions):
            if not quiet:
                print(f"[{index + 1}/{len(questions)}] {printable(question.question)}", flush=True)
            results: dict[Plan, list[Round]] = {plan: [] for plan in plans}
            try:
                for plan, rounds in results.items():
                    for written in journal.rounds(loop, question, plan):
                        rounds.append(written)
                        set_done(index * each_question + sum(map(len, results.values())))
                        if not quiet and len(plans) == 1:
                            _show(len(rounds), written)
            except (InvalidInputError, EvaluatorError) as error:
                _warn(place, error)
            else:
                yield question, results


def _show(number: int, written: Round) -> None:
    used = ", ".join(written.used) or "none"
    print(printable(f"  {number}. {written.answer} (passages used: {used})"), flush=True)


def _warn(place: str, error: CasiError) -> None:
    print(printable(f"{place}: {error}"), file=sys.stderr)
