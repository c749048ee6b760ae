"""Ascp beside fixed top k, rotation and MMR, in CPU time. It resumes from its output file.

python -m benchmarks.context_loop asqa.jsonl rounds.jsonl
"""

import argparse
import itertools
import time
from dataclasses import asdict

from benchmarks.context_models import add_model_arguments, load_model
from casi.cli.portfolio_report import print_tables
from casi.cli.terminal import console
from casi.context.comparison import compare
from casi.context.embeddings import load_embedder
from casi.context.journal import Journal
from casi.context.loop import Portfolio
from casi.context.questions import read_questions
from casi.context.rounds import Plan
from casi.context.settings import Decoding


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("output")
    parser.add_argument("--questions", type=int, default=20)
    parser.add_argument("--max-new-tokens", type=int, default=32)
    parser.add_argument("--schedulers", nargs="+", default=["rotation", "ascp", "top-k", "mmr"])
    add_model_arguments(parser)
    arguments = parser.parse_args()

    model = load_model(arguments)
    decoding = Decoding(max_new_tokens=arguments.max_new_tokens)
    embedder = load_embedder(arguments.embedder)
    portfolio = Portfolio(model, embedder, decoding, clock=time.process_time)
    settings = {"model": model.fingerprint(), "embedder": arguments.embedder, **asdict(decoding)}
    journal = Journal(arguments.output, settings)
    plans = [Plan(name, k=5, rounds=5) for name in arguments.schedulers]
    results = [
        (question, {plan: list(journal.rounds(portfolio, question, plan)) for plan in plans})
        for _, question in itertools.islice(read_questions(arguments.file), arguments.questions)
    ]
    print_tables(console(), compare(plans, results))


if __name__ == "__main__":
    main()
